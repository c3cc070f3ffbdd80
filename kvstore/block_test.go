package kvstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"kvrelay/kvstore"
)

// largeShape is the block shape of the default model.
var (
	smallShape = kvstore.Shape{Layers: 2, Heads: 3, Tokens: 4, HeadSize: 5, DType: kvstore.BF16}
	largeShape = kvstore.Shape{Layers: 30, Heads: 3, Tokens: 16, HeadSize: 64, DType: kvstore.BF16}
)

// assertRejected checks that Decode and Verify both return the expected error.
func assertRejected(t *testing.T, description string, key kvstore.Key, value []byte, expected error) {
	t.Helper()
	if payload, err := smallShape.Decode(key, value); payload != nil || !errors.Is(err, expected) {
		t.Errorf("%s: Decode returned %v, expected %v", description, err, expected)
	}
	if _, err := kvstore.Verify(key, value); !errors.Is(err, expected) {
		t.Errorf("%s: Verify returned %v, expected %v", description, err, expected)
	}
}

func TestDecodeReturnsPayloadWithoutCopying(t *testing.T) {
	value := newEncodedBlock(smallShape)
	payload, err := smallShape.Decode(newExampleKey(), value)
	if err != nil || &payload[0] != &value[64] || !bytes.Equal(payload, newHeaderlessValue(64 + 480)[64:]) {
		t.Errorf("Decode returned %x, %v, expected the payload subslice", payload, err)
	}
	if actual, err := kvstore.Verify(newExampleKey(), value); actual != smallShape || err != nil {
		t.Errorf("Verify returned %+v, %v, expected smallShape", actual, err)
	}
}

func TestEverySingleBitFlipIsDetected(t *testing.T) {
	value := newEncodedBlock(smallShape)
	for bit := range 8 * len(value) {
		expected := kvstore.ErrChecksum
		if bit/8 < 48 {
			expected = kvstore.ErrHeader
		}
		value[bit/8] ^= 1 << (bit % 8)
		_, decodeErr := smallShape.Decode(newExampleKey(), value)
		_, verifyErr := kvstore.Verify(newExampleKey(), value)
		if !errors.Is(decodeErr, expected) || verifyErr == nil {
			t.Errorf("bit %d: Decode returned %v, expected %v; Verify returned %v, expected an error", bit, decodeErr, expected, verifyErr)
		}
		value[bit/8] ^= 1 << (bit % 8)
	}
}

func TestChecksumCoversKey(t *testing.T) {
	otherNamespaceKey, otherHashKey := newExampleKey(), newExampleKey()
	otherNamespaceKey.Namespace[15] ^= 1
	otherHashKey.Hash[31] ^= 1
	assertRejected(t, "different namespace", otherNamespaceKey, newEncodedBlock(smallShape), kvstore.ErrChecksum)
	assertRejected(t, "different block hash", otherHashKey, newEncodedBlock(smallShape), kvstore.ErrChecksum)
}

func TestWrongValueSizeIsRejected(t *testing.T) {
	value := append(newEncodedBlock(smallShape), 0)
	for size := range len(value) + 1 {
		if size != smallShape.Size() {
			assertRejected(t, fmt.Sprint(size, " bytes"), newExampleKey(), value[:size], kvstore.ErrSize)
		}
	}
}

func TestInvalidHeadersAreRejected(t *testing.T) {
	for description, patch := range map[string]struct {
		offset int
		bytes  string
	}{
		"unsupported version": {4, "\x02"},
		"unknown dtype":       {6, "\x09"},
		"zero layers":         {8, "\x00"},
		// Modulo 2^64, the payload size of this shape equals the 480 bytes that the header
		// declares.
		"payload size overflow": {8, "\x21\x86\x03\x74\x73\x07\x00\x00\x56\x06\x00\x00\xfc\x05\x00\x00"},
	} {
		value := newEncodedBlock(smallShape)
		copy(value[patch.offset:], patch.bytes)
		assertRejected(t, description, newExampleKey(), value, kvstore.ErrHeader)
	}
}

