package native

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/scheduler"
	"kvrelay/kvstore"
)

// A hookedStore calls beforeLookup before each Lookup and beforePut before each Put, if they are
// set.
type hookedStore struct {
	kvstore.Store
	beforeLookup func(context.Context)
	beforePut    func() error
}

func (s hookedStore) Lookup(ctx context.Context, keys []kvstore.Key) ([]int, error) {
	if s.beforeLookup != nil {
		s.beforeLookup(ctx)
	}
	return s.Store.Lookup(ctx, keys)
}

func (s hookedStore) Put(ctx context.Context, entries []kvstore.Entry) error {
	if s.beforePut != nil {
		if err := s.beforePut(); err != nil {
			return err
		}
	}
	return s.Store.Put(ctx, entries)
}

func TestBadBlockDoesNotAffectOtherSequencesInBatch(t *testing.T) {
	forEachLoadMode(t, func(t *testing.T, fixture *modelFixture) {
		prefillEngine, sharedPrefix := fixture.startEngine(), generateTokens(1, 5*testBlockSize)
		reqs := []engine.Request{
			fixture.runPrefillStage(prefillEngine, buildRequest(slices.Concat(sharedPrefix, generateTokens(2, 20)), 6)),
			fixture.runPrefillStage(prefillEngine, buildRequest(slices.Concat(sharedPrefix, generateTokens(3, 20)), 6)),
			fixture.runPrefillStage(prefillEngine, buildRequest(generateTokens(4, 3*testBlockSize+5), 6)),
		}
		fixture.corruptBlocks(sharedPrefix, 2)

		stepper := fixture.newStepFixture()
		firstStream, sharedPrefixStream, unrelatedStream := stepper.startStream(reqs[0]), stepper.startStream(reqs[1]), stepper.startStream(reqs[2])
		stepper.runWithLateTransfers()

		assertCounters(t, fixture.assertMatchesReference(reqs[0], firstStream.readOutput()).Counters, engine.Counters{BlocksLoaded: 5, BlocksBad: 1, TokensRecomputed: testBlockSize})
		assertCounters(t, fixture.assertMatchesReference(reqs[2], unrelatedStream.readOutput()).Counters, engine.Counters{BlocksLoaded: 3})
		if output := fixture.assertMatchesReference(reqs[1], sharedPrefixStream.readOutput()); output.BlocksLoaded != 1 || output.TokensRecomputed != 0 {
			t.Errorf("expected one loaded block, and prefix-cache hits for the shared prefix: %+v", output.Counters)
		}
	})
}

func TestBadBlocksReportedInDifferentStepsAreRecomputed(t *testing.T) {
	fixture := newModelFixture(t)
	fixture.MaxBatchTokens = 7
	prefillEngine := fixture.startEngine()
	var reqs []engine.Request
	for seed := range 3 {
		reqs = append(reqs, fixture.runPrefillStage(prefillEngine, buildRequest(generateTokens(seed, 4*testBlockSize+2), 30)))
		fixture.corruptBlocks(reqs[seed].Prompt, seed, 3)
	}

	stepper := fixture.newStepFixture()
	streams := []*testStream{stepper.startStream(reqs[0]), stepper.startStream(reqs[1]), stepper.startStream(reqs[2])}
	stepper.stepUntilBlocked()
	for _, stream := range streams {
		stepper.runNextTransfer()
		stepper.stepUntilTokenCount(stream, 2)
	}
	stepper.runWithLateTransfers()

	for i, stream := range streams {
		assertCounters(t, fixture.assertMatchesReference(reqs[i], stream.readOutput()).Counters, engine.Counters{BlocksLoaded: 2, BlocksBad: 2, TokensRecomputed: 2 * testBlockSize})
	}
}

func TestBadBlockReportedAfterPreemptionOrCancellationIsRecomputed(t *testing.T) {
	for _, interruption := range []string{"preempted", "cancelled"} {
		t.Run(interruption, func(t *testing.T) {
			fixture := newModelFixture(t).withPageCount(6)
			req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 4*testBlockSize+2), 5))
			fixture.corruptBlocks(req.Prompt, 1)
			stepper := fixture.newStepFixture()
			stream := stepper.startStream(req)
			stepper.stepUntilBlocked()

			if interruption == "preempted" {
				stepper.scheduler.Preempt(stream.Sequence)
			} else {
				stepper.cancelSequence(stream.sequence)
				stream = stepper.startStream(req)
			}
			stepper.runWithLateTransfers()

			if output := fixture.assertMatchesReference(req, stream.readOutput()); output.BlocksBad == 0 || output.TokensRecomputed != testBlockSize || fixture.countValidBlocks(req.Prompt) != 4 {
				t.Errorf("%+v, and %d stored blocks are valid", output.Counters, fixture.countValidBlocks(req.Prompt))
			}
		})
	}
}

