package native

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/scheduler"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// These tests cover page ownership. A checksum cannot detect a block that was already wrong when
// it was saved.

func TestNextTurnLoadsOnlyFullyComputedBlocks(t *testing.T) {
	// The last token of a turn has no KV, so a block that ends with it is incomplete.
	for length, fullBlockCount := range map[int]int{3 * testBlockSize: 2, 3*testBlockSize + 1: 3} {
		fixture := newModelFixture(t)
		stepper, firstRequest := fixture.newStepFixture(), buildRequest(generateTokens(1, 20), length-20)
		stream := stepper.startStream(firstRequest)
		stepper.runWithLateTransfers()

		reply := stream.readOutput()
		nextRequest := buildRequest(slices.Concat(firstRequest.Prompt, reply.getTokenIDs(), generateTokens(2, 9)), 5)
		assertCounters(t, fixture.runAndAssert(fixture.startEngine(), nextRequest).Counters, engine.Counters{BlocksLoaded: fullBlockCount})
	}
}

func TestPagesOfCancelledLoadAreNotReusedUntilItEnds(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(5)
	cancelledRequest := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 4*testBlockSize+1), 5))
	nextRequest := buildRequest(generateTokens(2, testBlockSize-1), 2*testBlockSize)
	stepper := fixture.newStepFixture()
	stream := stepper.startStream(cancelledRequest)
	stepper.stepUntilBlocked()

	stepper.cancelSequence(stream.sequence)
	stream = stepper.startStream(nextRequest)
	stepper.runWithLateTransfers() // the cancelled load ends only after nextRequest is blocked

	fixture.assertMatchesReference(nextRequest, stream.readOutput())
}

func TestPagesOfCancelledSaveAreNotReusedUntilCopied(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(5)
	cancelledRequest := buildRequest(generateTokens(1, 4*testBlockSize+1), 5)
	nextRequest := buildRequest(generateTokens(2, testBlockSize-1), 2*testBlockSize)
	stepper := fixture.newStepFixture()
	stream := stepper.startStream(cancelledRequest)
	stepper.stepUntilBlocked()
	stepper.runNextTransfer()
	stepper.stepUntilTokenCount(stream, 1)

	stepper.cancelSequence(stream.sequence)
	stream = stepper.startStream(nextRequest)
	stepper.runWithLateTransfers()

	fixture.assertMatchesReference(nextRequest, stream.readOutput())
	assertCounters(t, fixture.runAndAssert(fixture.startEngine(), cancelledRequest).Counters, engine.Counters{BlocksLoaded: 4})
}

func TestChunkedPrefillSavesEveryFullBlock(t *testing.T) {
	for _, tokenBudget := range []int{1, 7, 17, 37} {
		fixture := newModelFixture(t)
		fixture.MaxBatchTokens = tokenBudget
		req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 9*testBlockSize+5), 3))
		assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksLoaded: 9})
	}
}

func TestLookupMissesWithOtherWeightsBlockSizeOrRootHash(t *testing.T) {
	fixture := newModelFixture(t)
	req := buildRequest(generateTokens(1, 4*testBlockSize+1), 2)
	req.RootHash = kvstore.ComputeRootHash("alice", "salt")
	fixture.runPrefillStage(fixture.startEngine(), req)
	assertLoadedCount := func(description string, fixture *modelFixture, rootHash kvstore.BlockHash, expectedCount int) {
		req := req
		req.RootHash = rootHash
		if output := fixture.runAndAssert(fixture.startEngine(), req); output.BlocksLoaded != expectedCount || output.BlocksBad != 0 {
			t.Errorf("%s: %+v", description, output.Counters)
		}
	}

	assertLoadedCount("another tenant", fixture, kvstore.ComputeRootHash("bob", "salt"), 0)
	assertLoadedCount("another salt", fixture, kvstore.ComputeRootHash("alice", ""), 0)
	assertLoadedCount("the same concatenation of tenant and salt", fixture, kvstore.ComputeRootHash("alices", "alt"), 0)
	largeBlockFixture := *fixture
	largeBlockFixture.BlockSize = 2 * testBlockSize
	assertLoadedCount("another block size", &largeBlockFixture, req.RootHash, 0)

	dir := testenv.CreateTinyModel(t, "llama")
	copyFixture := newModelFixtureFromDirectory(t, dir)
	copyFixture.Store = fixture.Store
	assertLoadedCount("the same weights in another directory", copyFixture, req.RootHash, 4)

	quantizedFixture := *fixture
	quantizedFixture.runner = loadRunner(t, dir, kernel.Int8)
	assertLoadedCount("another quantization", &quantizedFixture, req.RootHash, 0)

	files, _ := filepath.Glob(filepath.Join(dir, "*.safetensors"))
	weights, err := os.ReadFile(files[0])
	if err != nil {
		t.Fatal(err)
	}
	weights[len(weights)-1] ^= 0x80
	if err := os.WriteFile(files[0], weights, 0o600); err != nil {
		t.Fatal(err)
	}
	changedWeightFixture := newModelFixtureFromDirectory(t, dir)
	changedWeightFixture.Store = fixture.Store
	assertLoadedCount("one changed weight", changedWeightFixture, req.RootHash, 0)
}

