package kvstore

import (
	"encoding/binary"
	"fmt"
	"math/bits"

	"github.com/zeebo/xxh3"
)

// A DType is the number format of a payload's elements.
type DType uint16

// These values are written in headers.
const (
	BF16 DType = 1
	F16  DType = 2
	F32  DType = 3
)

// Size returns the size of one element in bytes, or 0 if d is unknown.
func (d DType) Size() int {
	switch d {
	case BF16, F16:
		return 2
	case F32:
		return 4
	default:
		return 0
	}
}

// String returns the conventional name of the data type, such as "bf16".
func (d DType) String() string {
	switch d {
	case BF16:
		return "bf16"
	case F16:
		return "f16"
	case F32:
		return "f32"
	default:
		return fmt.Sprintf("dtype(%d)", uint16(d))
	}
}

// A Shape describes a block. Its payload is in the canonical order,
// [layer][K, V][head][token][dimension], with little-endian elements.
type Shape struct {
	Layers, Heads, Tokens, HeadSize int
	DType                           DType
}

// HeaderSize is the offset of the payload in a value, in bytes. The payload has the
// alignment of the value, up to one cache line.
const HeaderSize = 64

const (
	magic         = "KVRB"
	formatVersion = 1
)

// Offsets of the header's fields, which docs/block-format.md describes.
const (
	versionOffset     = 4
	dtypeOffset       = 6
	layersOffset      = 8
	headsOffset       = 12
	tokensOffset      = 16
	headSizeOffset    = 20
	payloadSizeOffset = 24
	layoutOffset      = 32 // all zero for the canonical order
	checksumOffset    = 48
)

// Size returns the size of an encoded value in bytes, including the header.
func (s Shape) Size() int {
	return HeaderSize + s.Layers*2*s.Heads*s.Tokens*s.HeadSize*s.DType.Size()
}

// Payload returns the subslice of value that contains the payload.
func (s Shape) Payload(value []byte) []byte {
	return value[HeaderSize:s.Size()]
}

// WriteHeader writes the header and checksum into value, which must already contain the
// payload. It panics if len(value) is not s.Size().
func (s Shape) WriteHeader(key Key, value []byte) {
	if len(value) != s.Size() {
		panic(fmt.Sprintf("kvstore: WriteHeader value has %d bytes, expected %d", len(value), s.Size()))
	}
	fields := s.encodeHeaderFields()
	copy(value, fields[:])
	checksum := computeChecksum(key, value)
	copy(value[checksumOffset:], checksum[:])
}

// Decode returns the payload subslice of value, if value was encoded with key and shape s.
// The error wraps [ErrSize], [ErrHeader] or [ErrChecksum].
func (s Shape) Decode(key Key, value []byte) (payload []byte, err error) {
	if len(value) != s.Size() {
		return nil, fmt.Errorf("%w: %d bytes, expected %d", ErrSize, len(value), s.Size())
	}
	storedShape, err := readHeader(value)
	switch {
	case err != nil:
		return nil, err
	case storedShape != s:
		return nil, fmt.Errorf("%w: shape %+v, expected %+v", ErrHeader, storedShape, s)
	case !hasCanonicalLayout(value):
		return nil, fmt.Errorf("%w: payload has a backend-specific layout, expected the canonical layout", ErrHeader)
	case !hasValidChecksum(key, value):
		return nil, ErrChecksum
	}
	return s.Payload(value), nil
}

// Verify validates value as [Shape.Decode] does, but against the shape in the header of
// value, and returns that shape. It also accepts a block with a backend-specific layout and
// a valid checksum.
func Verify(key Key, value []byte) (Shape, error) {
	if len(value) < HeaderSize {
		return Shape{}, fmt.Errorf("%w: %d bytes, expected a header of %d", ErrSize, len(value), HeaderSize)
	}
	shape, err := readHeader(value)
	if err != nil {
		return Shape{}, err
	}
	if declaredSize := binary.LittleEndian.Uint64(value[payloadSizeOffset:]); declaredSize != uint64(len(value)-HeaderSize) {
		return Shape{}, fmt.Errorf("%w: payload has %d bytes, expected %d", ErrSize, len(value)-HeaderSize, declaredSize)
	}
	if !hasValidChecksum(key, value) {
		return Shape{}, ErrChecksum
	}
	return shape, nil
}

// encodeHeaderFields returns the header bytes that precede the checksum.
func (s Shape) encodeHeaderFields() (header [checksumOffset]byte) {
	byteOrder := binary.LittleEndian
	copy(header[:], magic)
	byteOrder.PutUint16(header[versionOffset:], formatVersion)
	byteOrder.PutUint16(header[dtypeOffset:], uint16(s.DType))
	byteOrder.PutUint32(header[layersOffset:], uint32(s.Layers))
	byteOrder.PutUint32(header[headsOffset:], uint32(s.Heads))
	byteOrder.PutUint32(header[tokensOffset:], uint32(s.Tokens))
	byteOrder.PutUint32(header[headSizeOffset:], uint32(s.HeadSize))
	byteOrder.PutUint64(header[payloadSizeOffset:], uint64(s.Size()-HeaderSize))
	return header
}

// readHeader validates the magic, version, shape and payload size in header, and returns
// the shape.
func readHeader(header []byte) (Shape, error) {
	byteOrder := binary.LittleEndian
	if string(header[:len(magic)]) != magic {
		return Shape{}, fmt.Errorf("%w: magic is not %s", ErrHeader, magic)
	}
	if storedVersion := byteOrder.Uint16(header[versionOffset:]); storedVersion != formatVersion {
		return Shape{}, fmt.Errorf("%w: format version %d, expected %d", ErrHeader, storedVersion, formatVersion)
	}
	shape := Shape{
		Layers:   int(byteOrder.Uint32(header[layersOffset:])),
		Heads:    int(byteOrder.Uint32(header[headsOffset:])),
		Tokens:   int(byteOrder.Uint32(header[tokensOffset:])),
		HeadSize: int(byteOrder.Uint32(header[headSizeOffset:])),
		DType:    DType(byteOrder.Uint16(header[dtypeOffset:])),
	}
	payloadSize := uint64(2)
	for _, factor := range [...]int{shape.Layers, shape.Heads, shape.Tokens, shape.HeadSize, shape.DType.Size()} {
		var overflow uint64
		if overflow, payloadSize = bits.Mul64(payloadSize, uint64(factor)); overflow != 0 || payloadSize == 0 {
			return Shape{}, fmt.Errorf("%w: invalid shape %+v", ErrHeader, shape)
		}
	}
	// A payload with a backend-specific layout may be padded or packed to any size.
	if declaredSize := byteOrder.Uint64(header[payloadSizeOffset:]); hasCanonicalLayout(header) && declaredSize != payloadSize {
		return Shape{}, fmt.Errorf("%w: shape %+v does not match payload size %d", ErrHeader, shape, declaredSize)
	}
	return shape, nil
}

func hasCanonicalLayout(header []byte) bool {
	return [16]byte(header[layoutOffset:]) == [16]byte{}
}

func hasValidChecksum(key Key, value []byte) bool {
	return [16]byte(value[checksumOffset:]) == computeChecksum(key, value)
}

// computeChecksum hashes the payload first, because the hasher processes only its first
// Write without copying.
func computeChecksum(key Key, value []byte) [16]byte {
	var hasher xxh3.Hasher
	for _, part := range [...][]byte{value[HeaderSize:], value[:checksumOffset], key.Namespace[:], key.Hash[:]} {
		_, _ = hasher.Write(part) // never fails
	}
	return hasher.Sum128().Bytes()
}
