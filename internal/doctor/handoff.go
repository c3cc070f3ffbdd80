package doctor

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/kvstore"
)

// A workerPair can hand a prompt off.
type workerPair struct{ prefill, decode pool.Member }

// A handOffResult describes one request to a workerPair.
type handOffResult struct {
	request    engine.Request
	blockCount int // full blocks of the prompt
	// counters are those of the decode stage.
	counters engine.Counters
	// prefillDuration lasts until the first token, and handOffDuration from then until the decode stage's first token.
	prefillDuration, handOffDuration time.Duration
	err                              error
}

// A borrowedWorker lets a second pool use a worker without closing it.
type borrowedWorker struct{ pool.Worker }

func (borrowedWorker) Close() {}

// newBackend returns a backend that hands off every prompt, however slow that is.
func (f *fleet) newBackend(workers *pool.Pool) engine.Backend {
	return f.driver.NewBackend(relay.Config{Pool: workers, MinPrefillTokens: 1})
}

// runHandOff sends pair a prompt of blockCount blocks that no cache holds, through a pool of only these two workers.
func (f *fleet) runHandOff(ctx context.Context, pair workerPair, blockCount int) (result handOffResult) {
	var pairLog warningRecorder
	pairPool := pool.New(pool.Config{Log: pairLog.newLogger()})
	defer pairPool.Close()
	pairPool.AddWorker(engine.Prefill, borrowedWorker{f.getWorker(pair.prefill)})
	pairPool.AddWorker(engine.Decode, borrowedWorker{f.getWorker(pair.decode)})
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()

	result = handOffResult{request: buildHandOffRequest(blockCount * pair.decode.BlockSize), blockCount: blockCount}
	var stages []engine.Role
	var prefillEndTime time.Time
	startTime := time.Now()
	for event, err := range f.newBackend(pairPool).Engine.Continue(ctx, result.request) {
		if result.err = err; err != nil {
			break
		}
		if event.Kind == engine.EventStageStarted {
			stages = append(stages, event.Stage.Role)
		}
		isDecoding := slices.Contains(stages, engine.Decode)
		if prefillEndTime.IsZero() && (isDecoding || event.Kind == engine.EventToken) {
			prefillEndTime, result.prefillDuration = time.Now(), time.Since(startTime)
		}
		if isDecoding && event.Kind == engine.EventToken && result.handOffDuration == 0 {
			result.handOffDuration = time.Since(prefillEndTime)
		}
		if isDecoding {
			result.counters.Add(event.Counters)
		}
	}
	switch failures := pairLog.findEvents("error"); {
	case errors.Is(result.err, context.DeadlineExceeded) && len(stages) > 0:
		result.err = fmt.Errorf("the %s stage did not finish within %v", stages[len(stages)-1], f.timeout)
	case result.err != nil:
	case len(failures) > 0: // The relay has completed the request on the other worker.
		role, _, _ := strings.Cut(failures[0].Get("worker").Str, "-")
		result.err = fmt.Errorf("the %s worker failed: %s", role, failures[0].Get("error").Str)
	case !slices.Equal(stages, []engine.Role{engine.Prefill, engine.Decode}):
		result.err = fmt.Errorf("the request ran the stages %v, because a worker was busy or lost, or lost its store", stages)
	}
	return result
}

// buildHandOffRequest returns a request whose prompt has one token more than storedTokenCount, because a worker computes
// the last token itself. Its output completes no further block.
func buildHandOffRequest(storedTokenCount int) engine.Request {
	const minTokenID, maxTokenID, outputTokenCount = 32, 255, 3 // Every vocabulary has these ids.
	prompt := make([]int32, storedTokenCount+1)
	for i := range prompt {
		prompt[i] = minTokenID + rand.Int32N(maxTokenID-minTokenID)
	}
	return engine.Request{Prompt: prompt, MaxLen: len(prompt) + outputTokenCount, RootHash: kvstore.ComputeRootHash("kvrelay doctor", fmt.Sprint(rand.Uint64()))}
}

// listNativeKeys returns the keys under which worker, a native one, stores the prompt's blocks.
func (r *handOffResult) listNativeKeys(worker pool.Member) (keys []kvstore.Key) {
	key, _ := kvstore.ParseKey(fmt.Sprintf("%s%s:%x", kvstore.KeyPrefix, worker.Namespace, r.request.RootHash)) // No block has the zero key.
	for tokens := range slices.Chunk(r.request.Prompt[:r.blockCount*worker.BlockSize], worker.BlockSize) {
		key.Hash = key.Hash.ComputeNext(tokens)
		keys = append(keys, key)
	}
	return keys
}
