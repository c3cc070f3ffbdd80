package grammar

import (
	"context"
	"crypto/sha256"
	"slices"
	"unsafe"
)

// A Matcher tracks the parse state of one sequence. Its results depend only on the grammar, the
// vocabulary and the accepted text.
type Matcher struct {
	// CacheScope selects the cached masks that the matcher shares. The result of
	// [Matcher.TryGetAllowedTokens] reveals which states other matchers of that scope have reached.
	CacheScope uint64

	vocabulary    *Vocabulary
	tokenIndex    *tokenIndex
	grammarDigest digest
	stepper
	stacks, spareStacks []*parseStack
}

type digest [sha256.Size]byte

type maskKey struct {
	grammarDigest digest
	cacheScope    uint64
	stacksHash    uint64
}

// EstimateGraphBytes returns an upper bound on the memory that a matcher's decoded copy of compiled takes.
func EstimateGraphBytes(compiled []byte) int {
	const minNodeBytes = 5
	return computeGraphBytes(min(len(compiled)/minNodeBytes, maxNodes)+charNodeCapacity, compiled)
}

func computeGraphBytes(nodeCount int, compiled []byte) int {
	const maxExpansionFactor = 8 // upper bound on the bytes of children, text and numberSet per compiled byte
	return nodeCount*int(unsafe.Sizeof(node{})) + maxExpansionFactor*len(compiled)
}

// NewMatcher returns a matcher in the start state of the compiled grammar, which may be untrusted input.
func (v *Vocabulary) NewMatcher(compiled []byte) (*Matcher, error) {
	key := digest(sha256.Sum256(compiled))
	decoded, ok := v.graphCache.get(key)
	if !ok {
		var err error
		if decoded, err = decodeGraph(context.Background(), compiled); err != nil {
			return nil, err
		}
		v.graphCache.put(key, decoded, computeGraphBytes(len(decoded), compiled))
	}
	m := &Matcher{vocabulary: v, tokenIndex: v.getIndex(), grammarDigest: key, graph: decoded, seed: v.seed}
	m.stacks = []*parseStack{m.pushFrame(frame{}, nil)}
	return m, nil
}

// AcceptToken consumes the token id. If the grammar does not allow it, it returns false and leaves m unchanged.
func (m *Matcher) AcceptToken(id int32) bool {
	return m.acceptToken(id, 0)
}

// quickCost is the work after which the Try methods give up: about a millisecond.
const quickCost = 1 << 17

// TryAcceptToken is like AcceptToken, but takes little time. If that does not suffice, it also
// returns false. The result is the same on every engine.
func (m *Matcher) TryAcceptToken(id int32) bool {
	return m.acceptToken(id, quickCost)
}

func (m *Matcher) acceptToken(id int32, abortCost int) bool {
	if id < 0 || int(id) >= len(m.tokenIndex.texts) || len(m.tokenIndex.texts[id]) == 0 {
		return false
	}
	m.cost, m.abortCost = 0, abortCost
	stacks := m.consumeText(append(m.spareStacks[:0], m.stacks...), m.tokenIndex.texts[id])
	isAborted := m.isAborted()
	if m.abortCost = 0; isAborted || len(stacks) == 0 {
		return false
	}
	m.stacks, m.spareStacks = stacks, m.stacks
	return true
}

// IsAccepting reports whether the accepted text is a complete match of the grammar.
func (m *Matcher) IsAccepting() bool { return m.graph.isAccepting(m.stacks) }

// IsDone reports whether the accepted text is a complete match that cannot be extended.
func (m *Matcher) IsDone() bool { return m.IsAccepting() && m.computeNextBytes(1) == byteSet{} }

// computeNextBytes returns a subset of the allowed next bytes, which is empty only if no byte is
// allowed. It stops after maxInspectedStacks stacks once the subset is non-empty.
func (m *Matcher) computeNextBytes(maxInspectedStacks int) (nextBytes byteSet) {
	for i, stack := range m.stacks {
		if i >= maxInspectedStacks && nextBytes != (byteSet{}) {
			break
		}
		for top := range m.graph.iterateActiveFrames(stack) {
			if top != nil {
				frameBytes := m.graph.computeNextBytes(top.frame)
				nextBytes.addAll(&frameBytes)
			}
		}
	}
	return nextBytes
}

// GetAllowedTokens returns the mask of allowed next tokens. The caller must not modify it.
func (m *Matcher) GetAllowedTokens() Mask { return m.getMask(0) }

// TryGetAllowedTokens is like GetAllowedTokens, but returns nil if the mask is not cached and takes
// more than a little time to compute.
func (m *Matcher) TryGetAllowedTokens() Mask { return m.getMask(quickCost) }

func (m *Matcher) getMask(abortCost int) Mask {
	key := maskKey{m.grammarDigest, m.CacheScope, m.hashStacks(m.stacks)}
	mask, ok := m.vocabulary.maskCache.get(key)
	if !ok {
		if mask = m.computeMask(abortCost); mask != nil {
			m.vocabulary.maskCache.put(key, mask, 8*cap(mask))
		}
	}
	return mask
}

// computeMask returns nil if the cost exceeds abortCost, unless that is 0.
func (m *Matcher) computeMask(abortCost int) Mask {
	index := m.tokenIndex
	remainingChars, isInString := m.graph.getRemainingStringChars(m.stacks)
	mask, tokens := slices.Clone(index.plainMasks[min(remainingChars, len(index.plainMasks)-1)]), index.fullTrie
	if isInString {
		tokens = index.nonPlainTrie
	}
	walker, _ := m.vocabulary.walkerPool.Get().(*trieWalker)
	defer m.vocabulary.walkerPool.Put(walker)
	walker.stepper = stepper{graph: m.graph, seed: m.seed, abortCost: abortCost}
	if walker.walkTrie(tokens, m.stacks, mask) {
		return mask
	}
	if walker.isAborted() {
		return nil
	}
	// The walk exceeded maskBudget because the grammar is too ambiguous. Add single-byte tokens, which
	// suffice to complete a match.
	nextBytes := m.computeNextBytes(64)
	for i := int32(0); int(i) < len(index.fullTrie); i = index.fullTrie[i].subtreeEnd {
		if entry := index.fullTrie[i]; entry.tokenID >= 0 && nextBytes.contains(entry.label) {
			mask.add(entry.tokenID)
		}
	}
	if nextBytes.contains(specialTokenMarker) {
		m.addSpecialTokens(mask)
	}
	return mask
}

// addSpecialTokens adds the special tokens that the grammar allows next to mask.
func (m *Matcher) addSpecialTokens(mask Mask) {
	for _, stack := range m.consumeByte(m.stacks, specialTokenMarker) {
		if stack == nil {
			continue
		}
		if id, ok := decodeSpecialToken(m.graph[stack.nodeIndex].text); ok && m.tokenIndex.isSpecial(id) {
			mask.add(id)
		}
	}
}

// getRemainingStringChars returns the maximum number of characters that may follow, if every stack is
// at a character boundary in a JSON string.
func (g graph) getRemainingStringChars(stacks []*parseStack) (remainingChars int, isInString bool) {
	for _, stack := range stacks {
		if stack == nil || !g.isStringContent(stack.nodeIndex) {
			return 0, false
		}
		remainingChars = max(remainingChars, int(g[stack.nodeIndex].maxCount-stack.progress))
	}
	return remainingChars, true
}
