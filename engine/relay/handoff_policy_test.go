package relay_test

import (
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

const (
	// The fake worker needs 11 steps for a prompt and its first token.
	fastHandOff, slowHandOff  = 2 * stepDuration, 30 * stepDuration
	handedOffRoute, skipRoute = "prefill decode", "decode"
)

// A policyFixture runs sequences with unique prompts on workers whose hand-offs take handOffDuration.
type policyFixture struct {
	*fixture
	config          relay.Config
	handOffDuration time.Duration
	sequenceCount   atomic.Int32
	// modifyRequest and onEvent may be nil. onEvent is called as the client receives an event.
	modifyRequest func(*engine.Request)
	onEvent       func(engine.Event)
}

func runWithPolicyFixture(t *testing.T, testBody func(*policyFixture)) {
	t.Helper()
	runWithFixture(t, 1, 1, func(_ *testing.T, base *fixture) {
		base.registry = prometheus.NewRegistry()
		testBody(&policyFixture{fixture: base, handOffDuration: slowHandOff, config: relay.Config{
			Pool: base.pool, Metrics: relay.NewMetrics(base.registry), HandOffPolicy: new(relay.HandOffPolicy),
			Capabilities: engine.Capabilities{PrefillEmitsToken: true, HandOffCanBeSlow: true},
		}})
	})
}

// runUniqueSequence returns the route of a sequence, and asserts its tokens. It creates a relay, as a reload does.
func (f *policyFixture) runUniqueSequence() string {
	result := sequenceResult{req: buildRequest(int(f.sequenceCount.Add(1)) * 1000)}
	if f.modifyRequest != nil {
		f.modifyRequest(&result.req)
	}
	policyRelay := relay.New(f.config)
	job := policyRelay.NewTokenJob(result.req, func(_ engine.Role, lease *pool.Lease, req engine.Request) iter.Seq2[*engine.Event, error] {
		if req.IsContinuation() {
			time.Sleep(f.handOffDuration)
		}
		return lease.Session.(engine.Engine).Continue(lease.Context(), req)
	})
	for ev, err := range policyRelay.Run(f.t.Context(), job) {
		if result.err = err; ev.Kind == engine.EventStageStarted {
			result.stages = append(result.stages, ev.Stage)
		} else if ev.Kind == engine.EventToken {
			result.tokens = append(result.tokens, ev.Token.ID)
		}
		if f.onEvent != nil {
			f.onEvent(*ev)
		}
	}
	if !result.isCompleteOutputOf("old") {
		f.t.Errorf("actual %s; expected the complete output", &result)
	}
	return result.formatRoute()
}

// assertRoutes runs sequenceCount sequences, one at a time.
func (f *policyFixture) assertRoutes(sequenceCount int, expected string) {
	f.t.Helper()
	for i := range sequenceCount {
		if actual := f.runUniqueSequence(); actual != expected {
			f.t.Fatalf("route of sequence %d of %d: actual %q, expected %q", i+1, sequenceCount, actual, expected)
		}
	}
}

// advanceToProbe makes the next sequence the first probe.
func (f *policyFixture) advanceToProbe() {
	f.t.Helper()
	f.assertRoutes(3, handedOffRoute)
	f.assertRoutes(9, skipRoute)
	time.Sleep(5 * time.Second)
}

func TestSlowHandOffsAreSkippedUntilProbeIsFast(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		f.advanceToProbe()
		f.assertRoutes(1, handedOffRoute)
		time.Sleep(time.Hour)
		f.assertRoutes(8, skipRoute)
		f.handOffDuration = fastHandOff
		f.assertRoutes(5, handedOffRoute)
		if count, reason := f.sumCounter("kvrelay_prefill_skipped_total"); count != 17 || reason != "slow_handoff" {
			t.Errorf("skipped prefill stages: actual %v with reason %q, expected 17 with slow_handoff", count, reason)
		}
	})
}

func TestFastHandOffResetsSlowCount(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		for _, f.handOffDuration = range []time.Duration{slowHandOff, fastHandOff, slowHandOff, fastHandOff} {
			f.assertRoutes(2, handedOffRoute)
		}
	})
}

