package relay_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

func TestDecodeFailureFailsOverToAnotherWorker(t *testing.T) {
	for name, fault := range map[string]func(*fakeWorker){
		"connection lost": killWorker,
		"error":           func(w *fakeWorker) { w.fault = newErrorFault(errors.New("out of memory")) },
		"shutdown":        func(w *fakeWorker) { w.fault = newErrorFault(engine.ErrStopped) },
		"repeated token": func(w *fakeWorker) {
			w.fault = func(_ *engine.Request, ev *engine.Event) error { ev.Token.Position--; return nil }
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, 1, 2, func(t *testing.T, fixture *fixture) {
				actual := fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, fault))
				actual.assertCompleted(t, "prefill decode decode", 1)
				if failoverCount, _ := fixture.sumCounter("kvrelay_failovers_total"); failoverCount != 1 || actual.stages[1] == actual.stages[2] {
					t.Errorf("kvrelay_failovers_total is %v, expected 1 and two distinct decode workers: %s", failoverCount, actual)
				}
			})
		})
	}
}

func TestDrainingOrStuckWorkerFailsOver(t *testing.T) {
	for _, fault := range []func(*fakeWorker){
		func(w *fakeWorker) { w.report.IsDraining = true },
		func(w *fakeWorker) { w.report.Status.Running = 1 }, // Status.Progress does not advance, so the worker is stuck.
	} {
		runWithFixture(t, 1, 2, func(t *testing.T, fixture *fixture) {
			slowClient := func(*sequenceResult) { time.Sleep(pool.DefaultStallTimeout / 10) }
			fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, fault), slowClient).assertCompleted(t, "prefill decode decode", 1)
		})
	}
}

func TestFailedPrefillPrefersAnotherPrefillWorker(t *testing.T) {
	runWithFixture(t, 2, 1, func(t *testing.T, fixture *fixture) {
		fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(0, killWorker)).assertCompleted(t, "prefill prefill decode", 1)
		fixture.runSequence(t.Context(), buildRequest(1), fixture.afterTokens(0, killWorker)).assertCompleted(t, "prefill decode", 1)
	})
}

func TestDecodeWorkerLostDuringPrefillIsReplacedWithoutFailover(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		time.AfterFunc(stepDuration, func() { fixture.forEachWorker("decode", killWorker); fixture.addWorker(engine.Decode, "old") })
		fixture.runSequence(t.Context(), buildRequest(0)).assertCompleted(t, "prefill decode", 0)
	})
}

func TestDecodeFallsBackToPrefillWorker(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		actual := fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker))
		if actual.assertCompleted(t, "prefill decode prefill", 1); actual.stages[2].Role != engine.Decode {
			t.Errorf("last stage: actual %v, expected the decode role", actual.stages[2])
		}
	})
}

func TestWithoutWorkersStartedRequestWaitsAndNewRequestFailsImmediately(t *testing.T) {
	runWithFixture(t, 0, 1, func(t *testing.T, fixture *fixture) {
		time.AfterFunc(2*time.Second, func() { fixture.forEachWorker("", func(w *fakeWorker) { w.connectionErr = nil }) })
		fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker)).assertCompleted(t, "decode decode", 1)

		startTime := time.Now()
		if actual := fixture.runSequence(t.Context(), buildRequest(1), fixture.afterTokens(5, killWorker)); !errors.Is(actual.err, engine.ErrNoWorker) || time.Since(startTime) > 4*time.Second {
			t.Errorf("after %v: %s", time.Since(startTime), actual)
		}
		startTime = time.Now()
		if actual := fixture.runSequence(t.Context(), buildRequest(2)); !errors.Is(actual.err, engine.ErrNoWorker) || time.Since(startTime) > 0 {
			t.Errorf("a new request, after %v: %s", time.Since(startTime), actual)
		}
	})
}

func TestNewRequestWaitsForRecentlyLostWorker(t *testing.T) {
	runWithFixture(t, 0, 1, func(t *testing.T, fixture *fixture) {
		time.Sleep(time.Minute)
		fixture.forEachWorker("", killWorker)
		time.AfterFunc(2*time.Second, func() { fixture.forEachWorker("", func(w *fakeWorker) { w.connectionErr = nil }) })
		fixture.runSequence(t.Context(), buildRequest(0)).assertCompleted(t, "decode", 0)
	})
}

func TestRetryLimitBoundsWorkersCrashedByOneRequest(t *testing.T) {
	runWithFixture(t, 8, 8, func(t *testing.T, fixture *fixture) {
		fixture.forEachWorker("", func(w *fakeWorker) {
			w.fault = func(*engine.Request, *engine.Event) error { killWorker(w); return w.connectionErr }
		})
		if actual := fixture.runSequence(t.Context(), buildRequest(0)); actual.err == nil || len(actual.stages) != 3 {
			t.Errorf("unexpected result: %s", actual)
		}
	})
}

func TestDrainsAndFailuresAfterProgressDoNotCountAsRetries(t *testing.T) {
	runWithFixture(t, 6, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("prefill", newErrorFault(engine.ErrStopped))
		fixture.runSequence(t.Context(), buildRequest(0)).assertCompleted(t, "prefill prefill prefill prefill prefill prefill decode", 6)
	})
	runWithFixture(t, 0, 2, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("", func(req *engine.Request, ev *engine.Event) error {
			if ev.Token.Position > req.Len() {
				return engine.ErrLost
			}
			return nil
		})
		if actual := fixture.runSequence(t.Context(), buildRequest(0)); !actual.isCompleteOutputOf("old") || actual.counters.Failovers != completionLen-1 {
			t.Errorf("with ErrLost after every token: %s", actual)
		}
	})
}

