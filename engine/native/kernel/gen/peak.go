package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// emitRepeatFMA emits the loop with which a benchmark measures the CPU's peak rate. It has enough
// independent sums to hide the latency of an FMA, and returns the number of operations per iteration.
func (g *generator) emitRepeatFMA() {
	const sumCount = 12
	g.beginFunction("repeatFMA", "func(iterationCount int) (flopsPerIteration int)")
	vectors := g.getVectors(0, 1+sumCount)
	for _, v := range vectors {
		VXORPS(v, v, v)
	}
	g.emitLoop(loadIntParam("iterationCount"), 1, func() {
		for _, sum := range vectors[1:] {
			VFMADD231PS(vectors[0], vectors[0], sum)
		}
	})
	Store(copyToRegister(operand.U32(2*sumCount*g.getVectorBytes()/4)), ReturnIndex(0))
	g.emitReturn()
}