func TestSlowHandOffsAffectOnlyTheirBucket(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		f.assertRoutes(3, handedOffRoute)
		for extraTokenCount, expected := range map[int]string{63 - promptLen: skipRoute, 64 - promptLen: handedOffRoute} {
			f.modifyRequest = func(req *engine.Request) {
				req.Prompt, req.MaxLen = append(req.Prompt, make([]int32, extraTokenCount)...), req.MaxLen+extraTokenCount
			}
			f.assertRoutes(1, expected)
		}
		f.modifyRequest = func(req *engine.Request) { req.MaxLen = promptLen + 1 }
		f.assertRoutes(1, "prefill")
	})
}

func TestSlowHandOffsThatDoNotCauseSkips(t *testing.T) {
	for name, configure := range map[string]func(*policyFixture){
		"explicit MinPrefillTokens": func(f *policyFixture) { f.config.MinPrefillTokens = 16 },
		"native workers":            func(f *policyFixture) { f.config.Capabilities = engine.GetNativeCapabilities() },
		"first output is the last": func(f *policyFixture) {
			f.modifyRequest = func(req *engine.Request) { req.MaxLen = promptLen + 2 }
		},
		"prompt cached on the prefill worker": func(f *policyFixture) {
			f.injectFault("prefill", func(_ *engine.Request, ev *engine.Event) error {
				if ev.Kind == engine.EventCounters {
					ev.Counters.CachedTokens = 32
				}
				return nil
			})
		},
		"slow client": func(f *policyFixture) {
			f.handOffDuration, f.onEvent = fastHandOff, func(engine.Event) { time.Sleep(slowHandOff) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithPolicyFixture(t, func(f *policyFixture) {
				configure(f)
				f.assertRoutes(6, handedOffRoute)
			})
		})
	}
}

func TestFailoverIsNotSlowHandOff(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		f.assertRoutes(2, handedOffRoute)
		f.injectFault("decode", newErrorFault(engine.ErrStopped))
		f.assertRoutes(1, "prefill decode prefill")
		f.injectFault("decode", nil)
		f.assertRoutes(1, handedOffRoute)
		f.assertRoutes(1, skipRoute)
	})
}

func TestDecodeWorkerComputesAtMostTwoSkippedPrompts(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		f.assertRoutes(3, handedOffRoute)
		var sequences sync.WaitGroup
		for range 10 {
			sequences.Go(func() { f.runUniqueSequence() })
		}
		sequences.Wait()
		if decodePeak, prefillPeak := f.workers["decode-0"].peakPromptCount, f.workers["prefill-0"].peakPromptCount; decodePeak != 2 || prefillPeak != 8 {
			t.Errorf("concurrent prompts: actual %d on decode and %d on prefill, expected 2 and 8", decodePeak, prefillPeak)
		}
	})
}

func TestProbeBesideSkippedPromptSuspendsSkipping(t *testing.T) {
	// The skipped prompt is in progress at the start of the probe's hand-off, or at its end.
	for _, delay := range []time.Duration{5 * stepDuration, 5*stepDuration + slowHandOff} {
		runWithPolicyFixture(t, func(f *policyFixture) {
			f.advanceToProbe()
			var probe sync.WaitGroup
			probe.Go(func() { f.runUniqueSequence() })
			time.Sleep(delay)
			f.assertRoutes(1, skipRoute)
			probe.Wait()
			f.assertRoutes(1, handedOffRoute)
			f.assertRoutes(1, skipRoute)
		})
	}
}

func TestPrefixCachedOnlyOnDecodeWorkerIsNotFastHandOff(t *testing.T) {
	runWithPolicyFixture(t, func(f *policyFixture) {
		f.assertRoutes(2, handedOffRoute)
		prefix := make([]int32, 256)
		f.runSequence(f.t.Context(), engine.Request{Prompt: prefix, MaxLen: len(prefix) + completionLen, Choice: 1}).assertCompleted(f.t, "decode", 0)
		f.handOffDuration, f.modifyRequest = fastHandOff, func(req *engine.Request) {
			req.Prompt, req.MaxLen = slices.Concat(prefix, req.Prompt), len(prefix)+req.MaxLen
		}
		f.assertRoutes(1, handedOffRoute)
		f.handOffDuration, f.modifyRequest = slowHandOff, nil
		f.assertRoutes(1, handedOffRoute)
		f.assertRoutes(1, skipRoute)
	})
}
