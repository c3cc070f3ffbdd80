package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type vectorRegister = reg.Physical

// An isa abstracts the differences between the instruction sets, except for matrix multiplication.
type isa interface {
	// getVectorBytes returns the size of a vector register in bytes.
	getVectorBytes() int
	// packBF16 rounds lo and hi to bf16 and packs both into lo. It may clobber hi and scratch.
	packBF16(lo, hi, scratch vectorRegister)
	// zeroLanesBelow zeroes the lanes of values in which comparand is below threshold or NaN. It may
	// clobber comparand.
	zeroLanesBelow(values, comparand vectorRegister, threshold operand.Op)
}

func getVector(index, sizeInBytes int) vectorRegister {
	spec := map[int]reg.Spec{16: reg.S128, 32: reg.S256, 64: reg.S512}[sizeInBytes]
	return reg.Vector.Lookup(reg.Index(index), spec)
}

const (
	greaterOrEqual = operand.U8(0x1d) // VCMPPS's ordered, quiet predicate
	oddElementMask = 0xffff0000       // selects the odd element of a bf16 pair, which yields its float32 value
)

type avx512 struct{}

func (avx512) getVectorBytes() int { return 64 }

func (avx512) packBF16(lo, hi, _ vectorRegister) {
	emitEVEX("VCVTNE2PS2BF16", prefixF2, 0x72, lo, hi, lo)
}

func (avx512) zeroLanesBelow(values, comparand vectorRegister, threshold operand.Op) {
	VCMPPS(greaterOrEqual, threshold, comparand, reg.K1)
	VMOVAPS_Z(values, reg.K1, values)
}

// Legacy prefixes, as encoded in the EVEX pp field.
const prefixF3, prefixF2 = 2, 3

// emitEVEX emits a 512-bit, three-register instruction of opcode map 0F38 that Go's assembler does not
// support. The operands are in Intel order.
func emitEVEX(name string, prefix, opcode uint32, dst, src1, src2 vectorRegister) {
	d, s1, s2 := uint32(dst.PhysicalIndex()), uint32(src1.PhysicalIndex()), uint32(src2.PhysicalIndex())
	getInvertedBit := func(index, bit uint32) uint32 { return ^index >> bit & 1 }
	p0 := getInvertedBit(d, 3)<<7 | getInvertedBit(s2, 4)<<6 | getInvertedBit(s2, 3)<<5 | getInvertedBit(d, 4)<<4 | 2
	p1 := (^s1&15)<<3 | 4 | prefix
	p2 := 2<<5 | getInvertedBit(s1, 4)<<3
	modRM := 3<<6 | (d&7)<<3 | s2&7

	Commentf("%s %s, %s, %s", name, src2.Asm(), src1.Asm(), dst.Asm())
	Instruction(&ir.Instruction{Opcode: "LONG", Operands: []operand.Op{operand.U32(0x62 | p0<<8 | p1<<16 | p2<<24)}})
	Instruction(&ir.Instruction{Opcode: "WORD", Operands: []operand.Op{operand.U16(opcode | modRM<<8)}})
}

// baselineISA has neither bf16 instructions nor mask registers. It is AVX2 if vectorBytes is 32, and
// NEON if it is 16.
type baselineISA struct {
	*constantTable
	vectorBytes int
}

func (b baselineISA) getVectorBytes() int { return b.vectorBytes }

func (b baselineISA) packBF16(lo, hi, scratch vectorRegister) {
	for _, v := range []vectorRegister{lo, hi} {
		VPSRLD(operand.U8(16), v, scratch)
		VPAND(b.internBits(1), scratch, scratch)
		VPADDD(b.internBits(0x7fff), v, v)
		VPADDD(scratch, v, v)
		VPSRLD(operand.U8(16), v, v)
	}
	narrowLanes(VPACKUSDW, lo, hi)
}

// narrowLanes packs the lanes of lo and then hi into lo, at half their width. The values must fit in that width.
func narrowLanes(emitPack func(...operand.Op), lo, hi vectorRegister) {
	emitPack(hi, lo, lo)
	if lo.Size() == 32 {
		VPERMQ(operand.U8(0b11_01_10_00), lo, lo) // packing interleaves by 128-bit halves
	}
}

func (baselineISA) zeroLanesBelow(values, comparand vectorRegister, threshold operand.Op) {
	VCMPPS(greaterOrEqual, threshold, comparand, comparand)
	VANDPS(comparand, values, values)
}
