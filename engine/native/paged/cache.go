// Package paged holds the memory of an engine's KV pages, and is the only code that converts them
// to and from the canonical order of a stored block. The scheduler tracks page ownership.
package paged

import (
	"encoding/binary"
	"slices"

	"kvrelay/engine/native/arena"
	"kvrelay/kvstore"
)

// A Cache is a fixed number of pages, each the keys and values of one block.
// Different pages may be used concurrently.
type Cache struct {
	Shape        kvstore.Shape
	Keys, Values Tensor
}

// A Tensor is the keys, or the values, of every page.
type Tensor struct {
	Data      []uint16
	offsets   offsets
	cellOrder cellOrder
}

// CountElements returns the number of 16-bit elements that a cache of pageCount pages allocates.
func CountElements(shape kvstore.Shape, pageCount int, layout Layout) int {
	_, keyElementCount := newOffsets(layout.Keys, shape, pageCount)
	_, valueElementCount := newOffsets(layout.Values, shape, pageCount)
	return arena.GetAlignedSize(keyElementCount) + arena.GetAlignedSize(valueElementCount)
}

// New returns a cache of pageCount pages, in memory that allocate returns.
func New(shape kvstore.Shape, pageCount int, layout Layout, allocate func(elementCount int) []uint16) *Cache {
	newTensor := func(dimensions []Dimension) Tensor {
		axisOffsets, elementCount := newOffsets(dimensions, shape, pageCount)
		return Tensor{allocate(elementCount), axisOffsets, axisOffsets.detectCellOrder()}
	}
	return &Cache{Shape: shape, Keys: newTensor(layout.Keys), Values: newTensor(layout.Values)}
}

// Offset returns the index in Data of one element.
func (t *Tensor) Offset(layer, head int, page int32, token, dim int) int {
	o := &t.offsets
	return o[Layer][layer] + o[Head][head] + o[Page][page] + o[Token][token] + o[Dim][dim]
}

// Export copies a page into the payload of a block.
func (c *Cache) Export(page int32, payload []byte) {
	c.copyPage(page, payload, (*Tensor).gatherVectors)
}

// Import copies the payload of a block into a page.
func (c *Cache) Import(page int32, payload []byte) {
	c.copyPage(page, payload, (*Tensor).scatterVectors)
}

// copyPage iterates over page in the canonical order, [layer][K, V][head][token]. It calls
// copyVectors for each token, or for each pair of tokens if the layout has contiguous cells.
func (c *Cache) copyPage(page int32, payload []byte, copyVectors func(tensor *Tensor, data []uint16, vectors []byte)) {
	for layer := range c.Shape.Layers {
		for _, tensor := range [...]*Tensor{&c.Keys, &c.Values} {
			tokensPerCopy := 2
			if tensor.cellOrder == cellScattered {
				tokensPerCopy = 1
			}
			for head := range c.Shape.Heads {
				headData := tensor.Data[tensor.Offset(layer, head, page, 0, 0):]
				for token := 0; token < c.Shape.Tokens; token += tokensPerCopy {
					copyVectors(tensor, headData[tensor.offsets[Token][token]:], payload)
					payload = payload[2*tokensPerCopy*c.Shape.HeadSize:]
				}
			}
		}
	}
}

// A cellOrder is the memory order within a cell, which is the four elements of two tokens by two
// dimensions. A contiguous cell is copied as one 64-bit word.
type cellOrder int

const (
	cellScattered  cellOrder = iota
	cellTokenMajor           // a token's two dimensions are adjacent
	cellDimMajor             // a dimension's two tokens are adjacent
)

func (o *offsets) detectCellOrder() cellOrder {
	hasPairDistance := func(axis Axis, distance int) bool {
		for pair := range slices.Chunk(o[axis], 2) {
			if len(pair) < 2 || pair[1]-pair[0] != distance {
				return false
			}
		}
		return true
	}
	switch {
	case len(o[Dim])%4 != 0: // cells are copied in pairs
	case hasPairDistance(Dim, 1) && hasPairDistance(Token, 2):
		return cellTokenMajor
	case hasPairDistance(Token, 1) && hasPairDistance(Dim, 2):
		return cellDimMajor
	}
	return cellScattered
}

// transpose16 and transpose32 swap the odd 16-bit or 32-bit lanes of a with the even lanes of b.
// They convert four dimensions of two tokens into two cells, and back.
func transpose16(a, b uint64) (uint64, uint64) {
	difference := (a>>16 ^ b) & 0x0000ffff_0000ffff
	return a ^ difference<<16, b ^ difference
}

func transpose32(a, b uint64) (uint64, uint64) { return a&0xffffffff | b<<32, a>>32 | b&^0xffffffff }

func (t *Tensor) gatherVectors(data []uint16, vectors []byte) {
	dimOffsets, order := t.offsets[Dim], t.cellOrder
	if order == cellScattered {
		for dim, offset := range dimOffsets {
			binary.LittleEndian.PutUint16(vectors[2*dim:], data[offset])
		}
		return
	}
	firstVector, secondVector := vectors, vectors[2*len(dimOffsets):]
	for dim := 0; dim < len(dimOffsets)-3; dim += 4 {
		firstWord, secondWord := transpose32(loadWord(data, dimOffsets[dim]), loadWord(data, dimOffsets[dim+2]))
		if order == cellDimMajor {
			firstWord, secondWord = transpose16(firstWord, secondWord)
		}
		binary.LittleEndian.PutUint64(firstVector[2*dim:2*dim+8], firstWord)
		binary.LittleEndian.PutUint64(secondVector[2*dim:2*dim+8], secondWord)
	}
}

func (t *Tensor) scatterVectors(data []uint16, vectors []byte) {
	dimOffsets, order := t.offsets[Dim], t.cellOrder
	if order == cellScattered {
		for dim, offset := range dimOffsets {
			data[offset] = binary.LittleEndian.Uint16(vectors[2*dim:])
		}
		return
	}
	firstVector, secondVector := vectors, vectors[2*len(dimOffsets):]
	for dim := 0; dim < len(dimOffsets)-3; dim += 4 {
		firstWord, secondWord := binary.LittleEndian.Uint64(firstVector[2*dim:2*dim+8]), binary.LittleEndian.Uint64(secondVector[2*dim:2*dim+8])
		if order == cellDimMajor {
			firstWord, secondWord = transpose16(firstWord, secondWord)
		}
		firstWord, secondWord = transpose32(firstWord, secondWord)
		storeWord(data, dimOffsets[dim], firstWord)
		storeWord(data, dimOffsets[dim+2], secondWord)
	}
}

// loadWord and storeWord each compile to one 64-bit move instruction.
func loadWord(data []uint16, offset int) uint64 {
	elements := data[offset : offset+4]
	return uint64(elements[0]) | uint64(elements[1])<<16 | uint64(elements[2])<<32 | uint64(elements[3])<<48
}

func storeWord(data []uint16, offset int, word uint64) {
	elements := data[offset : offset+4]
	elements[0], elements[1], elements[2], elements[3] = uint16(word), uint16(word>>16), uint16(word>>32), uint16(word>>48)
}