func TestConversationsReloadedFromStoreStayIsolated(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(12)
	stepper := fixture.newStepFixture()
	histories := make([][]int32, 8)
	for i := range histories {
		histories[i] = append(generateTokens(1, testBlockSize+4), int32(i)) // they differ in one token
	}
	var total engine.Counters
	for turn := range 3 {
		var streams []*testStream
		for i := range histories {
			histories[i] = append(histories[i], generateTokens(turn, 9)...)
			streams = append(streams, stepper.startStream(buildRequest(histories[i], 20)))
		}
		stepper.runWithEarlyTransfers()
		for i, stream := range streams {
			output := fixture.assertMatchesReference(*stream.req, stream.readOutput())
			total.Add(output.Counters)
			histories[i] = append(histories[i], output.getTokenIDs()...)
		}
	}
	if total.BlocksLoaded < 2*len(histories) || total.Preemptions == 0 {
		t.Errorf("the store was not needed: %+v", total)
	}
}

func TestPreemptedSequenceReloadsBlocksOfQueuedSaves(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(5)
	olderRequest, youngerRequest := buildRequest(generateTokens(1, testBlockSize-1), 4*testBlockSize+1), buildRequest(generateTokens(2, testBlockSize-1), 3*testBlockSize)
	stepper := fixture.newStepFixture()
	olderStream, youngerStream := stepper.startStream(olderRequest), stepper.startStream(youngerRequest)

	stepper.stepUntilBlocked() // until no page is free; no save has run
	if youngerStream.readOutput().Preemptions != 1 || !slices.ContainsFunc(stepper.queuedTransfers, func(transfer *scheduler.Transfer) bool {
		return transfer.Sequence == youngerStream.Sequence && transfer.Kind == scheduler.Save
	}) {
		t.Fatalf("expected a preemption with saves queued: %+v", youngerStream.readOutput().Counters)
	}
	stepper.runWithLateTransfers()

	fixture.assertMatchesReference(olderRequest, olderStream.readOutput())
	assertCounters(t, fixture.assertMatchesReference(youngerRequest, youngerStream.readOutput()).Counters, engine.Counters{Preemptions: 1, BlocksLoaded: 2})
}

func TestPreemptionFlushesBlocksMissingFromStore(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(7)
	olderRequest, youngerRequest := buildRequest(generateTokens(1, testBlockSize-1), 6*testBlockSize+1), buildRequest(generateTokens(2, 3*testBlockSize), 3*testBlockSize)
	stepper := fixture.newStepFixture()
	olderStream, youngerStream := stepper.startStream(olderRequest), stepper.startStream(youngerRequest)
	stepper.runStep(t.Context())
	stepper.runNextTransfer() // the lookup
	stepper.stepUntilTokenCount(youngerStream, 1)
	for len(stepper.queuedTransfers) > 0 {
		stepper.runNextTransfer()
	}
	if fixture.countValidBlocks(youngerRequest.Prompt) != 3 || fixture.Store.(*kvstore.Memory).Delete(t.Context(), fixture.computeKeys(youngerRequest.Prompt)) != nil {
		t.Fatal("the prompt was not saved")
	}

	stepper.runWithLateTransfers()

	fixture.assertMatchesReference(olderRequest, olderStream.readOutput())
	assertCounters(t, fixture.assertMatchesReference(youngerRequest, youngerStream.readOutput()).Counters, engine.Counters{Preemptions: 1, BlocksLoaded: 4})
}

func TestBlocksRecomputedAfterPreemptionAreSaved(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(5)
	olderRequest, youngerRequest := buildRequest(generateTokens(1, testBlockSize-1), 4*testBlockSize+1), buildRequest(generateTokens(2, testBlockSize-1), 3*testBlockSize)
	putErr := kvstore.ErrDown
	fixture.Store = hookedStore{Store: fixture.Store, beforePut: func() error { return putErr }}
	stepper := fixture.newStepFixture()
	olderStream, youngerStream := stepper.startStream(olderRequest), stepper.startStream(youngerRequest)
	for stepper.stepUntilBlocked(); olderStream.readOutput().finishReason == ""; stepper.stepUntilBlocked() {
		stepper.runNextTransfer()
	}

	putErr = nil
	stepper.runWithLateTransfers()

	actual := fixture.assertMatchesReference(youngerRequest, youngerStream.readOutput())
	assertCounters(t, actual.Counters, engine.Counters{Preemptions: 1, TokensRecomputed: 2 * testBlockSize})
	if validCount := fixture.countValidBlocks(slices.Concat(youngerRequest.Prompt, actual.getTokenIDs())); validCount != 3 {
		t.Errorf("%d of its 3 blocks are in the store", validCount)
	}
}
