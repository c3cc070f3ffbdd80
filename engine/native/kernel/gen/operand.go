package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// An operandA describes the left matrix of a multiplication, whose pairs are broadcast.
type operandA struct {
	loadBase func() reg.Register
	stride   reg.Register // nil if isStaged
	isStaged bool
}

const (
	// maxStagedElements is the maximum slice length of a multiplication, and the maximum head dimension.
	maxStagedElements = 1024
	// A staged row holds its widened odd elements followed by its widened even elements. One cache line of
	// padding avoids cache set conflicts between the halves.
	stagedHalfBytes = maxStagedElements/2*pairBytes + cacheLineBytes
)

func newOperandA(param string, stride reg.Register) operandA {
	return operandA{loadBase: func() reg.Register { return loadSliceBase(param) }, stride: stride}
}

// getRowAddresses returns the addresses of rowCount rows, and the base registers to advance along them.
func (a operandA) getRowAddresses(rowCount int) (rows []operand.Mem, pointers []reg.Register) {
	rows, pointers = make([]operand.Mem, rowCount), []reg.Register{copyToRegister(a.loadBase())}
	if a.isStaged {
		for r := range rows {
			rows[r] = getAddress(pointers[0], 2*r*stagedHalfBytes)
		}
		return rows, pointers
	}
	// One pointer addresses three rows, at 0, 1 and 2 strides.
	if rowCount > 3 {
		secondPointer := GP64()
		LEAQ(getAddress(pointers[0], 0).Idx(a.stride, 2), secondPointer)
		ADDQ(a.stride, secondPointer)
		pointers = append(pointers, secondPointer)
	}
	for r := range rows {
		rows[r] = getAddress(pointers[r/3], 0)
		if r%3 > 0 {
			rows[r] = rows[r].Idx(a.stride, uint8(r%3))
		}
	}
	return rows, pointers
}

// stageOperand widens a into a stack buffer once, if mul would otherwise widen it in every pass. It
// supports up to maxStagedElements per row, and reads each row up to a multiple of 16 elements.
func (g *generator) stageOperand(mul multiplier, a operandA, rowCount int, loadElementCount func() reg.Register) operandA {
	if mul.getWideners() == nil || rowCount <= 2 { // one or two rows are memory-bound, so staging would not help
		return a
	}
	buffer := g.getStackBuffer(maxRowCount*2*stagedHalfBytes + cacheLineBytes)
	loadBase := func() reg.Register {
		address := GP64()
		LEAQ(buffer.Offset(cacheLineBytes), address)
		ANDQ(operand.I8(-cacheLineBytes), address)
		return address
	}
	src, dst, v := a.loadBase(), loadBase(), getVector(0, g.getVectorBytes())
	g.emitLoop(loadElementCount(), g.getVectorBytes()/2, func() {
		row := copyToRegister(src)
		for r := range rowCount {
			for i, widener := range mul.getWideners() {
				VMOVUPS(getAddress(row, 0), v)
				widener.widenA(v)
				VMOVAPS(v, getAddress(dst, (2*r+i)*stagedHalfBytes))
			}
			ADDQ(a.stride, row)
		}
		advancePointer(src, g.getVectorBytes())
		advancePointer(dst, g.getVectorBytes())
	})
	return operandA{loadBase: loadBase, isStaged: true}
}
