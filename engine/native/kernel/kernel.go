// Package kernel implements the native engine's arithmetic. Results are bit-identical on every CPU,
// for any tiling and any thread count.
//
// Three rules ensure this. First, the operands of a matrix multiplication are [BF16], so each product
// is exact in float32 and fused multiply-add does not change the result. Second, each sum has a fixed
// order: ascending pairs, odd element first, as in VDPBF16PS. Third, every other kernel is a fixed
// sequence of individually rounded operations, without library calls whose last bit differs between
// machines. With [Int8] and [Int4], the linear layers' sums are integers, which are exact in any order.
//
// The portable kernels are the reference implementation, and the assembly must match them bit for bit.
package kernel

//go:generate go run -C gen . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg kernel
//go:generate go run -C gen . -arm64 ../kernels_arm64.s -stubs ../kernels_arm64.go -pkg kernel

import (
	"fmt"
	"slices"
	"strings"
)

// Version identifies the arithmetic and is part of the block namespace. It must be incremented for any
// change to a result bit, in this package or in the model's use of it.
const Version = 1

// A Set holds the kernels for one instruction set. The portable kernels document their contracts.
type Set struct {
	name                    string
	singleRowPrefetchOffset int // prefetch distance in elements when multiplying one row; 0 means one slice

	multiplyPanel    panelKernel[float32]
	computeScores    func(c []float32, cStride int, q []BF16, dim, rowCount int, keys []BF16, tiles []int32)
	accumulateValues func(c []float32, dim int, p []BF16, pStride, rowCount int, values []BF16, tiles []int32, pairCount int)

	findMax        func(x []float32) float32
	computeSoftmax func(dst []BF16, x []float32, maxValue, scale float32) float32
	computeExp     func(dst, x []float32, maxValue, scale float32) float32
	sumSquares     func(x []float32) float32
	applyWeights   func(dst, x, w []float32, scale float32)
	scaleAndRound  func(dst []BF16, x []float32, scale float32)
	rotatePairs    func(x, y, cos, sin []float32)
	applySwiGLU    func(dst []BF16, stride int, x []float32)

	multiplyPanelInt8 panelKernel[int32]
	applyHadamard     func(dst []float32, x []BF16) float32
	quantizeToInt8    func(dst []uint16, x []float32, scale float32) float32
	rescaleSums       func(c []float32, cStride int, sums, zeroPointSums []int32, rowScales, columnScales []float32, shouldAccumulate bool)
	// multiplyOutliers is nil unless multiplyPanelInt8 can saturate: see [extractOutliers].
	multiplyOutliers func(sums []int32, outliers []uint64, w []uint16)

	multiplyPanelInt4 func(sums []int32, a []uint16, aStride, rowCount int, w []uint16)
	measureInt4Errors func(errors, x, scales []float32)
}

type panelKernel[Sum any] func(
	c []Sum, cStride int, a []uint16, aStride, rowCount int, w []uint16,
	shouldAccumulate bool, prefetchOffset, prefetchStride int,
)

// String returns the name of s, as accepted by [SelectSet].
func (s *Set) String() string { return s.name }

// ListAvailable returns the sets that this CPU supports, fastest first. The last is the portable set.
func ListAvailable() []*Set { return append(listAcceleratedSets(), newPortableSet()) }

// SelectSet returns the available set called name, or the fastest if name is "auto".
func SelectSet(name string) (*Set, error) {
	sets := ListAvailable()
	if name == "auto" {
		return sets[0], nil
	}
	names := make([]string, len(sets))
	for i, set := range sets {
		names[i] = set.name
	}
	if i := slices.Index(names, name); i >= 0 {
		return sets[i], nil
	}
	return nil, fmt.Errorf("kernel set %q is not available on this CPU: use auto or one of %s", name, strings.Join(names, ", "))
}

// RoundUp returns the smallest multiple of unit that is at least n.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// Resize returns s with length n, reallocating if necessary. It does not clear the elements.
func Resize[T any](s []T, n int) []T { return slices.Grow(s[:0], n)[:n] }
