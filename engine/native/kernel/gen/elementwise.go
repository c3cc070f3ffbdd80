package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The element-wise kernels process stripeLength elements per iteration. They never use fused
// multiply-add, because the portable kernels cannot.
const (
	stripeLength = 32
	sumLaneCount = 16
	signBit      = 1 << 31
)

// Vector register allocation: 0–3 hold a stripe, 4–7 sums, 8–10 scratch values, and 14 and 15
// parameters. Registers from 16 up hold constants on AVX-512, and an eight-vector stripe on NEON.
const firstSumRegister, firstScratchRegister, firstLongStripeRegister = 4, 8, 16

func (g *generator) getVectors(firstIndex, count int) []vectorRegister {
	vectors := make([]vectorRegister, count)
	for i := range vectors {
		vectors[i] = getVector(firstIndex+i, g.getVectorBytes())
	}
	return vectors
}

func (g *generator) getScratchVectors() (a, b, c vectorRegister) {
	vectors := g.getVectors(firstScratchRegister, 3)
	return vectors[0], vectors[1], vectors[2]
}

func (g *generator) broadcastParam(param string, index int) vectorRegister {
	v := getVector(index, g.getVectorBytes())
	VBROADCASTSS(Load(Param(param), getVector(index, 16)), v)
	return v
}

// forEachStripeVector calls emit with each register of a stripe and its byte offset, and returns the registers.
func (g *generator) forEachStripeVector(emit func(x vectorRegister, offset int)) []vectorRegister {
	xs := g.getVectors(0, 4*stripeLength/g.getVectorBytes())
	if len(xs) > firstSumRegister {
		xs = g.getVectors(firstLongStripeRegister, len(xs))
	}
	for i, x := range xs {
		emit(x, i*g.getVectorBytes())
	}
	return xs
}

// emitStripeLoop emits a loop that runs emitBody's code for each stripe of the parameter x. It
// advances pointers, which point to float32, by one stripe per iteration.
func (g *generator) emitStripeLoop(emitBody func(), pointers ...reg.Register) {
	g.emitLoop(loadSliceLength("x"), stripeLength, func() {
		emitBody()
		for _, pointer := range pointers {
			advancePointer(pointer, 4*stripeLength)
		}
	})
}

// emitZeroedSums zeroes and returns the registers that hold the sumLaneCount partial sums.
func (g *generator) emitZeroedSums() []vectorRegister {
	sums := g.getVectors(firstSumRegister, 4*sumLaneCount/g.getVectorBytes())
	for _, sum := range sums {
		VXORPS(sum, sum, sum)
	}
	return sums
}

// getSumForOffset returns the register of sums that accumulates the vector at the byte offset.
func (g *generator) getSumForOffset(sums []vectorRegister, offset int) vectorRegister {
	return sums[offset/g.getVectorBytes()%len(sums)]
}

// emitReduceAndReturn emits a reduction that combines the upper half of the lanes with the lower half
// by op until one lane remains, and a return of that lane.
func (g *generator) emitReduceAndReturn(vectors []vectorRegister, op func(...operand.Op)) {
	for ; len(vectors) > 1; vectors = vectors[:len(vectors)/2] {
		for i, v := range vectors[len(vectors)/2:] {
			op(v, vectors[i], vectors[i])
		}
	}
	getLower := func(sizeInBytes int) vectorRegister { return getVector(int(vectors[0].PhysicalIndex()), sizeInBytes) }
	getUpper := func(sizeInBytes int) vectorRegister { return getVector(firstScratchRegister, sizeInBytes) }
	if g.getVectorBytes() == 64 {
		VEXTRACTF64X4(operand.U8(1), getLower(64), getUpper(32))
		op(getUpper(32), getLower(32), getLower(32))
	}
	if g.getVectorBytes() >= 32 {
		VEXTRACTF128(operand.U8(1), getLower(32), getUpper(16))
		op(getUpper(16), getLower(16), getLower(16))
	}
	VMOVHLPS(getLower(16), getLower(16), getUpper(16))
	op(getUpper(16), getLower(16), getLower(16))
	VMOVSHDUP(getLower(16), getUpper(16))
	op(getUpper(16), getLower(16), getLower(16))
	VZEROUPPER()
	Store(getLower(16), ReturnIndex(0))
	RET()
}

// newClampEmitter returns a function that emits code to flush and clamp x to the range of ToBF16.
func (g *generator) newClampEmitter() func(x vectorRegister) {
	magnitudeMask := g.hoistConstant(math.Float32frombits(signBit - 1))
	minMagnitude := g.hoistConstant(0x1p-56)
	upperBound := g.hoistConstant(0x1p56)
	lowerBound := g.hoistConstant(-0x1p56)
	return func(x vectorRegister) {
		magnitude, _, _ := g.getScratchVectors()
		VANDPS(magnitudeMask, x, magnitude)
		g.zeroLanesBelow(x, magnitude, minMagnitude)
		VMINPS(upperBound, x, x)
		VMAXPS(lowerBound, x, x)
	}
}

