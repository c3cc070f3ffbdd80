package native

import (
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/scheduler"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// listLayouts returns two layouts that other engines use, and the kernels' packed layout.
func listLayouts(blockSize int) []paged.Layout {
	tokenMajor := []paged.Dimension{{Axis: paged.Layer}, {Axis: paged.Page}, {Axis: paged.Token}, {Axis: paged.Head}, {Axis: paged.Dim}}
	headMajor := []paged.Dimension{{Axis: paged.Layer}, {Axis: paged.Page}, {Axis: paged.Head}, {Axis: paged.Token}, {Axis: paged.Dim}}
	return []paged.Layout{{Keys: tokenMajor, Values: tokenMajor}, {Keys: headMajor, Values: headMajor}, paged.NewPackedLayout(blockSize)}
}

// The fake executor works with any layout, because it addresses each element through
// Tensor.Offset.
func TestEnginesWithDifferentLayoutsExchangeBlocks(t *testing.T) {
	for _, shape := range []kvstore.Shape{
		{DType: kvstore.BF16, Layers: 2, Heads: 3, Tokens: 32, HeadSize: 8},
		{DType: kvstore.BF16, Layers: 1, Heads: 16, Tokens: 16, HeadSize: 16},
	} {
		for writerIndex, writerLayout := range listLayouts(shape.Tokens) {
			for readerIndex, readerLayout := range listLayouts(shape.Tokens) {
				cfg := Config{
					CacheTokens: 4 * shape.Tokens, BlockSize: shape.Tokens, MaxBatchTokens: 64, MaxSeqs: 1,
					Store: kvstore.NewMemory(1 << 20),
				}
				req := buildRequest(generateTokens(1, 2*shape.Tokens+3), 3)
				var actual stageOutput
				for _, layout := range []paged.Layout{writerLayout, readerLayout} {
					stepper := &stepFixture{t: t}
					stepper.stepLoop = newFakeExecutorLoop(cfg, shape, layout, func(transfer *scheduler.Transfer) {
						stepper.queuedTransfers = append(stepper.queuedTransfers, transfer)
					})
					stream := stepper.startStream(req)
					stepper.runWithLateTransfers()
					actual = stream.readOutput()
				}
				if expected, _ := computeExpected(shape, &req); !areSameTokens(actual.tokens, expected) || actual.BlocksLoaded != 2 {
					t.Errorf("%+v, from layout %d to %d: %+v", shape, writerIndex, readerIndex, actual)
				}
			}
		}
	}
}

func TestRealModelBlocksRoundTripThroughEveryLayout(t *testing.T) {
	// For llama, the block size equals the head size.
	for architecture, blockSize := range map[string]int{"qwen3": testBlockSize, "llama": 64} {
		fixture := newModelFixtureFromDirectory(t, testenv.CreateTinyModel(t, architecture))
		fixture.BlockSize = blockSize
		req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 3*blockSize+1), 4))
		for _, layout := range listLayouts(blockSize) {
			transfer := &scheduler.Transfer{Kind: scheduler.Save}
			for i, key := range fixture.computeKeys(req.Prompt) {
				transfer.Blocks = append(transfer.Blocks, scheduler.Block{Hash: key.Hash, Page: int32(5 - i)})
			}
			worker := newTransferWorker(fixture.Config, ComputeNamespace(fixture.runner.GetInfo(), blockSize), fixture.newNaNCache(layout))
			worker.loadBlocks(t.Context(), new(transferBuffers), transfer)
			worker.store = kvstore.NewMemory(1 << 20)
			worker.saveBlocks(t.Context(), new(transferBuffers), transfer, func() {})

			fixture.Store = worker.store
			assertCounters(t, fixture.runAndAssert(fixture.startEngine(), req).Counters, engine.Counters{BlocksLoaded: 3})
		}
	}
}
