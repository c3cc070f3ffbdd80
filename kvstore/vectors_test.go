package kvstore_test

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"kvrelay/kvstore"
)

func readTextFile(tb testing.TB, path string) string {
	tb.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		tb.Fatal(err)
	}
	return strings.ReplaceAll(string(content), "\r\n", "\n")
}

// readVector returns the value of the named vector in the output of testdata/vectors.py.
func readVector(tb testing.TB, name string) string {
	tb.Helper()
	for line := range strings.Lines(readTextFile(tb, "testdata/vectors.txt")) {
		if fields := strings.Fields(line); fields[0] == name {
			return fields[1]
		}
	}
	tb.Fatalf("testdata/vectors.txt has no vector %s", name)
	return ""
}

func newExampleKey() kvstore.Key {
	return kvstore.Key{
		Namespace: kvstore.NewNamespace("example", "bf16", "16"),
		Hash:      kvstore.ComputeRootHash("acme", "sél").ComputeNext([]int32{1, 2, 3, 49151}),
	}
}

func newHeaderlessValue(size int) []byte {
	value := make([]byte, size)
	for i := range value[kvstore.HeaderSize:] {
		value[kvstore.HeaderSize+i] = byte(i % 251)
	}
	return value
}

func newEncodedBlock(shape kvstore.Shape) []byte {
	value := newHeaderlessValue(shape.Size())
	shape.WriteHeader(newExampleKey(), value)
	return value
}

func newOpaqueBlock(tb testing.TB) []byte {
	tb.Helper()
	value := newHeaderlessValue(kvstore.HeaderSize + 512)
	if _, err := hex.Decode(value, []byte(readVector(tb, "opaque"))); err != nil {
		tb.Fatal(err)
	}
	return value
}

func TestEncodingMatchesPythonVectors(t *testing.T) {
	key, tokens := newExampleKey(), make([]int32, 100)
	for i := range tokens {
		tokens[i] = int32(i)
	}
	encodeHeader := func(shape kvstore.Shape) string {
		return hex.EncodeToString(newEncodedBlock(shape)[:kvstore.HeaderSize])
	}
	for name, actual := range map[string]string{
		"namespace":  key.Namespace.String(),
		"empty-root": fmt.Sprintf("%x", kvstore.ComputeRootHash("", "")),
		"root":       fmt.Sprintf("%x", kvstore.ComputeRootHash("acme", "sél")),
		"first":      fmt.Sprintf("%x", key.Hash),
		"second":     fmt.Sprintf("%x", key.Hash.ComputeNext(tokens)),
		"name":       key.String(),
		"small":      encodeHeader(kvstore.Shape{Layers: 1, Heads: 1, Tokens: 1, HeadSize: 2, DType: kvstore.F32}),
		"large":      encodeHeader(largeShape),
	} {
		if expected := readVector(t, name); actual != expected {
			t.Errorf("vector %s: actual %s, expected %s", name, actual, expected)
		}
	}
}

func TestOpaqueBlockPassesVerifyAndFailsDecode(t *testing.T) {
	value := newOpaqueBlock(t)
	if actual, err := kvstore.Verify(newExampleKey(), value); actual != smallShape || err != nil {
		t.Errorf("Verify returned %+v, %v, expected smallShape", actual, err)
	}
	if _, err := smallShape.Decode(newExampleKey(), value[:smallShape.Size()]); !errors.Is(err, kvstore.ErrHeader) {
		t.Errorf("Decode returned %v, expected ErrHeader", err)
	}
}

func TestDocumentationContainsVectors(t *testing.T) {
	if !strings.Contains(readTextFile(t, "../docs/block-format.md"), "```\n"+readTextFile(t, "testdata/vectors.txt")+"```") {
		t.Error("docs/block-format.md does not contain testdata/vectors.txt")
	}
}
