// Command gen generates the kernel package's assembly. Each kernel is defined once, in x86
// instructions, and emitted for AVX-512, AVX2 and NEON; lower.go translates the NEON variant to arm64.
// The portable kernels define the expected results.
//
// Vector registers are assigned manually, because some instructions are encoded as raw bytes; avo
// allocates the general-purpose registers.
package main

import (
	"flag"
	"fmt"
	"log"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func main() {
	arm64OutputPath := flag.String("arm64", "", "write the arm64 kernels to `file` instead of the amd64 kernels to -out")
	flag.Parse()
	if *arm64OutputPath == "" {
		generateAssembly(emitAMD64Kernels)
		return
	}
	if err := flag.Set("out", *arm64OutputPath); err != nil {
		log.Fatal(err)
	}
	generateAssembly(emitARM64Kernels)
	if err := lowerFile(*arm64OutputPath); err != nil {
		log.Fatal(err)
	}
}

func generateAssembly(emitKernels func(*constantTable)) {
	table := &constantTable{}
	emitKernels(table)
	table.emitData()
	Generate()
}

func emitAMD64Kernels(table *constantTable) {
	avx512Generator := generator{suffix: "AVX512", isa: avx512{}, constantTable: table}
	avx512Generator.emitBF16Kernels(dpbf16psMultiplier{})

	avx2Generator := generator{suffix: "AVX2", isa: baselineISA{table, 32}, constantTable: table}
	avx2Generator.emitBF16Kernels(avx2Generator.newFMAMultiplier())
	avx2Generator.emitInt8Kernels(avx2Generator.newSaturatingMultiplier())
	avx2Generator.emitMultiplyOutliers(avx2Generator.newSaturatingMultiplier())
	avx2Generator.emitInt4Kernels(avx2Generator.newMADDUBSWMultiplier())

	avx2Generator.emitRepeatFMA()

	avx512Generator.emitMultiplyPanel("multiplyPanelInt8", "int32", newVNNIMultiplier())
	avx512Generator.emitRescaleSums()
}

func emitARM64Kernels(table *constantTable) {
	neonGenerator := generator{suffix: "NEON", isa: baselineISA{table, 16}, constantTable: table}
	neonGenerator.emitBF16Kernels(neonGenerator.newFMLAMultiplier())
	neonGenerator.emitInt8Kernels(newSMULLMultiplier())
	neonGenerator.emitInt4Kernels(newNEONInt4Multiplier(newSMULLMultiplier()))

	neonGenerator.suffix = "SDOT"
	neonGenerator.emitMultiplyPanel("multiplyPanelInt8", "int32", newSDOTMultiplier())
	neonGenerator.emitMultiplyPanelInt4(newNEONInt4Multiplier(newSDOTMultiplier()))
}

// A generator emits the kernels of one instruction set.
type generator struct {
	isa
	*constantTable
	suffix       string
	labelCount   int
	hoistedCount int          // number of constants held in registers
	stackBuffer  *operand.Mem // of the current function; nil until first use
}

func (g *generator) emitBF16Kernels(mul multiplier) {
	g.emitMultiplyPanel("multiplyPanel", "float32", mul)
	g.emitComputeScores(mul)
	g.emitAccumulateValues(mul)
	g.emitFindMax()
	g.emitComputeSoftmax()
	g.emitComputeExp()
	g.emitSumSquares()
	g.emitApplyWeights()
	g.emitScaleAndRound()
	g.emitRotatePairs()
	g.emitApplySwiGLU()
}

func (g *generator) emitInt8Kernels(mul multiplier) {
	g.emitMultiplyPanel("multiplyPanelInt8", "int32", mul)
	g.emitApplyHadamard()
	g.emitQuantizeToInt8()
	g.emitRescaleSums()
}

func (g *generator) emitInt4Kernels(mul int4Multiplier) {
	g.emitMultiplyPanelInt4(mul)
	g.emitMeasureInt4Errors()
}

func (g *generator) beginFunction(name, signature string) {
	TEXT(name+g.suffix, NOSPLIT, signature)
	Pragma("noescape")
	g.labelCount, g.hoistedCount, g.stackBuffer = 0, 0, nil
}

// getStackBuffer returns the current function's stack buffer of byteCount bytes. The first call
// allocates it and clears NOSPLIT, so that the stack can grow.
func (g *generator) getStackBuffer(byteCount int) operand.Mem {
	if g.stackBuffer == nil {
		Attributes(0)
		g.stackBuffer = new(AllocLocal(byteCount))
	}
	return *g.stackBuffer
}

func (g *generator) emitReturn() {
	VZEROUPPER()
	RET()
}

// newLabel returns a label with the prefix name that is unique within the function.
func (g *generator) newLabel(name string) operand.LabelRef {
	g.labelCount++
	return operand.LabelRef(fmt.Sprintf("%s%d", name, g.labelCount))
}

// emitLoop emits a do-while loop around emitBody's code. Each iteration subtracts step from count, and
// the loop ends when count is 0 or negative.
func (g *generator) emitLoop(count operand.Op, step int, emitBody func()) {
	loopLabel := g.newLabel("loop")
	Label(string(loopLabel))
	emitBody()
	SUBQ(operand.U32(step), count)
	JG(loopLabel)
}

// jumpIfFalse emits a jump to label that is taken if the boolean parameter param is false.
func jumpIfFalse(param string, label operand.LabelRef) {
	condition := Load(Param(param), GP8())
	TESTB(condition, condition)
	JZ(label)
}

// getAddress returns the memory operand offset bytes after pointer.
func getAddress(pointer reg.Register, offset int) operand.Mem {
	return operand.Mem{Base: pointer, Disp: offset}
}

func advancePointer(pointer operand.Op, byteCount int) { ADDQ(operand.U32(byteCount), pointer) }

func loadIntParam(param string) reg.Register    { return Load(Param(param), GP64()) }
func loadSliceBase(param string) reg.Register   { return Load(Param(param).Base(), GP64()) }
func loadSliceLength(param string) reg.Register { return Load(Param(param).Len(), GP64()) }

// loadScaledParam loads the integer parameter param multiplied by 2^shift, for example to convert
// elements to bytes.
func loadScaledParam(param string, shift uint8) reg.Register {
	result := loadIntParam(param)
	SHLQ(operand.U8(shift), result)
	return result
}

// spillToStack copies value to a stack slot, which frees its register for an inner loop.
func spillToStack(value reg.Register) operand.Mem {
	slot := AllocLocal(8)
	MOVQ(value, slot)
	return slot
}

// emitMin returns a register that holds the minimum of value and limit.
func emitMin(value operand.Op, limit int) reg.Register {
	result := copyToRegister(operand.U32(limit))
	CMPQ(value, result)
	CMOVQLT(value, result)
	return result
}

func copyToRegister(value operand.Op) reg.Register {
	result := GP64()
	MOVQ(value, result)
	return result
}
