package cpu

import (
	"flag"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"kvrelay/engine/native/arena"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/internal/testenv"
)

var benchmarkModelFlag = flag.String("model", "", "the `directory` of a model to benchmark instead of the default model")

func getBenchmarkModelDirectory(b *testing.B) string {
	if *benchmarkModelFlag != "" {
		return *benchmarkModelFlag
	}
	return testenv.DownloadDefaultModel(b)
}

func BenchmarkLoad(b *testing.B) {
	dir := getBenchmarkModelDirectory(b)
	for b.Loop() {
		model, err := Load(b.Context(), dir, runtime.GOMAXPROCS(0), kernel.None)
		if err != nil {
			b.Fatal(err)
		}
		b.SetBytes(int64(model.SizeInBytes()))
		model.Close()
	}
}

// BenchmarkForward measures forward passes without the scheduler or the sampler.
func BenchmarkForward(b *testing.B) {
	for _, quantization := range []kernel.Quantization{kernel.None, kernel.Int8, kernel.Int4} {
		b.Run("quantize="+string(quantization), func(b *testing.B) {
			benchmarkForward(b, loadQuantizedModel(b, getBenchmarkModelDirectory(b), quantization))
		})
	}
}

func benchmarkForward(b *testing.B, model *Model) {
	const pageCount, chunkSize = 1120, 512
	runner, sink := newTestRunner(b, model, kernel.ListAvailable()[0], runtime.GOMAXPROCS(0)), func(_, _, _ int, _ []float32) {}
	memory, err := arena.New(paged.CountElements(paged.GetBlockShape(model.Config, 16), pageCount, paged.NewPackedLayout(16)))
	if err != nil {
		b.Fatal(err)
	}
	defer memory.Close()
	cache, tokens := paged.New(paged.GetBlockShape(model.Config, 16), pageCount, paged.NewPackedLayout(16), memory.Allocate), newIndexRange(chunkSize)
	clear(cache.Keys.Data) // unwritten memory maps to the shared zero page, which is always in the CPU cache
	clear(cache.Values.Data)

	runBenchmark := func(name string, tokens int, passes ...[]paged.Chunk) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				for _, chunks := range passes {
					runner.Forward(cache, chunks, sink)
				}
			}
			b.ReportMetric(float64(tokens*b.N)/b.Elapsed().Seconds(), "tokens/s")
			b.ReportMetric(float64(countFLOPs(model, slices.Concat(passes...))*b.N)/float64(b.Elapsed().Nanoseconds()), "GFLOP/s")
		})
	}
	for _, tokenCount := range []int{1024, 4096} {
		var passes [][]paged.Chunk
		for start := 0; start < tokenCount; start += chunkSize {
			passes = append(passes, []paged.Chunk{{Tokens: tokens, Start: start, Pages: newIndexRange(pageCount), LogitCount: (start + chunkSize) / tokenCount}})
		}
		runBenchmark(fmt.Sprintf("prefill=%d", tokenCount), tokenCount, passes...)
	}
	for _, rowCount := range []int{1, 2, 3, 4, 6, 8} { // as when speculative decoding verifies proposals
		runBenchmark(fmt.Sprintf("rows=%d", rowCount), rowCount, []paged.Chunk{{Tokens: tokens[:rowCount], Start: 128, Pages: newIndexRange(pageCount), LogitCount: rowCount}})
	}
	for _, testCase := range []struct{ streamCount, contextLen int }{{1, 32}, {1, 1024}, {16, 1024}} {
		var chunks []paged.Chunk
		for i := range testCase.streamCount {
			chunks = append(chunks, paged.Chunk{Tokens: tokens[i : i+1], Start: testCase.contextLen, Pages: newIndexRange(pageCount)[i*70:], LogitCount: 1})
		}
		runBenchmark(fmt.Sprintf("streams=%d,context=%d", testCase.streamCount, testCase.contextLen), testCase.streamCount, chunks)
	}
}

// countFLOPs returns the operations in the matrix products of chunks, without padding or masked
// tokens. After its keys and values, the last layer computes only the rows that need logits.
func countFLOPs(model *Model, chunks []paged.Chunk) int {
	querySize, productCount := model.HeadCount*model.HeadSize, 0
	for _, chunk := range chunks {
		for i := range chunk.Tokens {
			completeLayerCount := model.LayerCount - 1
			if i >= len(chunk.Tokens)-chunk.LogitCount {
				completeLayerCount, productCount = model.LayerCount, productCount+model.VocabSize*model.HiddenSize
			}
			productCount += model.LayerCount * model.HiddenSize * (querySize + 2*model.KVHeadCount*model.HeadSize)
			productCount += completeLayerCount * (2*querySize*(chunk.Start+i+1) + model.HiddenSize*(querySize+3*model.IntermediateSize))
		}
	}
	return 2 * productCount
}
