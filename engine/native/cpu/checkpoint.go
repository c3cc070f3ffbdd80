package cpu

import (
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"github.com/edsrzf/mmap-go"
	"github.com/nlpodyssey/safetensors"
	"github.com/x448/float16"

	"kvrelay/engine/native/kernel"
	"kvrelay/internal/hub/weights"
)

// A checkpoint is the tensors of a model's safetensors files, open for reading.
type checkpoint struct {
	tensors map[string]tensor
	files   []*os.File
}

func openCheckpoint(dir string) (*checkpoint, error) {
	fileNames, err := listWeightFiles(dir)
	if err != nil {
		return nil, err
	}
	result := &checkpoint{tensors: map[string]tensor{}}
	for _, name := range fileNames {
		if err := result.addFile(filepath.Join(dir, name)); err != nil {
			result.close()
			return nil, err
		}
	}
	return result, nil
}

func listWeightFiles(dir string) ([]string, error) {
	return weights.SelectFiles(dir, func(name string) (bool, error) {
		_, err := os.Stat(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) {
			return false, nil
		}
		return err == nil, err
	})
}

func newCorruptFileError(path string, cause error) error {
	return fmt.Errorf("%s is truncated or corrupt (%w): delete it and download it again", path, cause)
}

func (c *checkpoint) addFile(path string) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s is missing: download the model's weights in the safetensors format", path)
	} else if err != nil {
		return err
	}
	c.files = append(c.files, file)
	// Only the header is read through the mapping: tensors would double the resident memory.
	mapping, err := mmap.Map(file, mmap.RDONLY, 0)
	if err != nil {
		return newCorruptFileError(path, err)
	}
	defer mapping.Unmap() //nolint:errcheck // fails only for an invalid mapping
	headerSize, header, err := safetensors.ReadMetadata(mapping)
	if err != nil {
		return newCorruptFileError(path, err)
	}
	const lengthFieldBytes = 8
	for name, info := range header.Tensors() {
		c.tensors[name] = tensor{name, *info, file, int64(lengthFieldBytes + headerSize + info.DataOffsets[0])}
	}
	return nil
}

func (c *checkpoint) close() {
	for _, file := range c.files {
		_ = file.Close() // nothing was written
	}
}

// findTensor returns the tensor called name, or an error if it is missing or has another shape or
// an unsupported dtype.
func (c *checkpoint) findTensor(name string, shape ...int) (tensor, error) {
	found, ok := c.tensors[name]
	if !ok {
		return tensor{}, fmt.Errorf("the weights have no tensor %s: check that they and config.json are of the same model", name)
	}
	if !slices.EqualFunc(found.Shape, shape, func(actual uint64, expected int) bool { return actual == uint64(expected) }) {
		return tensor{}, fmt.Errorf("%s has shape %v, expected %v: check that the weights and config.json are of the same model", name, found.Shape, shape)
	}
	if !slices.Contains([]safetensors.DType{safetensors.BF16, safetensors.F16, safetensors.F32}, found.DType) {
		return tensor{}, fmt.Errorf("%s has dtype %s: use weights in bf16, f16 or f32", name, found.DType)
	}
	return found, nil
}

type tensor struct {
	name string
	safetensors.TensorInfo
	file       *os.File
	fileOffset int64
}

// readRows passes each row, rounded to bf16, to consumeRow, and returns the SHA-256 of all rounded
// rows.
func (t tensor) readRows(kernels *kernel.Set, consumeRow func(i int, row []kernel.BF16)) ([]byte, error) {
	sizeInBytes, width := int(t.DataOffsets[1]-t.DataOffsets[0]), int(t.Shape[len(t.Shape)-1])
	reader, digest := bufio.NewReaderSize(io.NewSectionReader(t.file, t.fileOffset, int64(sizeInBytes)), 64<<10), sha256.New()
	data, floats, row := make([]byte, width*int(t.DType.Size())), make([]float32, width), make([]kernel.BF16, width)
	for i := range sizeInBytes / len(data) {
		if _, err := io.ReadFull(reader, data); err != nil {
			return nil, newCorruptFileError(t.file.Name(), err)
		}
		decodeFloats(floats, data, t.DType)
		for _, value := range floats {
			if value-value != 0 {
				return nil, fmt.Errorf("%s contains %v: the weights are corrupt, so download them again", t.name, value)
			}
		}
		kernels.RoundToBF16(row, floats)
		digest.Write(unsafe.Slice((*byte)(unsafe.Pointer(&row[0])), 2*width))
		consumeRow(i, row)
	}
	return digest.Sum(nil), nil
}

func decodeFloats(dst []float32, data []byte, dtype safetensors.DType) {
	switch dtype {
	case safetensors.BF16:
		for i := range dst {
			dst[i] = kernel.ToFloat32(binary.LittleEndian.Uint16(data[2*i:]))
		}
	case safetensors.F16:
		for i := range dst {
			dst[i] = float16.Frombits(binary.LittleEndian.Uint16(data[2*i:])).Float32()
		}
	default:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
		}
	}
}
