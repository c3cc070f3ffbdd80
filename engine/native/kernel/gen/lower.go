package main

import (
	"cmp"
	"fmt"
	"math/bits"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// avo supports only x86. The NEON kernels are therefore generated as x86 code with 16-byte vectors,
// avo allocates their registers, and each line is then translated to arm64. Argument offsets are the
// same on both architectures.

// Reserved arm64 registers, outside the sixteen that x86 registers map to.
const (
	addressRegister = "R16"
	valueRegister   = "R17"
	tableRegister   = "R19" // the address of the constant table
)

type arm64Translator struct {
	out            strings.Builder
	forms          map[string]neonTemplate
	addressPattern *regexp.Regexp // matches a memory operand: displacement, base, index and scale
}

// lowerFile translates the file at path to arm64, in place. It panics on an unsupported instruction.
func lowerFile(path string) error {
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	translator := arm64Translator{forms: buildNEONTemplates(), addressPattern: regexp.MustCompile(`^(.*?)\((\w+)\)(?:\((\w+)\*(\d)\))?$`)}
	for line := range strings.Lines(string(source)) {
		switch fields := strings.Fields(strings.ReplaceAll(line, ",", "")); {
		case strings.HasPrefix(line, "// Requires"), strings.Contains(line, "VZEROUPPER"):
		case strings.HasPrefix(line, "\t"):
			translator.lowerInstruction(fields[0], fields[1:])
		default:
			translator.out.WriteString(line)
			if strings.HasPrefix(line, "TEXT") {
				translator.emitLine("MOVD $%s<>(SB), %s", constantsSymbol, tableRegister)
			}
		}
	}
	return os.WriteFile(path, []byte(translator.out.String()), 0o644)
}

func (t *arm64Translator) emitLine(format string, args ...any) {
	fmt.Fprintf(&t.out, "\t"+format+"\n", args...)
}

func (t *arm64Translator) lowerInstruction(opcode string, args []string) {
	branches := map[string]string{"JEQ": "BEQ", "JZ": "BEQ", "JG": "BGT", "JLT": "BLT"}
	prefetches := map[string]string{"PREFETCHT0": "PLDL1KEEP", "PREFETCHT1": "PLDL2KEEP"}
	loads := map[string]string{"MOVQ": "MOVD", "MOVB": "MOVBU", "MOVLQSX": "MOVW", "MOVSS": "FMOVS", "VMOVSS": "FMOVS", "VMOVUPS": "FMOVQ", "VMOVAPS": "FMOVQ"}
	// Of these, only SUBQ is followed by a conditional branch, so only it must set the flags.
	arithmeticOps := map[string]string{"ADDQ": "ADD", "SUBQ": "SUBS", "IMULQ": "MUL", "ANDQ": "AND", "XORQ": "EOR", "SHLQ": "LSL", "SHRQ": "LSR"}
	switch {
	case opcode == "RET":
		t.emitLine("RET")
	case branches[opcode] != "":
		t.emitLine("%s %s", branches[opcode], args[0])
	case loads[opcode] != "":
		t.emitLine("%s %s, %s", loads[opcode], t.lowerOperand(args[0]), t.lowerOperand(args[1]))
	case arithmeticOps[opcode] != "":
		src, dst := t.loadInteger(args[0]), t.loadInteger(args[1])
		t.emitLine("%s %s, %s", arithmeticOps[opcode], src, dst)
		if isMemoryOperand(args[1]) {
			t.emitLine("MOVD %s, %s", dst, t.lowerOperand(args[1]))
		}
	case opcode == "CMPQ":
		t.emitLine("CMP %s, %s", t.loadInteger(args[1]), t.loadInteger(args[0]))
	case opcode == "TESTB":
		t.emitLine("TST %s, %s", t.loadInteger(args[0]), t.loadInteger(args[1]))
	case opcode == "CMOVQLT":
		t.emitLine("CSEL LT, %s, %s, %[2]s", t.loadInteger(args[0]), t.loadInteger(args[1]))
	case opcode == "LEAQ":
		t.emitLine("MOVD $%s, %s", t.lowerOperand(args[0]), t.loadInteger(args[1]))
	case prefetches[opcode] != "":
		t.emitLine("PRFM %s, %s", t.lowerOperand(args[0]), prefetches[opcode])
	case opcode == "VBROADCASTSS" && isMemoryOperand(args[0]):
		src := t.lowerOperand(args[0])
		if !strings.HasPrefix(src, "(") { // VLD1R does not accept a displacement
			t.emitLine("MOVD $%s, %s", src, addressRegister)
			src = "(" + addressRegister + ")"
		}
		t.emitLine("VLD1R %s, [V%s.S4]", src, args[1][1:])
	default:
		t.lowerVectorInstruction(opcode, args)
	}
}

// lowerVectorInstruction emits the NEON equivalent of a vector instruction.
func (t *arm64Translator) lowerVectorInstruction(opcode string, args []string) {
	form, ok := t.forms[opcode+" "+args[0]] // the immediate selects the operation
	if ok {
		args = args[1:]
	} else if form, ok = t.forms[opcode]; !ok {
		panic("no NEON template for opcode " + opcode)
	}
	for i, arg := range args {
		if args[i] = strings.TrimPrefix(arg, "X"); isMemoryOperand(arg) {
			t.emitLine("FMOVQ %s, F%d", t.lowerOperand(arg), neonRegisterCount)
			args[i] = strconv.Itoa(neonRegisterCount)
		}
	}
	t.emitLine("%s", form.formatInstruction(args))
}

func isMemoryOperand(arg string) bool { return strings.HasSuffix(arg, ")") }

// loadInteger returns arg as an immediate or a register. It loads a memory operand into valueRegister.
func (t *arm64Translator) loadInteger(arg string) string {
	if !isMemoryOperand(arg) {
		return t.lowerOperand(arg)
	}
	t.emitLine("MOVD %s, %s", t.lowerOperand(arg), valueRegister)
	return valueRegister
}

// lowerOperand returns the arm64 syntax for arg. It computes an indexed address in addressRegister.
func (t *arm64Translator) lowerOperand(arg string) string {
	submatches := t.addressPattern.FindStringSubmatch(arg)
	switch {
	case arg[0] == '$', strings.HasSuffix(arg, "(FP)"):
		return arg
	case arg[0] == 'X':
		return "F" + arg[1:]
	case submatches == nil:
		return mapIntegerRegister(arg)
	}
	displacement, base, index := submatches[1], submatches[2], submatches[3]
	switch {
	case base == "SB":
		return fmt.Sprintf("%s(%s)", strings.TrimPrefix(displacement, constantsSymbol+"<>+"), tableRegister)
	case base == "SP": // the saved link register is below the locals
		return fmt.Sprintf("(8+%s)(RSP)", cmp.Or(displacement, "0"))
	case index != "":
		t.emitLine("ADD %s<<%d, %s, %s", mapIntegerRegister(index), bits.TrailingZeros8(submatches[4][0]-'0'), mapIntegerRegister(base), addressRegister)
		return displacement + "(" + addressRegister + ")"
	}
	return displacement + "(" + mapIntegerRegister(base) + ")"
}

func mapIntegerRegister(name string) string {
	for _, names := range [][]string{{"AX", "CX", "DX", "BX", "SP", "BP", "SI", "DI"}, {"AL", "CL", "DL", "BL"}} {
		if i := slices.Index(names, name); i >= 0 {
			return fmt.Sprintf("R%d", i)
		}
	}
	return name
}
