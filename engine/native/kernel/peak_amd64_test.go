package kernel

import (
	"testing"
)

// BenchmarkFMAPeak measures the float32 rate of AVX2 on GOMAXPROCS cores, which bounds bf16 prefill
// with those kernels.
func BenchmarkFMAPeak(b *testing.B) {
	const iterationCount = 100_000
	if _, err := SelectSet("avx2"); err != nil {
		b.Skip(err)
	}
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			repeatFMAAVX2(iterationCount)
		}
	})
	reportGFLOPS(b, iterationCount*repeatFMAAVX2(1))
}
