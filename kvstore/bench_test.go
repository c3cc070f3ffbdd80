package kvstore_test

import (
	"testing"

	"kvrelay/kvstore"
)

func BenchmarkWriteHeader(b *testing.B) {
	key, value := newExampleKey(), newEncodedBlock(largeShape)
	b.SetBytes(int64(len(value)))
	for b.Loop() {
		largeShape.WriteHeader(key, value)
	}
}

func BenchmarkDecode(b *testing.B) {
	key, value := newExampleKey(), newEncodedBlock(largeShape)
	b.SetBytes(int64(len(value)))
	for b.Loop() {
		if _, err := largeShape.Decode(key, value); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkComputeNext(b *testing.B) {
	hash, tokens := kvstore.ComputeRootHash("acme", ""), make([]int32, largeShape.Tokens)
	for b.Loop() {
		hash = hash.ComputeNext(tokens)
	}
}
