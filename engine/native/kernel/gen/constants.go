package main

import (
	"math"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
)

// A constantTable is a read-only table of full-width vectors for use as memory operands.
type constantTable struct{ vectors []constantVector }

type constantVector [constantBytes / 4]uint32

const (
	constantsSymbol = "constants"
	constantBytes   = 64
)

func (c *constantTable) internLanes(getLane func(lane int) uint32) operand.Mem {
	var laneValues constantVector
	for lane := range laneValues {
		laneValues[lane] = getLane(lane)
	}
	if !slices.Contains(c.vectors, laneValues) {
		c.vectors = append(c.vectors, laneValues)
	}
	return operand.NewDataAddr(operand.NewStaticSymbol(constantsSymbol), constantBytes*slices.Index(c.vectors, laneValues))
}

func (c *constantTable) internBits(value uint32) operand.Mem {
	return c.internLanes(func(int) uint32 { return value })
}

func (c *constantTable) internFloat(value float32) operand.Mem {
	return c.internBits(math.Float32bits(value))
}

func (c *constantTable) emitData() {
	GLOBL(constantsSymbol, RODATA|NOPTR)
	for i, laneValues := range c.vectors {
		for lane := 0; lane < len(laneValues); lane += 2 {
			DATA(i*constantBytes+4*lane, operand.U64(uint64(laneValues[lane+1])<<32|uint64(laneValues[lane])))
		}
	}
}
