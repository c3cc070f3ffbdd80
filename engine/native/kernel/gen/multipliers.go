package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// A multiplier emits the inner step of a matrix multiplication for one instruction set.
type multiplier interface {
	// getColumnCount returns the number of sum vectors per row that fit in registers for rowCount rows.
	getColumnCount(rowCount int) int
	// emitDotProduct adds to sums[r][v] the dot product of the pair at a[r] with each pair of the vector
	// at b[v]. sums occupies the lowest registers; all other registers may be clobbered.
	emitDotProduct(sums [][]vectorRegister, a, b []operand.Mem, isStaged bool)
	// getWideners returns nil if the instructions operate on packed pairs.
	getWideners() []widener
}

// A widener widens the odd or the even elements of a vector of A or B, in place.
type widener struct{ widenA, widenB func(vectorRegister) }

// dpbf16psMultiplier is the bf16 multiplier for AVX-512.
type dpbf16psMultiplier struct{}

func (dpbf16psMultiplier) getColumnCount(int) int { return 4 }
func (dpbf16psMultiplier) getWideners() []widener { return nil }

func (dpbf16psMultiplier) emitDotProduct(sums [][]vectorRegister, a, b []operand.Mem, _ bool) {
	const firstBRegister, firstARegister = 24, 28
	for v := range b {
		VMOVUPS(b[v], getVector(firstBRegister+v, 64))
	}
	for r := range a {
		pair := getVector(firstARegister+r%4, 64)
		VBROADCASTSS(a[r], pair)
		for v := range b {
			emitEVEX("VDPBF16PS", prefixF3, 0x52, sums[r][v], pair, getVector(firstBRegister+v, 64))
		}
	}
}

// An outerProductMultiplier implements all other multipliers. It keeps the shorter of A and B in
// registers and streams the longer through one register.
type outerProductMultiplier struct {
	vectorBytes, registerCount int // size and number of the vector registers
	scratchCount               int // scratch registers that mulAdd needs
	wideners                   []widener
	loadPair                   func(...operand.Op) // loads a pair of A in the layout that mulAdd expects
	mulAdd                     func(sum, a, b vectorRegister, scratch []vectorRegister)
}

func (o outerProductMultiplier) getWideners() []widener { return o.wideners }

func (o outerProductMultiplier) getColumnCount(rowCount int) int {
	columnCount := tileBytes / o.vectorBytes
	for rowCount*columnCount+min(rowCount, columnCount)+1+o.scratchCount > o.registerCount {
		columnCount /= 2
	}
	return columnCount
}

func (o outerProductMultiplier) emitDotProduct(sums [][]vectorRegister, a, b []operand.Mem, isStaged bool) {
	for i := range max(len(o.wideners), 1) {
		loadA := func(r int, dst vectorRegister) {
			if isStaged {
				o.loadPair(a[r].Offset(i*stagedHalfBytes), dst)
			} else if o.loadPair(a[r], dst); o.wideners != nil {
				o.wideners[i].widenA(dst)
			}
		}
		loadB := func(v int, dst vectorRegister) {
			if VMOVUPS(b[v], dst); o.wideners != nil {
				o.wideners[i].widenB(dst)
			}
		}
		o.emitOuterProduct(sums, loadA, loadB)
	}
}

// emitOuterProduct adds to sums[r][v] the product of the operands that loadA(r) and loadB(v) load.
func (o outerProductMultiplier) emitOuterProduct(sums [][]vectorRegister, loadA, loadB func(index int, dst vectorRegister)) {
	rowCount, columnCount := len(sums), len(sums[0])
	var freeRegisters []vectorRegister
	for i := rowCount * columnCount; i < o.registerCount; i++ {
		freeRegisters = append(freeRegisters, getVector(i, o.vectorBytes))
	}
	streamed, scratch, resident := freeRegisters[0], freeRegisters[1:][:o.scratchCount], freeRegisters[1+o.scratchCount:]
	emitProducts := func(shortCount, longCount int, loadResident, loadStreamed func(int, vectorRegister), mulAdd func(shortIndex, longIndex int)) {
		for shortIndex := range shortCount {
			loadResident(shortIndex, resident[shortIndex])
		}
		for longIndex := range longCount {
			loadStreamed(longIndex, streamed)
			for shortIndex := range shortCount {
				mulAdd(shortIndex, longIndex)
			}
		}
	}
	if rowCount < columnCount {
		emitProducts(rowCount, columnCount, loadA, loadB, func(r, v int) { o.mulAdd(sums[r][v], resident[r], streamed, scratch) })
	} else {
		emitProducts(columnCount, rowCount, loadB, loadA, func(v, r int) { o.mulAdd(sums[r][v], streamed, resident[v], scratch) })
	}
}

