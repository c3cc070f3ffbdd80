package redis_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

// A smallShape block is 8 KB. largeShape is the default model's block shape: 360 KB.
var (
	smallShape = kvstore.Shape{Layers: 2, Heads: 2, Tokens: 16, HeadSize: 32, DType: kvstore.BF16}
	largeShape = kvstore.Shape{Layers: 30, Heads: 3, Tokens: 16, HeadSize: 64, DType: kvstore.BF16}
)

// newEntries returns blockCount encoded blocks with distinct payloads.
func newEntries(namespace string, shape kvstore.Shape, blockCount int) []kvstore.Entry {
	entries := make([]kvstore.Entry, blockCount)
	key := kvstore.Key{Namespace: kvstore.NewNamespace(namespace), Hash: kvstore.ComputeRootHash(namespace, "")}
	for i := range entries {
		key.Hash = key.Hash.ComputeNext([]int32{int32(i)})
		value := make([]byte, shape.Size())
		_, _ = rand.NewChaCha8(key.Hash).Read(value[:min(len(value), 16<<10)])
		copy(value[len(value)-len(key.Hash):], key.Hash[:])
		shape.WriteHeader(key, value)
		entries[i] = kvstore.Entry{Key: key, Value: value}
	}
	return entries
}

func getKeys(entries []kvstore.Entry) []kvstore.Key {
	keys := make([]kvstore.Key, len(entries))
	for i, entry := range entries {
		keys[i] = entry.Key
	}
	return keys
}

// newReadBuffers returns entries with the same keys and zeroed, padded values, for Get.
func newReadBuffers(entries []kvstore.Entry) []kvstore.Entry {
	buffers := make([]kvstore.Entry, len(entries))
	for i, entry := range entries {
		buffers[i] = kvstore.Entry{Key: entry.Key, Value: make([]byte, len(entry.Value), len(entry.Value)+kvstore.ReadPadding)}
	}
	return buffers
}

func openStore(tb testing.TB, opts redis.Options) *redis.Store {
	tb.Helper()
	store, err := redis.Open(tb.Context(), opts)
	assertNoError(tb, err)
	tb.Cleanup(func() { _ = store.Close() })
	return store
}

func assertNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// loadEntries returns Get's errors, and checks the value of each entry that was read
// without error.
func loadEntries(tb testing.TB, store kvstore.Store, entries []kvstore.Entry) []error {
	tb.Helper()
	buffers := newReadBuffers(entries)
	errs := store.Get(tb.Context(), buffers)
	if len(errs) != len(entries) {
		tb.Fatalf("Get returned %d errors for %d entries", len(errs), len(entries))
	}
	for i, err := range errs {
		if err == nil && !bytes.Equal(buffers[i].Value, entries[i].Value) {
			tb.Errorf("entry %d: Get returned a different value and no error", i)
		}
	}
	return errs
}

// assertPresent checks that entries can be found and read.
func assertPresent(tb testing.TB, store kvstore.Store, entries []kvstore.Entry) {
	tb.Helper()
	sizes, err := store.Lookup(tb.Context(), getKeys(entries))
	assertNoError(tb, err)
	for i, entry := range entries {
		if sizes[i] != len(entry.Value) {
			tb.Fatalf("entry %d: actual size %d, expected %d", i, sizes[i], len(entry.Value))
		}
	}
	assertNoError(tb, errors.Join(loadEntries(tb, store, entries)...))
}

// assertAbsent checks that entries are absent.
func assertAbsent(tb testing.TB, store kvstore.Store, entries []kvstore.Entry) {
	tb.Helper()
	sizes, err := store.Lookup(tb.Context(), getKeys(entries))
	assertNoError(tb, err)
	for i, err := range loadEntries(tb, store, entries) {
		if sizes[i] != kvstore.Absent || !errors.Is(err, kvstore.ErrVanished) {
			tb.Fatalf("entry %d has size %d and error %v, expected Absent and ErrVanished", i, sizes[i], err)
		}
	}
}

// assertRoundTrip checks that entries can be written and read back.
func assertRoundTrip(tb testing.TB, store kvstore.Store, entries []kvstore.Entry) {
	tb.Helper()
	assertNoError(tb, store.Put(tb.Context(), entries))
	assertPresent(tb, store, entries)
}

// assertDown checks that Lookup, Get, Put and Delete return ErrDown.
func assertDown(tb testing.TB, store *redis.Store) {
	tb.Helper()
	entries := newEntries("down", smallShape, 2)
	_, err := store.Lookup(tb.Context(), getKeys(entries))
	for _, err := range append(loadEntries(tb, store, entries), err, store.Put(tb.Context(), entries), store.Delete(tb.Context(), getKeys(entries))) {
		if !errors.Is(err, kvstore.ErrDown) {
			tb.Fatalf("actual %v, expected ErrDown", err)
		}
	}
	if store.IsUp() || store.Err() == nil {
		tb.Fatal("IsUp is true or Err is nil, expected the store to be down")
	}
}

func waitUntil(tb testing.TB, description string, isDone func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(30 * time.Second); !isDone(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatal("timed out waiting for " + description)
		}
	}
}

func waitUntilDown(tb testing.TB, store *redis.Store) {
	tb.Helper()
	waitUntil(tb, "the store to go down", func() bool { return !store.IsUp() })
}

func writeTempFile(tb testing.TB, content string) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), "file")
	assertNoError(tb, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// A logBuffer collects log output. It is safe for concurrent use.
type logBuffer struct {
	mu      sync.Mutex
	content strings.Builder
}

func (l *logBuffer) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.content.Write(line)
}

func (l *logBuffer) countOccurrences(substring string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.content.String(), substring)
}
