package relay_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

func TestPrefillStageSkipReasons(t *testing.T) {
	for _, testCase := range []struct {
		reason, route string
		setUp         func(*fixture, *engine.Request)
	}{
		{"", "prefill decode", func(*fixture, *engine.Request) {}},
		{"", "prefill", func(_ *fixture, req *engine.Request) { req.MaxLen = promptLen + 1 }},
		{"", "decode", func(_ *fixture, req *engine.Request) { req.Generated = []int32{1} }},
		{"", "prefill decode", func(fixture *fixture, req *engine.Request) {
			fixture.runSequence(fixture.t.Context(), *req)
			req.PromptLogprobStart = 1
		}},
		{"short", "decode", func(_ *fixture, req *engine.Request) { req.Prompt = req.Prompt[:15] }},
		{"sibling", "decode", func(_ *fixture, req *engine.Request) { req.Choice = 1 }},
		{"cached", "decode", func(fixture *fixture, req *engine.Request) {
			req.Prompt = append(req.Prompt, fixture.runSequence(fixture.t.Context(), *req).tokens...)
			req.MaxLen += completionLen
		}},
		{"store_down", "decode", func(fixture *fixture, _ *engine.Request) {
			fixture.forEachWorker("", func(w *fakeWorker) { w.report.Store = engine.StoreDown })
		}},
		{"no_worker", "decode", func(fixture *fixture, _ *engine.Request) { fixture.forEachWorker("prefill", killWorker) }},
		{"no_worker", "decode", func(fixture *fixture, _ *engine.Request) {
			fixture.forEachWorker("prefill", func(w *fakeWorker) { w.report.Store = engine.StorePrivate })
		}},
		{"same_worker", "prefill", func(fixture *fixture, _ *engine.Request) { fixture.forEachWorker("decode", killWorker) }},
		{"same_worker", "worker", func(fixture *fixture, _ *engine.Request) {
			fixture.forEachWorker("decode", killWorker)
			fixture.addWorker(pool.Both, "old")
		}},
	} {
		runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
			req := buildRequest(0)
			testCase.setUp(fixture, &req)
			fixture.runSequence(t.Context(), req).assertCompleted(t, testCase.route, 0)
			if _, reason := fixture.sumCounter("kvrelay_prefill_skipped_total"); reason != testCase.reason {
				t.Errorf("skip reason: actual %q, expected %q", reason, testCase.reason)
			}
		})
	}
}

func TestRelayStopsAtPauseAt(t *testing.T) {
	for tokenCount, route := range map[int]string{1: "prefill", 5: "prefill decode"} {
		runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
			req := buildRequest(0)
			req.PauseAt = promptLen + tokenCount
			if actual := fixture.runSequence(t.Context(), req); len(actual.tokens) != tokenCount || actual.formatRoute() != route || actual.err != nil {
				t.Errorf("pause after %d tokens: %s", tokenCount, actual)
			}
		})
	}
}

func TestDecodeWorkerIsLeasedBeforePrefill(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		var loads [][2]int
		fixture.runSequence(t.Context(), buildRequest(0), func(*sequenceResult) {
			members := fixture.pool.ListMembers()
			loads = slices.Compact(append(loads, [2]int{members[0].Load, members[1].Load}))
		})
		if !slices.Equal(loads, [][2]int{{1, 1}, {0, 1}}) {
			t.Errorf("prefill and decode loads: actual %v, expected [[1 1] [0 1]]", loads)
		}
	})
}

