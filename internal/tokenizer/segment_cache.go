package tokenizer

import (
	"slices"
	"strings"
	"sync"
)

const (
	// minCachedSegmentBytes is the length below which encoding a segment costs no more than caching it.
	minCachedSegmentBytes = 64
	// cacheEntryBytes is the memory of an entry without its text and ids, including a map's free slots.
	cacheEntryBytes = 224
)

// A SegmentCache holds the tokens of recently encoded segments. A segment is the text between two added
// tokens, such as one message of a conversation, and its tokens do not depend on its neighbors. So a
// conversation's next turn encodes only its new messages. It is safe for concurrent use, and by several tokenizers.
//
// It has two generations. A hit moves an entry to the current one, which replaces the previous one when it is full.
type SegmentCache struct {
	generationLimitBytes int

	mu                sync.Mutex
	current, previous map[segmentKey][]int32
	currentBytes      int
}

type segmentKey struct {
	scope           [32]byte
	tokenizerDigest string
	protectedTokens string // They depend on the chat template, so the digest does not cover them.
	text            string
}

// NewSegmentCache returns a cache that holds at most limitBytes.
func NewSegmentCache(limitBytes int) *SegmentCache {
	return &SegmentCache{generationLimitBytes: limitBytes / 2, current: map[segmentKey][]int32{}}
}

// A CacheScope is the part of a [SegmentCache] that one party uses. No scope finds another's
// entries, so the duration of an encoding does not reveal another party's text. The zero value caches nothing.
type CacheScope struct {
	Cache *SegmentCache
	ID    [32]byte
}

// findIDs returns nil for a miss. The caller must not modify the result.
func (c *SegmentCache) findIDs(key segmentKey) []int32 {
	c.mu.Lock()
	ids, isCurrent := c.current[key]
	if !isCurrent {
		ids = c.previous[key]
	}
	c.mu.Unlock()
	if !isCurrent && ids != nil {
		c.storeIDs(key, ids)
	}
	return ids
}

// storeIDs copies key.text and ids, which are parts of a whole prompt.
func (c *SegmentCache) storeIDs(key segmentKey, ids []int32) {
	const bytesPerID = 4
	entryBytes := cacheEntryBytes + (len(key.text)+bytesPerID*len(ids))*5/4 // The allocator rounds sizes up.
	if entryBytes > c.generationLimitBytes/4 {
		return
	}
	key.text, ids = strings.Clone(key.text), slices.Clone(ids)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.currentBytes += entryBytes; c.currentBytes > c.generationLimitBytes {
		c.current, c.previous, c.currentBytes = map[segmentKey][]int32{}, c.current, entryBytes
	}
	c.current[key] = ids
}
