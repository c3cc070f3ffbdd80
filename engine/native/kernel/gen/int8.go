package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// This file emits the kernels that run before and after an int8 matrix multiplication.

const hadamardSize = 64 // elements in one block of the Hadamard transform

func (g *generator) emitApplyHadamard() {
	g.beginFunction("applyHadamard", "func(dst []float32, x []uint16) float32")
	dst, src, vectorCount := loadSliceBase("dst"), loadSliceBase("x"), 4*hadamardSize/g.getVectorBytes()
	xs := g.getVectors(0, vectorCount)
	scratch := getVector(vectorCount, g.getVectorBytes())
	maxMagnitude := getVector(vectorCount+1, g.getVectorBytes())
	VXORPS(maxMagnitude, maxMagnitude, maxMagnitude)
	g.emitLoop(loadSliceLength("x"), hadamardSize, func() {
		for i, x := range xs {
			VMOVUPS(getAddress(src, i%(vectorCount/2)*g.getVectorBytes()), x)
			g.getBF16Wideners()[i/(vectorCount/2)].widenA(x)
		}
		// Each result is written to scratch, and the operand's register becomes the new scratch.
		for distance := 1; distance < g.getVectorBytes()/4; distance *= 2 {
			signs := g.internLanes(func(lane int) uint32 { return math.Float32bits(1) | uint32(lane/distance%2)*signBit })
			for i, x := range xs {
				swapLanes(scratch, x, distance)
				VFMADD231PS(signs, x, scratch) // a product with ±1 is exact
				xs[i], scratch = scratch, x
			}
		}
		for distance := 1; distance < vectorCount; distance *= 2 {
			for i := range xs {
				if i&distance != 0 {
					lo, hi := xs[i-distance], xs[i]
					VSUBPS(hi, lo, scratch)
					VADDPS(hi, lo, lo)
					xs[i], scratch = scratch, hi
				}
			}
		}
		for i, x := range xs {
			VMOVUPS(x, getAddress(dst, i*g.getVectorBytes()))
			VANDPS(g.internBits(signBit-1), x, x)
			VMAXPS(x, maxMagnitude, maxMagnitude)
		}
		advancePointer(src, 2*hadamardSize)
		advancePointer(dst, 4*hadamardSize)
	})
	g.emitReduceAndReturn([]vectorRegister{maxMagnitude}, VMAXPS)
}

// swapLanes emits code that copies x to dst with each lane i exchanged with lane i^distance.
func swapLanes(dst, x vectorRegister, distance int) {
	const swapAdjacent, swapHalves = operand.U8(0b10_11_00_01), operand.U8(0b01_00_11_10)
	switch distance {
	case 1:
		VPERMILPS(swapAdjacent, x, dst)
	case 2:
		VPERMILPS(swapHalves, x, dst)
	default:
		VPERMPD(swapHalves, x, dst)
	}
}

func (g *generator) emitQuantizeToInt8() {
	g.beginFunction("quantizeToInt8", "func(dst []uint16, x []float32, scale float32) float32")
	dst, src, scale, sums := loadSliceBase("dst"), loadSliceBase("x"), g.broadcastParam("scale", 15), g.emitZeroedSums()
	g.emitStripeLoop(func() {
		xs := g.forEachStripeVector(func(x vectorRegister, offset int) {
			rounded, _, _ := g.getScratchVectors()
			VMULPS(getAddress(src, offset), scale, x)
			VCVTPS2DQ(x, x)
			VCVTDQ2PS(x, rounded)
			VADDPS(rounded, g.getSumForOffset(sums, offset), g.getSumForOffset(sums, offset))
		})
		for i := 0; i < len(xs); i += 4 {
			narrowLanes(VPACKSSDW, xs[i], xs[i+1])
			narrowLanes(VPACKSSDW, xs[i+2], xs[i+3])
			narrowLanes(VPACKSSWB, xs[i], xs[i+2])
			VMOVUPS(xs[i], getAddress(dst, i/4*g.getVectorBytes()))
		}
		advancePointer(dst, stripeLength)
	}, src)
	g.emitReduceAndReturn(sums, VADDPS)
}

// emitMultiplyOutliers emits a kernel that adds the products of a sparse row to one row of sums.
// The upper half of an outlier is four inputs, and the lower half is the index in w of their weights.
func (g *generator) emitMultiplyOutliers(mul multiplier) {
	g.beginFunction("multiplyOutliers", "func(sums []int32, outliers []uint64, w []uint16)")
	sums, outlier, w, pass := loadSliceBase("sums"), loadSliceBase("outliers"), loadSliceBase("w"), g.planPasses(mul, 1)[0]
	pass.loadSums(sums, nil)
	g.emitLoop(loadSliceLength("outliers"), 1, func() {
		weightIndex := GP64()
		MOVLQSX(getAddress(outlier, 0), weightIndex)
		var columns []operand.Mem
		for _, offset := range pass.offsets {
			columns = append(columns, getAddress(w, offset).Idx(weightIndex, 2))
		}
		mul.emitDotProduct(pass.sums, []operand.Mem{getAddress(outlier, 4)}, columns, false)
		advancePointer(outlier, 8)
	})
	pass.storeSums(sums, nil)
	g.emitReturn()
}

func (g *generator) emitRescaleSums() {
	g.beginFunction("rescaleSums", "func(c []float32, cStride int, sums, zeroPointSums []int32, rowScales, columnScales []float32, shouldAccumulate bool)")
	c, stride, sums := loadSliceBase("c"), loadScaledParam("cStride", 2), loadSliceBase("sums")
	zeroPointSums := loadSliceBase("zeroPointSums")
	rowScales := loadSliceBase("rowScales")
	columnScales := loadSliceBase("columnScales")
	rowCount := loadSliceLength("rowScales")
	x, zeroPointSum, scale := getVector(0, g.getVectorBytes()), getVector(1, g.getVectorBytes()), getVector(2, g.getVectorBytes())
	emitRowLoop := func(shouldAccumulate bool) {
		g.emitLoop(rowCount, 1, func() {
			VBROADCASTSS(getAddress(zeroPointSums, 0), zeroPointSum)
			VBROADCASTSS(getAddress(rowScales, 0), scale)
			for offset := 0; offset < tileBytes; offset += g.getVectorBytes() {
				VMOVUPS(getAddress(sums, offset), x)
				VPSUBD(zeroPointSum, x, x)
				VCVTDQ2PS(x, x)
				VMULPS(getAddress(columnScales, offset), x, x)
				VMULPS(scale, x, x)
				if shouldAccumulate {
					VADDPS(getAddress(c, offset), x, x)
				}
				VMOVUPS(x, getAddress(c, offset))
			}
			ADDQ(stride, c)
			advancePointer(sums, tileBytes)
			advancePointer(zeroPointSums, 4)
			advancePointer(rowScales, 4)
		})
		g.emitReturn()
	}
	overwriteLabel := g.newLabel("overwrite")
	jumpIfFalse("shouldAccumulate", overwriteLabel)
	emitRowLoop(true)
	Label(string(overwriteLabel))
	emitRowLoop(false)
}
