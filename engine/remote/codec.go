package remote

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
)

// firstOptionalNumber divides field numbers, event kinds and frame kinds into two classes.
// A receiver skips an unknown number from this one on. An unknown lower number is required:
// ignoring it could change the answer, so it is an error.
const firstOptionalNumber = 64

var errMalformed = errors.New("malformed frame")

func newUnsupportedError(numberName string, number int) error {
	return fmt.Errorf("%w: required %s %d is unknown", engine.ErrUnsupported, numberName, number)
}

// A codec appends fields to buf in the protobuf wire format or, if isDecoding, consumes
// them from it. One method describes a message for both directions, so the two cannot
// disagree. It must list the fields in ascending order of their numbers.
//
// A zero value is not encoded, and an absent field leaves its destination unchanged.
type codec struct {
	buf        []byte
	isDecoding bool
	err        error // the first error; nothing is decoded after it
}

func newDecoder(payload []byte) codec { return codec{buf: payload, isDecoding: true} }

// encodeMessage appends the encoding of message to buf.
func encodeMessage[T any](codeMessage func(*codec, *T), buf []byte, message *T) []byte {
	encoder := codec{buf: buf}
	codeMessage(&encoder, message)
	return encoder.buf
}

// decodeMessage decodes all of payload into message, which must be zero and does not alias payload afterwards.
func decodeMessage[T any](codeMessage func(*codec, *T), payload []byte, message *T) error {
	decoder := newDecoder(payload)
	codeMessage(&decoder, message)
	return decoder.finishMessage()
}

// finishMessage consumes the fields that follow the known ones, and returns the first error.
func (c *codec) finishMessage() error {
	for len(c.buf) > 0 {
		c.skipUnknownField()
	}
	return c.err
}

func (c *codec) setError(err error) {
	if c.buf = nil; c.err == nil {
		c.err = err
	}
}

// consumeBytes advances by byteCount, the result of a protowire function, and reports whether that succeeded.
func (c *codec) consumeBytes(byteCount int) bool {
	if byteCount < 0 {
		c.setError(fmt.Errorf("%w: %s", errMalformed, protowire.ParseError(byteCount).Error()))
		return false
	}
	c.buf = c.buf[byteCount:]
	return true
}

func (c *codec) skipUnknownField() {
	number, _, byteCount := protowire.ConsumeField(c.buf)
	if c.consumeBytes(byteCount) && number < firstOptionalNumber {
		c.setError(newUnsupportedError("field", int(number)))
	}
}

// codeTag codes the tag of a field, and reports whether the field's value is to be coded next.
func (c *codec) codeTag(number protowire.Number, wireType protowire.Type, isZero bool) bool {
	if !c.isDecoding {
		if !isZero {
			c.buf = protowire.AppendTag(c.buf, number, wireType)
		}
		return !isZero
	}
	for len(c.buf) > 0 {
		switch actualNumber, actualType, byteCount := protowire.ConsumeTag(c.buf); {
		case actualNumber < number: // also for a malformed tag, whose number is 0
			c.skipUnknownField()
		case actualNumber > number:
			return false
		case actualType != wireType:
			c.setError(fmt.Errorf("%w: field %d has wire type %d, expected %d", errMalformed, number, actualType, wireType))
		default:
			return c.consumeBytes(byteCount)
		}
	}
	return false
}

type integer interface {
	~int | ~int32 | ~uint8 | ~uint64
}

func codeInt[T integer](c *codec, number protowire.Number, value *T) {
	if c.codeTag(number, protowire.VarintType, *value == 0) {
		codeUntaggedInt(c, value)
	}
}

func codeUntaggedInt[T integer](c *codec, value *T) {
	if !c.isDecoding {
		c.buf = protowire.AppendVarint(c.buf, uint64(*value))
		return
	}
	varint, byteCount := protowire.ConsumeVarint(c.buf)
	if *value = T(varint); c.consumeBytes(byteCount) && uint64(*value) != varint {
		c.setError(fmt.Errorf("%w: integer %d overflows its field", errMalformed, varint))
	}
}

func (c *codec) codeBool(number protowire.Number, value *bool) {
	varint := protowire.EncodeBool(*value)
	if codeInt(c, number, &varint); c.isDecoding {
		*value = protowire.DecodeBool(varint)
	}
}

// codeFloat preserves all bits, so negative zero is encoded.
func (c *codec) codeFloat(number protowire.Number, value *float32) {
	if c.codeTag(number, protowire.Fixed32Type, math.Float32bits(*value) == 0) {
		c.codeUntaggedFloat(value)
	}
}

func (c *codec) codeUntaggedFloat(value *float32) {
	if !c.isDecoding {
		c.buf = protowire.AppendFixed32(c.buf, math.Float32bits(*value))
	} else if bits, byteCount := protowire.ConsumeFixed32(c.buf); c.consumeBytes(byteCount) {
		*value = math.Float32frombits(bits)
	}
}

// consumeLengthDelimited checks the length prefix against buf. The result aliases buf.
func (c *codec) consumeLengthDelimited() []byte {
	content, byteCount := protowire.ConsumeBytes(c.buf)
	c.consumeBytes(byteCount)
	return content
}

func codeBytes[T ~string | ~[]byte](c *codec, number protowire.Number, value *T) {
	switch {
	case !c.codeTag(number, protowire.BytesType, len(*value) == 0):
	case c.isDecoding:
		*value = T(string(c.consumeLengthDelimited())) // The conversion copies.
	default:
		c.buf = append(protowire.AppendVarint(c.buf, uint64(len(*value))), *value...)
	}
}

func (c *codec) codeHash(number protowire.Number, hash *[32]byte) {
	if !c.codeTag(number, protowire.BytesType, *hash == [32]byte{}) {
		return
	}
	if !c.isDecoding {
		c.buf = protowire.AppendBytes(c.buf, hash[:])
	} else if content := c.consumeLengthDelimited(); len(content) == len(hash) {
		copy(hash[:], content)
	} else {
		c.setError(fmt.Errorf("%w: field %d has %d bytes, expected %d", errMalformed, number, len(content), len(hash)))
	}
}

// codeNested codes a length-delimited field. codeContent codes its content with c, and must consume all of it.
func (c *codec) codeNested(number protowire.Number, isZero bool, codeContent func()) {
	switch {
	case !c.codeTag(number, protowire.BytesType, isZero):
	case c.isDecoding:
		content := c.consumeLengthDelimited()
		remaining := c.buf
		c.buf = content
		if codeContent(); c.err == nil {
			c.buf = remaining
		}
	default:
		start := len(c.buf)
		codeContent()
		var prefix [binary.MaxVarintLen64]byte
		c.buf = slices.Insert(c.buf, start, protowire.AppendVarint(prefix[:0], uint64(len(c.buf)-start))...)
	}
}

// codeList codes a packed list. codeItem codes the untagged item at index with c.
// The decoder allocates one item per typicalItemBytes of content, and grows the list if that is too few.
func codeList[T any](c *codec, number protowire.Number, items *[]T, typicalItemBytes int, codeItem func(index int)) {
	c.codeNested(number, len(*items) == 0, func() {
		if !c.isDecoding {
			for index := range *items {
				codeItem(index)
			}
			return
		}
		for *items = slices.Grow(*items, len(c.buf)/typicalItemBytes); len(c.buf) > 0; {
			*items = append(*items, *new(T))
			codeItem(len(*items) - 1)
		}
	})
}
