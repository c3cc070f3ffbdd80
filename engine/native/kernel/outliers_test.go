package kernel

import (
	"slices"
	"testing"
)

// Each row repeats one pair of inputs. The rows cover all pairs, and the weights are the extremes.
func TestInt8ProductIsExactForEveryInputPair(t *testing.T) {
	const inputCount = hadamardSize
	weightValues := []int32{-127, 0, 127}
	getWeights := func(output int) (even, odd int32) { return weightValues[output%3], weightValues[output/3%3] }
	packPair := func(lo, hi int32) uint16 { return uint16(uint8(lo)) | uint16(uint8(hi))<<8 }
	matrix := NewMatrix(Int8, Panel, inputCount, func(elementCount int) []uint16 { return make([]uint16, elementCount) })
	for output := range Panel {
		matrix.setRow(output, slices.Repeat([]uint16{packPair(getWeights(output)) ^ packedZeroPoints}, matrix.width))
		matrix.scales[output] = 1
	}
	for _, kernels := range listAcceleratedSets() {
		quantizer, rows, actual := kernels.NewQuantizer(), &Int8Rows{}, make([]float32, Panel)
		rows.Resize(1, matrix)
		rows.scales[0] = 1
		for even := int32(-127); even <= 127; even++ {
			for odd := int32(-127); odd <= 127; odd++ {
				quantizer.setInt8Inputs(rows, 0, slices.Repeat([]float32{float32(even), float32(odd)}, inputCount/2), 1)
				quantizer.Mul(actual, Panel, rows, 0, 1, matrix, 0, false)
				for output := range Panel {
					evenWeight, oddWeight := getWeights(output)
					if expected := float32(inputCount / 2 * (even*evenWeight + odd*oddWeight)); actual[output] != expected {
						t.Fatalf("%s, inputs (%d, %d), weights (%d, %d): actual %v, expected %v", kernels, even, odd, evenWeight, oddWeight, actual[output], expected)
					}
				}
			}
		}
	}
}
