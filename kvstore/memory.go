package kvstore

import (
	"container/list"
	"context"
	"fmt"
	"sync"
)

// Memory is an in-process [Store] with least-recently-used eviction.
type Memory struct {
	maxBytes int

	// mu is held for one entry's copy at a time, so that a large batch does not block other
	// calls.
	mu        sync.Mutex
	usedBytes int
	index     map[Key]*list.Element
	lruList   list.List // of *Entry, the most recently used first
}

// NewMemory returns an empty store with a capacity of maxBytes. Memory is allocated on
// demand.
func NewMemory(maxBytes int) *Memory {
	return &Memory{maxBytes: maxBytes, index: make(map[Key]*list.Element)}
}

// Lookup implements [Store].
func (m *Memory) Lookup(ctx context.Context, keys []Key) ([]int, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	sizes := make([]int, len(keys))
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, key := range keys {
		sizes[i] = Absent
		if value, ok := m.touchEntry(key); ok {
			sizes[i] = len(value)
		}
	}
	return sizes, nil
}

// Get implements [Store].
func (m *Memory) Get(ctx context.Context, entries []Entry) []error {
	errs := make([]error, len(entries))
	for i, entry := range entries {
		if errs[i] = ctx.Err(); errs[i] == nil {
			errs[i] = m.getEntry(entry)
		}
	}
	return errs
}

// Put implements [Store].
func (m *Memory) Put(ctx context.Context, entries []Entry) error {
	for _, entry := range entries {
		if err := ctx.Err(); err != nil {
			return err
		}
		if getAccountedBytes(entry.Value) > m.maxBytes {
			return fmt.Errorf("block size %d exceeds the memory store's capacity of %d bytes", len(entry.Value), m.maxBytes)
		}
		m.putEntry(entry)
	}
	return nil
}

// Delete removes keys. Absent keys are ignored.
func (m *Memory) Delete(ctx context.Context, keys []Key) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		m.removeEntry(key)
	}
	return nil
}

func (m *Memory) getEntry(entry Entry) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	value, ok := m.touchEntry(entry.Key)
	if !ok {
		return ErrVanished
	}
	if len(value) != len(entry.Value) {
		return fmt.Errorf("%w: %d bytes, expected %d", ErrSize, len(value), len(entry.Value))
	}
	copy(entry.Value, value)
	return nil
}

func (m *Memory) putEntry(entry Entry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	buffer := m.removeEntry(entry.Key)
	for m.usedBytes+getAccountedBytes(entry.Value) > m.maxBytes {
		buffer = m.removeEntry(m.lruList.Back().Value.(*Entry).Key)
	}
	// Reusing a larger buffer would retain memory that usedBytes does not include.
	if len(buffer) != len(entry.Value) {
		buffer = nil
	}
	m.index[entry.Key] = m.lruList.PushFront(&Entry{entry.Key, append(buffer[:0], entry.Value...)})
	m.usedBytes += getAccountedBytes(entry.Value)
}

func (m *Memory) touchEntry(key Key) (value []byte, ok bool) {
	element, ok := m.index[key]
	if !ok {
		return nil, false
	}
	m.lruList.MoveToFront(element)
	return element.Value.(*Entry).Value, true
}

// removeEntry deletes key and returns its value buffer, or nil if key is absent.
func (m *Memory) removeEntry(key Key) []byte {
	element, ok := m.index[key]
	if !ok {
		return nil
	}
	delete(m.index, key)
	value := m.lruList.Remove(element).(*Entry).Value
	m.usedBytes -= getAccountedBytes(value)
	return value
}

// getAccountedBytes is at least HeaderSize, so that maxBytes also bounds the entry count.
func getAccountedBytes(value []byte) int {
	return max(len(value), HeaderSize)
}
