package kernel

import (
	"fmt"
	"slices"
	"testing"
)

// These benchmarks run on one core.

func BenchmarkMul(b *testing.B) {
	const outputCount, inputCount = 3072, 576
	generator := newInputGenerator(0)
	weights := generator.generateBF16s(outputCount * inputCount)
	for _, kernels := range listAcceleratedSets() {
		for _, quantization := range []Quantization{None, Int8, Int4} {
			matrix := packMatrix(kernels, quantization, weights, inputCount)
			for _, rowCount := range []int{1, 4, 16, 96} {
				multiplyPanel := newPanelMultiplier(kernels, generator.generateBF16s(rowCount*inputCount), matrix)
				output := make([]float32, rowCount*Panel)
				b.Run(fmt.Sprintf("%s/quantize=%s/rows=%d", kernels, quantization, rowCount), func(b *testing.B) {
					for b.Loop() {
						for panelIndex := range matrix.PanelCount() {
							multiplyPanel(output, Panel, panelIndex, false)
						}
					}
					reportGFLOPS(b, 2*rowCount*outputCount*inputCount)
				})
			}
		}
	}
}

func BenchmarkAttend(b *testing.B) {
	generator := newInputGenerator(0)
	for _, kernels := range listAcceleratedSets() {
		for _, shape := range [][2]int{{64, 512}, {64, 4096}, {128, 512}, {128, 8000}} {
			dim, tokenCount := shape[0], shape[1]
			kv, _, _ := generator.generateContext(tokenCount, dim)
			queries := generator.generateBF16s(MaxQueryCount * dim)
			lengths := slices.Repeat([]int{tokenCount}, MaxQueryCount)
			attention := kernels.NewAttention(dim)
			out := slices.Collect(slices.Chunk(make([]BF16, len(queries)), dim))
			b.Run(fmt.Sprintf("%s/head=%d/context=%d", kernels, dim, tokenCount), func(b *testing.B) {
				for b.Loop() {
					attention.Attend(out, queries, lengths, kv)
				}
				reportGFLOPS(b, 4*MaxQueryCount*tokenCount*dim)
			})
		}
	}
}

func reportGFLOPS(b *testing.B, flopCount int) {
	b.ReportMetric(float64(flopCount*b.N)/float64(b.Elapsed().Nanoseconds()), "GFLOP/s")
}
