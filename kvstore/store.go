// Package kvstore defines the keys, the encoding and the storage interface of KV cache
// blocks.
//
// A block's [Key] fully determines its value, so no invalidation is needed. A [Store] may
// lose or corrupt any value at any time: every read verifies a checksum that covers the
// key, and the reader recomputes blocks that fail verification.
package kvstore

import (
	"context"
	"errors"
)

// A Store stores encoded blocks. It is safe for concurrent use, treats values as opaque
// bytes, and retains no reference to its arguments. Every call returns within a timeout set
// by the store, even if the backend hangs.
type Store interface {
	// Lookup returns the size in bytes of each key's value, or [Absent], and counts as an
	// access for eviction. A value whose Redis type is not string has size 0.
	Lookup(ctx context.Context, keys []Key) ([]int, error)

	// Get reads into the Value of each entry. len(Value) is the expected size, and cap(Value)
	// must exceed it by at least [ReadPadding]. It returns one result per entry: nil,
	// [ErrVanished], [ErrSize] or a backend error.
	Get(ctx context.Context, entries []Entry) []error

	// Put stores each entry, overwriting any existing value. After an error, any of the
	// entries may be absent.
	Put(ctx context.Context, entries []Entry) error
}

// An Entry is a key and its encoded block.
type Entry struct {
	Key   Key
	Value []byte
}

const (
	// Absent is the size that Lookup returns for a key that does not exist.
	Absent = -1
	// ReadPadding is the number of bytes past len(Value) that Get may overwrite.
	ReadPadding = 2
)

// Errors for a missing or corrupt block. Get, Decode and Verify wrap one of these, unless
// the backend itself failed.
var (
	ErrVanished = errors.New("block not found")
	ErrSize     = errors.New("wrong value size")
	ErrHeader   = errors.New("invalid block header")
	ErrChecksum = errors.New("checksum mismatch")
)

// ErrDown is returned immediately, without a backend request, while a store is marked as
// down.
var ErrDown = errors.New("the store is down")

// ErrSavesPaused is returned by Put, without a backend request, while a store is up but
// does not accept writes.
var ErrSavesPaused = errors.New("saves are paused")
