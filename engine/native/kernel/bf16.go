package kernel

import "math"

// BF16 is a bfloat16 value: the upper 16 bits of a float32.
type BF16 = uint16

// ToBF16 rounds x to nearest, ties to even. Magnitudes below 2⁻⁵⁶ and NaN become +0, and magnitudes
// above 2⁵⁶ are clamped. Every product is then a multiple of 2⁻¹²⁶, so no sum is a denormal, which
// VDPBF16PS would flush to zero and the other kernels would not.
func ToBF16(x float32) BF16 {
	const signBit, minMagnitude, maxMagnitude, infinity = 1 << 31, (127 - 56) << 23, (127 + 56) << 23, 255 << 23
	bits := math.Float32bits(x)
	magnitude := bits &^ signBit
	if magnitude < minMagnitude || magnitude > infinity {
		return 0
	}
	bits = bits&signBit | min(magnitude, maxMagnitude)
	return BF16((bits + 0x7fff + bits>>16&1) >> 16)
}

// ToFloat32 returns x as a float32.
func ToFloat32(x BF16) float32 { return math.Float32frombits(uint32(x) << 16) }
