package web

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"
	"testing"
	"time"

	"kvrelay/engine"
)

// startSequence returns a function that receives the next eventCount events of a sequence.
func (f *fixture) startSequence(ctx context.Context, items ...any) (receiveEvents func(eventCount int), stop func()) {
	next, stop := iter.Pull2(f.wrapEngine(fakeEngine(items)).Continue(ctx, f.request))
	return func(eventCount int) {
		for range eventCount {
			if _, err, ok := next(); err != nil || !ok {
				f.tb.Errorf("the sequence ended early, with error %v", err)
			}
		}
	}, stop
}

func TestIntermediateTokensDoNotLockTheRecorder(t *testing.T) {
	for _, kind := range []engine.EventKind{engine.EventToken, engine.EventFrames} {
		fixture := newFixture(t)
		receiveEvents, stop := fixture.startSequence(t.Context(), slices.Repeat([]any{engine.Event{Kind: kind}}, 100)...)
		receiveEvents(1)

		fixture.recorder.mu.Lock()
		done := make(chan struct{})
		go func() {
			defer close(done)
			receiveEvents(99)
		}()
		select {
		case <-done:
		case <-time.After(time.Minute):
			t.Errorf("an event of kind %d blocks on Recorder.mu", kind)
		}
		fixture.recorder.mu.Unlock()
		<-done
		stop()
		fixture.assertState("requests.0.completionTokens", "100")
	}
}

func TestRunningSequenceHasLiveTokenCounts(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		token := newTokenEvent()
		receiveEvents, stop := fixture.startSequence(ctx, newStageEvent(engine.Decode), token, token, 3*time.Second, token, token, token)
		receiveEvents(3)
		fixture.assertState("[requests.0.[outcome,completionTokens],history.#.completionTokens]", `[["",2],[2]]`)
		receiveEvents(2)
		fixture.assertState("[requests.0.[outcome,completionTokens],requests.0.sequences.0.stages.0.[completionTokens,lastTokenTimeMs],history.#.completionTokens]", `[["",4],[4,3000],[2,2]]`)
		receiveEvents(1)
		stop()
		fixture.assertState("[requests.0.[outcome,completionTokens],history.#.completionTokens]", `[["done",5],[2,3]]`)
	})
}

func TestPendingTokensOfUnlistedRequestReachTheirOwnBuckets(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		for range listedCount {
			fixture.startRequest(ctx, "older", "")
		}
		token := newTokenEvent()
		receiveEvents, stop := fixture.startSequence(ctx, token, token, token, 4*time.Second, token, 2*time.Second, token, token)
		defer stop()
		receiveEvents(6)
		fixture.assertState("[requests.#(isBackground==true)#,history.146.completionTokens,history.148.completionTokens,history.149.completionTokens]", "[[],3,1,2]")
	})
}

func TestExpiredPendingTokensAreDropped(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		receiveEvents, stop := fixture.startSequence(ctx, newTokenEvent(), newTokenEvent(), newTokenEvent())
		receiveEvents(3)
		fixture.runSequence(ctx, 5*time.Minute, newFinalTokenEvent()) // This reuses the pending tokens' bucket.
		stop()
		fixture.assertState("history.[149.completionTokens,#.completionTokens]", "[1,[1]]")
	})
}

func TestPendingTokenCountsAreBounded(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		receiveEvents, stop := fixture.startSequence(ctx, slices.Repeat([]any{2 * time.Second, newTokenEvent()}, 1000)...)
		receiveEvents(1000)
		if capacity := cap(fixture.recorder.requests.listRunning(1)[0].traces[0].pendingCounts); capacity > 2*bucketCount {
			t.Errorf("capacity of pendingCounts: actual %d, expected at most %d", capacity, 2*bucketCount)
		}
		stop()
		fixture.assertState("[requests.0.completionTokens,history.#(completionTokens==1)#|#]", "[1000,150]")
		if runningCount := len(fixture.recorder.runningTraces); runningCount != 0 {
			t.Errorf("running traces: actual %d, expected 0", runningCount)
		}
	})
}

func TestConcurrentSnapshotsCountEveryTokenOnce(t *testing.T) {
	const sequenceCount, tokenCount = 30, 2000
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		items := append([]any{newStageEvent(engine.Decode)}, slices.Repeat([]any{newTokenEvent()}, tokenCount)...)
		var goroutines sync.WaitGroup
		for range sequenceCount {
			goroutines.Go(func() { fixture.runSequence(ctx, items...) })
			goroutines.Go(func() { fixture.getState() })
		}
		goroutines.Wait()
		fixture.assertState("history.#.completionTokens", fmt.Sprintf("[%d]", sequenceCount*tokenCount))
	})
}
