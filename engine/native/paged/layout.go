package paged

import (
	"slices"

	"kvrelay/engine/native/kernel"
	"kvrelay/kvstore"
)

// An Axis is one of the five indices of an element of the cache.
type Axis int

// The axisCount.
const (
	Layer Axis = iota
	Head
	Page
	Token // within its page
	Dim
	axisCount
)

// A Dimension is one level of nesting in memory. An axis may be split over several dimensions, as
// a mixed-radix number. Its outermost dimension has Size 0, which stands for the axis's extent
// divided by the sizes of the inner ones.
type Dimension struct {
	Axis Axis
	Size int
}

// A Layout lists the dimensions of the keys and of the values, outermost first.
type Layout struct{ Keys, Values []Dimension }

// NewPackedLayout returns the layout that the kernels read, for pages of blockSize tokens. Pages
// form groups of tokensPerGroup tokens. Within a group, a head's pages are adjacent, so attention
// reads long contiguous ranges. Each group is contiguous, so the operating system commits memory
// on demand: with heads outermost, the first token would commit one huge page per head.
func NewPackedLayout(blockSize int) Layout {
	const tokensPerGroup = 512
	outerDimensions := []Dimension{{Axis: Page}, {Axis: Layer}, {Axis: Head}, {Page, max(1, tokensPerGroup/blockSize)}, {Axis: Token}, {Axis: Dim}}
	return Layout{
		Keys:   slices.Concat(outerDimensions, []Dimension{{Token, kernel.Tile}, {Dim, 2}}),
		Values: slices.Concat(outerDimensions, []Dimension{{Token, 2}}),
	}
}

// offsets holds, for each index along each axis, its term in an element's offset.
type offsets [axisCount][]int

// newOffsets returns the offsets of a tensor with the given dimensions, and its number of
// elements.
func newOffsets(dimensions []Dimension, shape kvstore.Shape, pageCount int) (axisOffsets offsets, elementCount int) {
	extents := [axisCount]int{Layer: shape.Layers, Head: shape.Heads, Page: pageCount, Token: shape.Tokens, Dim: shape.HeadSize}
	var innerSpans [axisCount]int // per axis, the product of the sizes of its inner dimensions
	for axis, extent := range extents {
		axisOffsets[axis], innerSpans[axis] = make([]int, extent), 1
	}
	stride := 1
	for _, dimension := range slices.Backward(dimensions) {
		size := dimension.Size
		if size == 0 {
			size = (extents[dimension.Axis] + innerSpans[dimension.Axis] - 1) / innerSpans[dimension.Axis]
		}
		for i := range axisOffsets[dimension.Axis] {
			axisOffsets[dimension.Axis][i] += i / innerSpans[dimension.Axis] % size * stride
		}
		innerSpans[dimension.Axis] *= size
		stride *= size
	}
	return axisOffsets, stride
}