// getBF16Wideners returns the wideners that convert the odd and the even bf16 elements to float32, in that order.
func (g *generator) getBF16Wideners() []widener {
	widenOdd := func(v vectorRegister) { VPAND(g.internBits(oddElementMask), v, v) }
	widenEven := func(v vectorRegister) { VPSLLD(operand.U8(16), v, v) }
	return []widener{{widenOdd, widenOdd}, {widenEven, widenEven}}
}

// newFMAMultiplier returns the bf16 multiplier for AVX2. Fusing is safe, because the product of two
// bf16 values is exact in float32.
func (g *generator) newFMAMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 32, registerCount: 16, wideners: g.getBF16Wideners(), loadPair: VBROADCASTSS,
		mulAdd: func(sum, a, b vectorRegister, _ []vectorRegister) { VFMADD231PS(b, a, sum) },
	}
}

// newSaturatingMultiplier returns the int8 multiplier for AVX2. A is signed and B is unsigned, as for
// VNNI. The sum of two adjacent products saturates at 16 bits, so the caller must bound the pairs of A.
func (g *generator) newSaturatingMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 32, registerCount: 16, scratchCount: 1, loadPair: VBROADCASTSS,
		mulAdd: func(sum, a, b vectorRegister, scratch []vectorRegister) {
			VPMADDUBSW(a, b, scratch[0])
			VPMADDWD(g.internBits(0x00010001), scratch[0], scratch[0])
			VPADDD(scratch[0], sum, sum)
		},
	}
}

// newVNNIMultiplier returns the int8 multiplier for AVX-512.
func newVNNIMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 64, registerCount: 32, loadPair: VBROADCASTSS,
		mulAdd: func(sum, a, b vectorRegister, _ []vectorRegister) { VPDPBUSD(a, b, sum) },
	}
}

// newFMLAMultiplier returns the bf16 multiplier for NEON. BFDOT is not used because it rounds differently.
func (g *generator) newFMLAMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 16, registerCount: neonRegisterCount, wideners: g.getBF16Wideners(), loadPair: VMOVSS,
		mulAdd: func(sum, a, b vectorRegister, _ []vectorRegister) { emitNEON("FMLA0", a, b, sum) },
	}
}

// newSDOTMultiplier returns the int8 multiplier for ARMv8.2. Both A and B are signed.
func newSDOTMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 16, registerCount: neonRegisterCount, loadPair: VMOVSS,
		mulAdd: func(sum, a, b vectorRegister, _ []vectorRegister) { emitNEON("SDOT0", a, b, sum) },
	}
}

// newSMULLMultiplier returns the int8 multiplier for ARMv8.0. No value is -128, so the sum of two
// products fits in 16 bits.
func newSMULLMultiplier() outerProductMultiplier {
	return outerProductMultiplier{
		vectorBytes: 16, registerCount: neonRegisterCount, scratchCount: 2, loadPair: VBROADCASTSS,
		mulAdd: func(sum, a, b vectorRegister, scratch []vectorRegister) {
			lo, hi := scratch[0], scratch[1]
			emitNEON("SMULL", a, b, lo)
			emitNEON("SMULL2", a, b, hi)
			emitNEON("ADDP", hi, lo, lo)
			emitNEON("SADALP", lo, sum)
		},
	}
}