// storeBF16 emits code that rounds the stripe xs to bf16 and stores it at dst. It returns the packed vectors.
func (g *generator) storeBF16(dst reg.Register, xs []vectorRegister) (packed []vectorRegister) {
	scratch, _, _ := g.getScratchVectors()
	for i := 0; i < len(xs); i += 2 {
		g.packBF16(xs[i], xs[i+1], scratch)
		VMOVUPS(xs[i], getAddress(dst, i/2*g.getVectorBytes()))
		packed = append(packed, xs[i])
	}
	return packed
}

// hoistConstant returns value as a loop-invariant operand: a register on AVX-512, whose registers
// 16–31 are free, and otherwise a memory operand.
func (g *generator) hoistConstant(value float32) operand.Op {
	if g.getVectorBytes() < 64 {
		return g.internFloat(value)
	}
	g.hoistedCount++
	v := getVector(32-g.hoistedCount, g.getVectorBytes())
	VBROADCASTSS(g.internFloat(value), v)
	return v
}

// newExp2Emitter returns a function that emits code to compute 2^t in dst. The code preserves t.
func (g *generator) newExp2Emitter() func(dst, t vectorRegister) {
	roundingBias, leadingCoefficient, one := g.hoistConstant(0x1.8p23), g.hoistConstant(0.009582853), g.hoistConstant(1)
	coefficients := []operand.Op{g.hoistConstant(0.055906426), g.hoistConstant(0.24024099), g.hoistConstant(0.6931242)}
	return func(dst, t vectorRegister) {
		rounded, fraction, _ := g.getScratchVectors()
		VADDPS(roundingBias, t, rounded)
		VSUBPS(roundingBias, rounded, fraction)
		VSUBPS(fraction, t, fraction)
		VMULPS(leadingCoefficient, fraction, dst)
		for _, coefficient := range coefficients {
			VADDPS(coefficient, dst, dst)
			VMULPS(fraction, dst, dst)
		}
		VADDPS(one, dst, dst)
		VPSLLD(operand.U8(23), rounded, rounded)
		VPADDD(rounded, dst, dst)
	}
}

// newWeightEmitter returns a function that emits code to compute in x the unnormalized probabilities
// of the vector at src, from the parameters maxValue and scale.
func (g *generator) newWeightEmitter() func(x vectorRegister, src operand.Mem) {
	maxValue, scale := g.broadcastParam("maxValue", 14), g.broadcastParam("scale", 15)
	emitExp2, minExponent := g.newExp2Emitter(), g.hoistConstant(-40)
	return func(x vectorRegister, src operand.Mem) {
		_, _, t := g.getScratchVectors()
		VMOVUPS(src, t)
		VSUBPS(maxValue, t, t)
		VMULPS(scale, t, t)
		emitExp2(x, t)
		g.zeroLanesBelow(x, t, minExponent)
	}
}

func (g *generator) emitFindMax() {
	g.beginFunction("findMax", "func(x []float32) float32")
	src := loadSliceBase("x")
	maxima := g.forEachStripeVector(func(maxValue vectorRegister, offset int) { VMOVUPS(getAddress(src, offset), maxValue) })
	g.emitStripeLoop(func() {
		g.forEachStripeVector(func(maxValue vectorRegister, offset int) { VMAXPS(getAddress(src, offset), maxValue, maxValue) })
	}, src)
	g.emitReduceAndReturn(maxima, VMAXPS)
}

func (g *generator) emitComputeSoftmax() {
	g.beginFunction("computeSoftmax", "func(dst []uint16, x []float32, maxValue, scale float32) float32")
	dst, src, emitWeight, sums := loadSliceBase("dst"), loadSliceBase("x"), g.newWeightEmitter(), g.emitZeroedSums()
	g.emitStripeLoop(func() {
		xs := g.forEachStripeVector(func(x vectorRegister, offset int) { emitWeight(x, getAddress(src, offset)) })
		for i, pairs := range g.storeBF16(dst, xs) {
			odd, _, _ := g.getScratchVectors()
			VANDPS(g.internBits(oddElementMask), pairs, odd)
			VPSLLD(operand.U8(16), pairs, pairs)
			VADDPS(odd, sums[i], sums[i])
			VADDPS(pairs, sums[i], sums[i])
		}
		advancePointer(dst, 2*stripeLength)
	}, src)
	g.emitReduceAndReturn(sums, VADDPS)
}

