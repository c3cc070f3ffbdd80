package cpu

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"

	"golang.org/x/sync/errgroup"

	"kvrelay/engine/native/arena"
	"kvrelay/engine/native/kernel"
)

// A loader loads weights in two phases. The declare methods register tensors and check their
// shapes; loadWeights then allocates the memory and reads them.
type loader struct {
	checkpoint *checkpoint
	kernels    *kernel.Set
	err        error // the first error of findTensor
	matrices   []matrixSpec
	reads      []tensorRead
}

type matrixSpec struct {
	*linearLayer
	quantization            kernel.Quantization
	outputCount, inputCount int
}

type tensorRead struct {
	tensor
	consumeRow func(i int, row []kernel.BF16)
	isReadLast bool
}

// A matrixPart is a tensor whose rows are a subset of a matrix's outputs.
type matrixPart struct {
	name     string
	rowCount int
	mapRow   func(row int) (output int)

	// prepareRow, if not nil, sees each row in order before it is stored, and may change it.
	prepareRow func(i int, row []float32)
	isReadLast bool // it is read after all other tensors are complete
}

func (l *loader) requireTensor(name string, isReadLast bool, consumeRow func(int, []kernel.BF16), shape ...int) {
	found, err := l.checkpoint.findTensor(name, shape...)
	l.err = cmp.Or(l.err, err)
	l.reads = append(l.reads, tensorRead{tensor: found, consumeRow: consumeRow, isReadLast: isReadLast})
}

func (l *loader) requireVector(name string, dst []float32, size int, mapRow func(int) int) {
	l.requireTensor(name, false, func(_ int, row []kernel.BF16) {
		for i, value := range row {
			dst[mapRow(i)] = kernel.ToFloat32(value)
		}
	}, size)
}

func (l *loader) declareVector(name string, size int) []float32 {
	vector := make([]float32, size)
	l.requireVector(name+".weight", vector, size, mapConsecutiveRows(0))
	return vector
}

func (l *loader) declareLinear(quantization kernel.Quantization, inputCount int, hasBias bool, parts ...matrixPart) *linearLayer {
	matrix := matrixSpec{linearLayer: &linearLayer{}, quantization: quantization, inputCount: inputCount}
	for _, part := range parts {
		matrix.outputCount += part.rowCount
		quantizer := l.kernels.NewQuantizer() // parts are read concurrently
		var values []float32
		l.requireTensor(part.name+".weight", part.isReadLast, func(i int, row []kernel.BF16) {
			if part.prepareRow != nil {
				values = kernel.Resize(values, len(row))
				for k, weight := range row {
					values[k] = kernel.ToFloat32(weight)
				}
				part.prepareRow(i, values)
				l.kernels.RoundToBF16(row, values)
			}
			quantizer.SetRow(matrix.Matrix, part.mapRow(i), row)
		}, part.rowCount, inputCount)
	}
	if hasBias && l.err == nil {
		matrix.bias = make([]float32, matrix.outputCount)
		for _, part := range parts {
			l.requireVector(part.name+".bias", matrix.bias, part.rowCount, part.mapRow)
		}
	}
	l.matrices = append(l.matrices, matrix)
	return matrix.linearLayer
}

// loadWeights reads the declared tensors on threadCount goroutines. It returns their memory, and a
// digest of the tensors and configText.
func (l *loader) loadWeights(ctx context.Context, threadCount int, configText string) (*arena.Arena, string, error) {
	if l.err != nil {
		return nil, "", l.err
	}
	elementCount := 0
	for _, matrix := range l.matrices {
		elementCount += matrix.quantization.CountElements(matrix.outputCount, matrix.inputCount)
	}
	memory, err := arena.New(elementCount)
	if err != nil {
		return nil, "", err
	}
	for _, matrix := range l.matrices {
		matrix.Matrix = kernel.NewMatrix(matrix.quantization, matrix.outputCount, matrix.inputCount, memory.Allocate)
	}

	digests := make([][]byte, len(l.reads))
	for _, isReadLast := range []bool{false, true} {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(threadCount)
		for i, read := range slices.Backward(l.reads) { // the embeddings, which are the largest, first
			if read.isReadLast != isReadLast {
				continue
			}
			group.Go(func() (err error) {
				if err = ctx.Err(); err == nil {
					digests[i], err = read.readRows(l.kernels, read.consumeRow)
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			memory.Close()
			return nil, "", err
		}
	}
	digest := sha256.Sum256(append(slices.Concat(digests...), configText...))
	return memory, hex.EncodeToString(digest[:]), nil
}