func TestDecodeRejectsDifferentShapeOfEqualSize(t *testing.T) {
	swappedShape, f16Shape := smallShape, smallShape
	swappedShape.Heads, swappedShape.Tokens = smallShape.Tokens, smallShape.Heads
	f16Shape.DType = kvstore.F16
	for _, shape := range []kvstore.Shape{swappedShape, f16Shape} {
		if _, err := smallShape.Decode(newExampleKey(), newEncodedBlock(shape)); !errors.Is(err, kvstore.ErrHeader) {
			t.Errorf("shape %+v: actual %v, expected ErrHeader", shape, err)
		}
	}
}

func TestWriteHeaderPanicsOnWrongBufferSize(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("WriteHeader did not panic on an oversized buffer")
		}
	}()
	smallShape.WriteHeader(newExampleKey(), make([]byte, smallShape.Size()+kvstore.ReadPadding))
}

func TestHashEncodeAndDecodeDoNotAllocate(t *testing.T) {
	key, value, tokens := newExampleKey(), newEncodedBlock(largeShape), make([]int32, 64)
	allocationCount := testing.AllocsPerRun(10, func() {
		key.Hash = key.Hash.ComputeNext(tokens)
		largeShape.WriteHeader(key, value)
		if _, err := largeShape.Decode(key, value); err != nil {
			t.Error(err)
		}
	})
	if allocationCount != 0 {
		t.Errorf("actual %v allocations, expected 0", allocationCount)
	}
}

func TestClassifyError(t *testing.T) {
	for err, expected := range map[error]string{
		kvstore.ErrChecksum:      "checksum",
		kvstore.ErrHeader:        "header",
		kvstore.ErrSize:          "size",
		kvstore.ErrVanished:      "vanished",
		context.DeadlineExceeded: "timeout",
		kvstore.ErrDown:          "error",
		context.Canceled:         "error",

		&net.OpError{Op: "read", Err: os.ErrDeadlineExceeded}: "timeout",
		&net.OpError{Op: "read", Err: io.ErrUnexpectedEOF}:    "error",
	} {
		if actual := kvstore.ClassifyError(fmt.Errorf("loading: %w", err)); actual != expected {
			t.Errorf("ClassifyError(%v): actual %s, expected %s", err, actual, expected)
		}
	}
}

// FuzzDecode checks that Decode and Verify agree, and that Decode accepts only the exact
// bytes that WriteHeader produces.
func FuzzDecode(f *testing.F) {
	f.Add([]byte{})
	f.Add(newEncodedBlock(smallShape))
	f.Add(newEncodedBlock(kvstore.Shape{Layers: 1, Heads: 1, Tokens: 1, HeadSize: 1, DType: kvstore.F32}))
	f.Add(newOpaqueBlock(f))
	key := newExampleKey()
	f.Fuzz(func(t *testing.T, value []byte) {
		shape, verifyErr := kvstore.Verify(key, value)
		_, decodeErr := smallShape.Decode(key, value)
		for _, err := range []error{verifyErr, decodeErr} {
			if err != nil && !slices.Contains([]string{"size", "header", "checksum"}, kvstore.ClassifyError(err)) {
				t.Fatalf("error %v is not a size, header or checksum error", err)
			}
		}
		if decodeErr == nil && (verifyErr != nil || shape != smallShape) {
			t.Fatalf("Decode succeeded, but Verify returned %+v, %v", shape, verifyErr)
		}
		if verifyErr != nil || [16]byte(value[32:]) != [16]byte{} {
			return
		}
		reencoded := bytes.Clone(value)
		shape.WriteHeader(key, reencoded)
		if _, err := shape.Decode(key, value); err != nil || !bytes.Equal(reencoded, value) {
			t.Fatalf("Verify accepted shape %+v, but the value differs from WriteHeader's output or Decode failed: %v", shape, err)
		}
	})
}
