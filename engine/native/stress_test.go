package native

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"

	"kvrelay/engine"
)

// The simulation has no goroutines, so this test covers the engine's concurrency: requests are
// cancelled, paused and preempted, and then the engine closes while others are running.
func TestConcurrentCancelsPausesAndCloseLeaveOutputUnchanged(t *testing.T) {
	forEachLoadMode(t, func(t *testing.T, fixture *modelFixture) {
		const callerCount, minStreamCount = 8, 60
		fixture = fixture.withPageCount(10)
		var reqs []engine.Request
		var expectedOutputs []stageOutput
		for i := range 6 {
			reqs = append(reqs, buildRequest(generateTokens(i%3, 2*testBlockSize+7*i), 2*testBlockSize))
			expectedOutputs = append(expectedOutputs, fixture.runAndAssert(fixture.startEngine(), reqs[i]))
		}
		testEngine, err := New(fixture.runner, fixture.Config)
		if err != nil {
			t.Fatal(err)
		}
		var requestGroup sync.WaitGroup
		streamEnds := make(chan struct{}, minStreamCount)
		for caller := range callerCount {
			requestGroup.Go(func() {
				for rng := rand.New(rand.NewPCG(uint64(caller), 0)); ; {
					i := rng.IntN(len(reqs))
					req := reqs[i]
					req.PauseAt = rng.IntN(2) * (req.Len() + 1 + rng.IntN(testBlockSize))
					output := runRequestAndCancel(t.Context(), testEngine, req, 1+rng.IntN(6*testBlockSize))
					if !areSameTokens(output.tokens, expectedOutputs[i].tokens[:len(output.tokens)]) {
						t.Errorf("request %d: the tokens %v are no prefix of the expected ones", i, output.tokens)
					}
					if errors.Is(output.err, engine.ErrStopped) {
						return
					}
					select {
					case streamEnds <- struct{}{}:
					default:
					}
				}
			})
		}
		for range minStreamCount {
			<-streamEnds
		}
		testEngine.Close()
		requestGroup.Wait()
	})
}

// runRequestAndCancel is like runRequest, but cancels the context after remainingEventCount
// events.
func runRequestAndCancel(ctx context.Context, testEngine engine.Engine, req engine.Request, remainingEventCount int) (output stageOutput) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for event, err := range testEngine.Continue(ctx, req) {
		output.addEvent(*event)
		if output.err, remainingEventCount = err, remainingEventCount-1; remainingEventCount == 0 {
			cancel()
		}
	}
	return output
}