func (g *generator) emitComputeExp() {
	g.beginFunction("computeExp", "func(dst, x []float32, maxValue, scale float32) float32")
	dst, src, emitWeight, sums := loadSliceBase("dst"), loadSliceBase("x"), g.newWeightEmitter(), g.emitZeroedSums()
	g.emitStripeLoop(func() {
		g.forEachStripeVector(func(x vectorRegister, offset int) {
			emitWeight(x, getAddress(src, offset))
			VMOVUPS(x, getAddress(dst, offset))
			VADDPS(x, g.getSumForOffset(sums, offset), g.getSumForOffset(sums, offset))
		})
	}, dst, src)
	g.emitReduceAndReturn(sums, VADDPS)
}

func (g *generator) emitSumSquares() {
	g.beginFunction("sumSquares", "func(x []float32) float32")
	src, sums := loadSliceBase("x"), g.emitZeroedSums()
	g.emitStripeLoop(func() {
		g.forEachStripeVector(func(x vectorRegister, offset int) {
			VMOVUPS(getAddress(src, offset), x)
			VMULPS(x, x, x)
			VADDPS(x, g.getSumForOffset(sums, offset), g.getSumForOffset(sums, offset))
		})
	}, src)
	g.emitReduceAndReturn(sums, VADDPS)
}

func (g *generator) emitApplyWeights() {
	g.beginFunction("applyWeights", "func(dst, x, w []float32, scale float32)")
	dst, src, w, scale := loadSliceBase("dst"), loadSliceBase("x"), loadSliceBase("w"), g.broadcastParam("scale", 15)
	g.emitStripeLoop(func() {
		g.forEachStripeVector(func(x vectorRegister, offset int) {
			VMULPS(getAddress(src, offset), scale, x)
			VMULPS(getAddress(w, offset), x, x)
			VMOVUPS(x, getAddress(dst, offset))
		})
	}, dst, src, w)
	g.emitReturn()
}

func (g *generator) emitScaleAndRound() {
	g.beginFunction("scaleAndRound", "func(dst []uint16, x []float32, scale float32)")
	dst, src, scale, emitClamp := loadSliceBase("dst"), loadSliceBase("x"), g.broadcastParam("scale", 15), g.newClampEmitter()
	g.emitStripeLoop(func() {
		g.storeBF16(dst, g.forEachStripeVector(func(x vectorRegister, offset int) {
			VMULPS(getAddress(src, offset), scale, x)
			emitClamp(x)
		}))
		advancePointer(dst, 2*stripeLength)
	}, src)
	g.emitReturn()
}

func (g *generator) emitRotatePairs() {
	g.beginFunction("rotatePairs", "func(x, y, cos, sin []float32)")
	xs, ys, cos, sin := loadSliceBase("x"), loadSliceBase("y"), loadSliceBase("cos"), loadSliceBase("sin")
	g.emitStripeLoop(func() {
		g.forEachStripeVector(func(result vectorRegister, offset int) {
			x, y, crossTerm := g.getScratchVectors()
			VMOVUPS(getAddress(xs, offset), x)
			VMOVUPS(getAddress(ys, offset), y)
			VMULPS(getAddress(cos, offset), x, result)
			VMULPS(getAddress(sin, offset), y, crossTerm)
			VSUBPS(crossTerm, result, result)
			VMOVUPS(result, getAddress(xs, offset))
			VMULPS(getAddress(cos, offset), y, result)
			VMULPS(getAddress(sin, offset), x, crossTerm)
			VADDPS(crossTerm, result, result)
			VMOVUPS(result, getAddress(ys, offset))
		})
	}, xs, ys, cos, sin)
	g.emitReturn()
}

func (g *generator) emitApplySwiGLU() {
	g.beginFunction("applySwiGLU", "func(dst []uint16, stride int, x []float32)")
	dst, stride, src := loadSliceBase("dst"), loadScaledParam("stride", 1), loadSliceBase("x")
	emitExp2, emitClamp := g.newExp2Emitter(), g.newClampEmitter()
	negativeLog2E := g.hoistConstant(-math.Log2E)
	upperBound := g.hoistConstant(100)
	lowerBound := g.hoistConstant(-100)
	one := g.hoistConstant(1)
	g.emitLoop(loadSliceLength("x"), 2*stripeLength, func() {
		g.storeBF16(dst, g.forEachStripeVector(func(x vectorRegister, offset int) {
			gate, _, t := g.getScratchVectors()
			VMOVUPS(getAddress(src, offset), t)
			VMULPS(negativeLog2E, t, t)
			VMINPS(upperBound, t, t)
			VMAXPS(lowerBound, t, t)
			emitExp2(x, t)
			VADDPS(one, x, x)
			VMOVUPS(getAddress(src, offset), gate)
			VDIVPS(x, gate, x)
			VMULPS(getAddress(src, offset+4*stripeLength), x, x)
			emitClamp(x)
		}))
		ADDQ(stride, dst)
		advancePointer(src, 8*stripeLength)
	})
	g.emitReturn()
}