// runWithFixture asserts that every lease was released.
func TestCancellationInAnyPhaseReleasesLeases(t *testing.T) {
	for _, usesFallback := range []bool{false, true} {
		runWithFixture(t, 1, 2, func(t *testing.T, fixture *fixture) {
			if usesFallback {
				fixture.forEachWorker("prefill", killWorker)
			}
			fixture.injectFault("decode", func(req *engine.Request, ev *engine.Event) error {
				if ev.Token.Position == promptLen+10 && req.Len() < ev.Token.Position {
					return engine.ErrLost
				}
				return nil
			})
			var goroutines sync.WaitGroup
			for requestIndex := range 25 {
				goroutines.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(requestIndex)*stepDuration+stepDuration/2)
					defer cancel()
					if actual := fixture.runSequence(ctx, buildRequest(requestIndex)); !errors.Is(actual.err, context.DeadlineExceeded) {
						t.Errorf("cancelled after %d steps: %s", requestIndex, actual)
					}
				})
				goroutines.Go(func() {
					eventCount := 0
					for _, err := range fixture.Continue(t.Context(), buildRequest(100+requestIndex)) {
						if err != nil {
							t.Errorf("after %d events: %v", eventCount, err)
						}
						if eventCount++; eventCount > requestIndex {
							break
						}
					}
				})
			}
			goroutines.Wait()
			if actual := fixture.runSequence(t.Context(), buildRequest(999)); !actual.isCompleteOutputOf("old") {
				t.Errorf("after the cancellations: %s", actual)
			}
		})
	}
}

func TestPrefillFallbackOnDecodeWorkersIsBounded(t *testing.T) {
	sendBurst := func(fixture *fixture) (servedCount, rejectedCount int) {
		results := make(chan *sequenceResult)
		for requestIndex := range 30 {
			go func() { results <- fixture.runSequence(fixture.t.Context(), buildRequest(requestIndex)) }()
		}
		for range 30 {
			if actual := <-results; actual.isCompleteOutputOf("old") {
				servedCount++
			} else if errors.Is(actual.err, engine.ErrBusy) && len(actual.tokens) == 0 {
				rejectedCount++
			}
		}
		fixture.forEachWorker("decode", func(w *fakeWorker) {
			if w.peakPromptCount != 2 {
				fixture.t.Errorf("peak concurrent prompts on a decode worker: actual %d, expected 2", w.peakPromptCount)
			}
		})
		return servedCount, rejectedCount
	}
	runWithFixture(t, 2, 2, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("prefill", newErrorFault(engine.ErrBusy))
		if servedCount, rejectedCount := sendBurst(fixture); servedCount != 4 || rejectedCount != 26 {
			t.Errorf("with busy prefill workers: actual %d served and %d rejected, expected 4 and 26", servedCount, rejectedCount)
		}
		fixture.injectFault("prefill", nil)
		fixture.runSequence(t.Context(), buildRequest(50)).assertCompleted(t, "prefill decode", 0) // No circuit breaker has opened.
	})
	runWithFixture(t, 2, 2, func(t *testing.T, fixture *fixture) {
		fixture.forEachWorker("prefill", killWorker)
		if servedCount, _ := sendBurst(fixture); servedCount != 30 {
			t.Errorf("with lost prefill workers: actual %d served, expected 30", servedCount)
		}
	})
}

func TestInvalidRequestIsNotRetriedAndOpensNoCircuitBreaker(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("", newErrorFault(engine.ErrInvalid))
		for requestIndex := range 10 {
			if actual := fixture.runSequence(t.Context(), buildRequest(requestIndex)); !errors.Is(actual.err, engine.ErrInvalid) || actual.formatRoute() != "prefill" {
				t.Errorf("unexpected result: %s", actual)
			}
		}
	})
}

func TestRepeatedFailuresOpenCircuitBreaker(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("prefill", newErrorFault(errors.New("out of memory")))
		for requestIndex := range 3 {
			fixture.runSequence(t.Context(), buildRequest(requestIndex)).assertCompleted(t, "prefill decode", 1)
		}
		fixture.runSequence(t.Context(), buildRequest(3)).assertCompleted(t, "decode", 0)
		fixture.injectFault("prefill", nil)
		time.Sleep(5 * time.Second)
		fixture.runSequence(t.Context(), buildRequest(4)).assertCompleted(t, "prefill decode", 0)
	})
}

func TestRequestIsServedWhenAllCircuitBreakersAreOpen(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("", newErrorFault(errors.New("out of memory")))
		for range 5 {
			fixture.runSequence(t.Context(), buildRequest(0))
		}
		fixture.injectFault("", nil)
		fixture.runSequence(t.Context(), buildRequest(1)).assertCompleted(t, "decode", 0)
	})
}
