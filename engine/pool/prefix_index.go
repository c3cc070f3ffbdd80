package pool

import (
	"encoding/binary"
	"slices"
	"sort"

	"kvrelay/engine"
	"kvrelay/kvstore"
)

const (
	// indexBlockSize is the number of tokens per index block, independent of the workers' block size.
	indexBlockSize = 16
	// maxIndexEntries limits one generation of a worker's cachedBlocks, and of the sharedPrefixIndex.
	maxIndexEntries = 1 << 16
	// minSharedBranches is the number of distinct blocks that must follow a prefix for it to
	// count as shared. Fewer may result from one user's edits and retries.
	minSharedBranches = 4
)

// PrefixHashes holds the chained block hashes of a sequence, for routing.
type PrefixHashes struct {
	blockKeys  []uint64 // the truncated hash of each full block
	lastHash   kvstore.BlockHash
	tailTokens []int32 // the tokens after the last full block
	// sharedCountPlusOne caches the result of countSharedBlocks. 0 means not yet computed.
	sharedCountPlusOne int
}

// NewPrefixHashes returns the hashes of prompt, chained from root.
func NewPrefixHashes(root kvstore.BlockHash, prompt []int32) *PrefixHashes {
	hashes := &PrefixHashes{lastHash: root, blockKeys: make([]uint64, 0, len(prompt)/indexBlockSize+1), tailTokens: make([]int32, 0, indexBlockSize)}
	hashes.Extend(prompt)
	return hashes
}

// NewRoutingKeyHashes returns the hashes of an [engine.ForwardRequest]'s routing key.
func NewRoutingKeyHashes(root kvstore.BlockHash, routingKey []byte) *PrefixHashes {
	words := make([]int32, len(routingKey)/engine.RoutingKeyBytesPerToken)
	_, _ = binary.Decode(routingKey, binary.LittleEndian, words) // routingKey is long enough.
	return NewPrefixHashes(root, words)
}

// Len is the number of tokens in p.
func (p *PrefixHashes) Len() int { return len(p.blockKeys)*indexBlockSize + len(p.tailTokens) }

// Extend appends tokens.
func (p *PrefixHashes) Extend(tokens []int32) {
	for _, token := range tokens {
		if p.tailTokens = append(p.tailTokens, token); len(p.tailTokens) == indexBlockSize {
			p.lastHash, p.tailTokens = p.lastHash.ComputeNext(p.tailTokens), p.tailTokens[:0]
			p.blockKeys = append(p.blockKeys, truncateHash(p.lastHash))
		}
	}
}

// getBlockKey returns the key of the prefix that ends with block blockIndex, which may be the partial last block.
func (p *PrefixHashes) getBlockKey(blockIndex int) uint64 {
	if blockIndex < len(p.blockKeys) {
		return p.blockKeys[blockIndex]
	}
	return truncateHash(p.lastHash.ComputeNext(p.tailTokens))
}

// truncateHash returns the first 64 bits of hash. A collision only makes a routing decision suboptimal.
func truncateHash(hash kvstore.BlockHash) uint64 { return binary.LittleEndian.Uint64(hash[:]) }

// countCachedBlocks estimates the number of leading blocks of hashes in m's pages.
func (m *memberState) countCachedBlocks(hashes *PrefixHashes) int {
	return sort.Search(len(hashes.blockKeys), func(i int) bool {
		_, ok := m.cachedBlocks.get(hashes.blockKeys[i])
		return !ok
	})
}

// recordCachedBlocks inserts in reverse order, so that no block is evicted before its
// successors. The index retains about as many blocks as fit in the worker's pages.
func (m *memberState) recordCachedBlocks(hashes *PrefixHashes) {
	generationSize := min(max(m.report.Status.Pages*m.report.BlockSize/indexBlockSize, 1), maxIndexEntries)
	for _, blockKey := range slices.Backward(hashes.blockKeys) {
		m.cachedBlocks.put(blockKey, struct{}{}, generationSize)
	}
}

// A sharedPrefixIndex detects prefixes that many sequences share. For each recent block it
// stores 16-bit tags of its first minSharedBranches distinct successors; 0 is a free entry.
type sharedPrefixIndex struct {
	successors boundedMap[[minSharedBranches]uint16]
}

// countSharedBlocks returns the number of leading shared blocks of hashes. Only the first call for hashes updates s.
func (s *sharedPrefixIndex) countSharedBlocks(hashes *PrefixHashes) int {
	if hashes.sharedCountPlusOne > 0 {
		return hashes.sharedCountPlusOne - 1
	}
	hashes.sharedCountPlusOne = 1
	for i, blockKey := range hashes.blockKeys {
		branches, _ := s.successors.get(blockKey)
		if freeIndex := slices.Index(branches[:], 0); freeIndex >= 0 && i+1 < len(hashes.blockKeys) {
			if branch := uint16(hashes.blockKeys[i+1]) | 1; !slices.Contains(branches[:], branch) {
				branches[freeIndex] = branch
			}
		}
		s.successors.put(blockKey, branches, maxIndexEntries)
		if branches[minSharedBranches-1] != 0 {
			hashes.sharedCountPlusOne = i + 2
		}
	}
	return hashes.sharedCountPlusOne - 1
}

// A boundedMap evicts by generation. It holds at least the last generationSize keys
// inserted, and at most twice as many. The zero value is empty.
type boundedMap[V any] struct{ current, previous map[uint64]V }

func (m *boundedMap[V]) get(key uint64) (V, bool) {
	value, ok := m.current[key]
	if !ok {
		value, ok = m.previous[key]
	}
	return value, ok
}

func (m *boundedMap[V]) put(key uint64, value V, generationSize int) {
	if len(m.current) >= generationSize {
		clear(m.previous) // Reusing it is cheaper than growing a new map.
		m.current, m.previous = m.previous, m.current
	}
	if m.current == nil {
		m.current = map[uint64]V{}
	}
	m.current[key] = value
}
