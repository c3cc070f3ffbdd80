package grammar

import "sync"

// A generationalCache is bounded in bytes and has two generations. When current is full, it replaces
// previous. A hit in previous promotes the entry to current.
type generationalCache[K comparable, V any] struct {
	mu                    sync.Mutex
	current, previous     map[K]cacheEntry[V]
	usedBytes, limitBytes int // of the current generation
}

type cacheEntry[V any] struct {
	value       V
	sizeInBytes int
}

func newCache[K comparable, V any](capacityBytes int) *generationalCache[K, V] {
	return &generationalCache[K, V]{current: map[K]cacheEntry[V]{}, limitBytes: capacityBytes / 2}
}

func (c *generationalCache[K, V]) get(key K) (V, bool) {
	c.mu.Lock()
	entry, isInCurrent := c.current[key]
	isInPrevious := false
	if !isInCurrent {
		entry, isInPrevious = c.previous[key]
	}
	c.mu.Unlock()
	if isInPrevious {
		c.put(key, entry.value, entry.sizeInBytes)
	}
	return entry.value, isInCurrent || isInPrevious
}

func (c *generationalCache[K, V]) put(key K, value V, sizeInBytes int) {
	const entryOverheadBytes = 160 // approximate size of a map entry
	entryBytes := sizeInBytes + entryOverheadBytes
	if entryBytes > c.limitBytes {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.usedBytes+entryBytes > c.limitBytes {
		c.previous, c.current, c.usedBytes = c.current, map[K]cacheEntry[V]{}, 0
	}
	c.current[key], c.usedBytes = cacheEntry[V]{value, sizeInBytes}, c.usedBytes+entryBytes
}