func TestPermanentlyBadBlockIsLookedUpOncePerRequest(t *testing.T) {
	forEachLoadMode(t, func(t *testing.T, fixture *modelFixture) {
		req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 2*testBlockSize+1), 20))
		fixture.corruptBlocks(req.Prompt, 0, 1)
		var lookupCount atomic.Int32
		fixture.Store = hookedStore{fixture.Store, func(context.Context) { lookupCount.Add(1) }, func() error { return errors.New("READONLY") }}

		for range 2 {
			assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksBad: 2, TokensRecomputed: 2 * testBlockSize})
		}
		if lookupCount.Load() != 2 {
			t.Errorf("%d lookups for two requests", lookupCount.Load())
		}
	})
}

func TestRecomputedBlockOverwritesBadBlockInStore(t *testing.T) {
	forEachLoadMode(t, func(t *testing.T, fixture *modelFixture) {
		req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 4*testBlockSize+1), 3))
		fixture.corruptBlocks(req.Prompt, 2)
		assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksLoaded: 3, BlocksBad: 1, TokensRecomputed: testBlockSize})
		waitUntil(t, "the bad block is overwritten", func() bool { return fixture.countValidBlocks(req.Prompt) == 4 })
		assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksLoaded: 4})
	})
}

func TestOnlyMissingBlocksAreRecomputed(t *testing.T) {
	fixture := newModelFixture(t)
	req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 5*testBlockSize+1), 3))
	if err := fixture.Store.(*kvstore.Memory).Delete(t.Context(), fixture.computeKeys(req.Prompt)[1:3]); err != nil {
		t.Fatal(err)
	}
	assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksLoaded: 3, TokensRecomputed: 2 * testBlockSize})
}

func TestStepWithoutComputeWorkStartsLoad(t *testing.T) {
	forEachLoadMode(t, func(t *testing.T, fixture *modelFixture) {
		req := buildRequest(generateTokens(1, 3*testBlockSize), 2)
		fixture.runPrefillStage(fixture.startEngine(), req)
		stepper := fixture.newStepFixture()
		stream := stepper.startStream(req)
		stepper.runWithLateTransfers()
		if output := fixture.assertMatchesReference(req, stream.readOutput()); output.BlocksLoaded != 3 || output.CachedTokens != 3*testBlockSize-1 {
			t.Errorf("%+v", output.Counters)
		}
	})
}

func TestPromptLogprobPositionsAreComputedNotLoaded(t *testing.T) {
	fixture := newModelFixture(t)
	req := buildRequest(generateTokens(1, 4*testBlockSize+1), 1)
	fixture.runPrefillStage(fixture.startEngine(), req)
	req.PromptLogprobStart = 2*testBlockSize + 1
	if output := fixture.runAndAssert(fixture.startEngine(), req); output.BlocksLoaded != 2 || len(output.tokens) != 2*testBlockSize+1 {
		t.Errorf("%+v, %d tokens", output.Counters, len(output.tokens))
	}
}

func TestMultiBatchLoadRecomputesOnlyBadBlocks(t *testing.T) {
	const blockCount = 9
	shape := kvstore.Shape{DType: kvstore.BF16, Layers: 8, Heads: 10, Tokens: testBlockSize, HeadSize: 64} // three blocks fill loadBatchBytes
	cfg := Config{
		CacheTokens: (blockCount + 1) * testBlockSize, BlockSize: testBlockSize, MaxBatchTokens: 512, MaxSeqs: 1,
		Store: kvstore.NewMemory(16 << 20),
	}
	req := buildRequest(generateTokens(1, blockCount*testBlockSize+1), 2)
	runOnNewLoop := func() stageOutput {
		stepper := &stepFixture{t: t}
		stepper.stepLoop = newFakeExecutorLoop(cfg, shape, paged.NewPackedLayout(testBlockSize), func(transfer *scheduler.Transfer) {
			stepper.queuedTransfers = append(stepper.queuedTransfers, transfer)
		})
		stream := stepper.startStream(req)
		stepper.runWithLateTransfers()
		return stream.readOutput()
	}
	runOnNewLoop()
	var key kvstore.Key
	for blockIndex := range blockCount {
		if key.Hash = key.Hash.ComputeNext(req.Prompt[blockIndex*testBlockSize:][:testBlockSize]); blockIndex == 3 || blockIndex == 7 {
			if err := cfg.Store.Put(t.Context(), []kvstore.Entry{{Key: key, Value: make([]byte, shape.Size())}}); err != nil {
				t.Fatal(err)
			}
		}
	}
	actual := runOnNewLoop()
	assertCounters(t, actual.Counters, engine.Counters{BlocksLoaded: blockCount - 2, BlocksBad: 2, TokensRecomputed: 2 * testBlockSize})
	if expected, _ := computeExpected(shape, &req); !areSameTokens(actual.tokens, expected) {
		t.Errorf("actual %+v, expected %+v", actual.tokens, expected)
	}
}