func TestRandomStageFailuresNeitherSkipNorRepeatTokens(t *testing.T) {
	for seed := range uint64(100) {
		runWithFixture(t, 2, 2, func(t *testing.T, fixture *fixture) {
			rng, remainingFailures := rand.New(rand.NewPCG(seed, 0)), 2
			fixture.injectFault("", func(_ *engine.Request, ev *engine.Event) error {
				if remainingFailures > 0 && rng.IntN(8) == 0 {
					remainingFailures--
					return engine.ErrLost
				}
				if ev.Kind != engine.EventCounters {
					remainingFailures = 2
				}
				return nil
			})
			req, expectedPositions := buildRequest(0), []int{}
			req.PromptLogprobStart = 1
			for position := 1; position < promptLen; position++ {
				expectedPositions = append(expectedPositions, position)
			}
			actual := fixture.runSequence(t.Context(), req)
			if !actual.isCompleteOutputOf("old") || !slices.Equal(actual.promptLogprobPositions, expectedPositions) || actual.counters.CachedTokens > 16 || actual.counters.Failovers == 0 {
				t.Errorf("seed %d: %s; prompt logprob positions %v", seed, actual, actual.promptLogprobPositions)
			}
		})
	}
}

func TestOnlyTheFirstWorkerReportsCachedTokens(t *testing.T) {
	runWithFixture(t, 2, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("prefill", func(_ *engine.Request, ev *engine.Event) error {
			return map[engine.EventKind]error{engine.EventToken: engine.ErrLost}[ev.Kind]
		})
		actual := fixture.runSequence(t.Context(), buildRequest(0))
		if actual.assertCompleted(t, "prefill prefill decode", 2); actual.counters.CachedTokens != 16 {
			t.Errorf("CachedTokens after three workers reported 16 each: actual %d, expected 16", actual.counters.CachedTokens)
		}
	})
}

func TestFailoverSkipsWorkersWithOtherWeights(t *testing.T) {
	runWithFixture(t, 0, 1, func(t *testing.T, fixture *fixture) {
		time.AfterFunc(stepDuration, func() { fixture.addWorker(engine.Decode, "newer") })
		if actual := fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker)); !errors.Is(actual.err, engine.ErrNoWorker) || len(actual.stages) != 1 {
			t.Errorf("unexpected result: %s", actual)
		}
	})
}

func TestRollingWeightUpdateCompletesEachRequestOnOneFingerprint(t *testing.T) {
	runWithFixture(t, 2, 2, func(t *testing.T, fixture *fixture) {
		var goroutines sync.WaitGroup
		goroutines.Go(func() {
			for i, oldMember := range fixture.pool.ListMembers() {
				time.Sleep(500 * time.Millisecond)
				fixture.addWorker(oldMember.Role, "newer")
				fixture.forEachWorker(oldMember.Name, func(w *fakeWorker) { w.report.IsDraining = true })
				// Like a real worker, it exits after it has had no load for some time.
				for idleStepCount := 0; idleStepCount < 25; time.Sleep(stepDuration) {
					if idleStepCount++; fixture.pool.ListMembers()[i].Load > 0 {
						idleStepCount = 0
					}
				}
				fixture.forEachWorker(oldMember.Name, killWorker)
			}
		})
		requestCountByWeights := map[string]int{}
		for requestIndex := range 300 {
			time.Sleep(2 * stepDuration)
			goroutines.Go(func() {
				// One request with two concurrent prompts, followed by a second choice.
				ctx, results, pin := t.Context(), make(chan *sequenceResult, 3), new(engine.FingerprintPin)
				firstReq, secondReq, secondChoiceReq := buildRequest(requestIndex), buildRequest(1000+requestIndex), buildRequest(requestIndex)
				firstReq.Pin, secondReq.Pin, secondChoiceReq.Pin = pin, pin, pin
				go func() { results <- fixture.runSequence(ctx, secondReq) }()
				results <- fixture.runSequence(ctx, firstReq)
				secondChoiceReq.Choice = 1
				results <- fixture.runSequence(ctx, secondChoiceReq)
				sequenceResults := []*sequenceResult{<-results, <-results, <-results}
				for _, weights := range []string{"old", "newer"} {
					if !slices.ContainsFunc(sequenceResults, func(actual *sequenceResult) bool { return !actual.isCompleteOutputOf(weights) }) {
						fixture.withLock(func() { requestCountByWeights[weights]++ })
						return
					}
				}
				t.Errorf("request %d: %v", requestIndex, sequenceResults)
			})
		}
		if goroutines.Wait(); requestCountByWeights["old"] < 20 || requestCountByWeights["newer"] < 20 {
			t.Errorf("requests by weights: actual %v, expected at least 20 each", requestCountByWeights)
		}
	})
}

func TestWorkersWithoutARequiredFeatureDoNotCountAsRetries(t *testing.T) {
	runWithFixture(t, 6, 1, func(t *testing.T, fixture *fixture) {
		fixture.injectFault("prefill", newErrorFault(engine.ErrUnsupported))
		fixture.runSequence(t.Context(), buildRequest(0)).assertCompleted(t, "prefill prefill prefill prefill prefill prefill decode", 0)
	})
}
