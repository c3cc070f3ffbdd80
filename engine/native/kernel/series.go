package kernel

import "math"

// The functions of package math differ between architectures in the last bit, so the scalar functions
// that affect model output are computed here as float64 series. Each inexact product has an explicit
// conversion, which prevents the compiler from fusing it.

// Log returns the natural logarithm of a positive, finite x.
func Log(x float64) float64 {
	fraction, exponent := math.Frexp(x)
	if fraction < math.Sqrt2/2 {
		fraction, exponent = fraction+fraction, exponent-1
	}
	z := (fraction - 1) / (fraction + 1)
	sum := 0.0
	for n := 21.0; n > 0; n -= 2 {
		sum = 2/n + float64(z*z*sum)
	}
	return float64(z*sum) + float64(float64(exponent)*math.Ln2)
}

// Pow returns x to the power of y, for a positive x and a finite result.
func Pow(x, y float64) float64 {
	t := float64(y * Log(x))
	exponent := math.RoundToEven(t / math.Ln2)
	remainder := t - float64(exponent*math.Ln2)
	sum := 1.0
	for n := 14.0; n > 0; n-- {
		sum = 1 + float64(remainder/n*sum)
	}
	return math.Ldexp(sum, int(exponent))
}

// Sincos returns the sine and cosine of an angle between 0 and 2²⁴.
func Sincos(angle float32) (sin, cos float32) {
	const halfPiHigh = 0x1.921fb54p0 // the leading bits of π/2, few enough that quadrant*halfPiHigh is exact
	quadrant := math.RoundToEven(float64(angle) * (2 / math.Pi))
	x := float64(angle) - float64(quadrant*halfPiHigh) - float64(quadrant*(math.Pi/2-halfPiHigh))
	sinSeries, cosSeries, square := 1.0, 1.0, x*x
	for n := 12.0; n > 0; n -= 2 {
		sinSeries = 1 - float64(square/(n*(n+1))*sinSeries)
		cosSeries = 1 - float64(square/(n*(n-1))*cosSeries)
	}
	sin, cos = float32(x*sinSeries), float32(cosSeries)
	for range int(quadrant) % 4 {
		sin, cos = cos, -sin
	}
	return sin, cos
}
