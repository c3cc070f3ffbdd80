package web

import (
	"slices"
	"sync"
)

// A liveTrace is a trace that its sequence may still update. It accumulates token
// counts for the history, so that sequences do not contend for Recorder.mu on every token.
//
// Only the sequence's goroutine writes trace, holding either mu or Recorder.mu. Other
// goroutines hold both to read it, and acquire Recorder.mu first.
type liveTrace struct {
	trace
	request *liveRequest

	mu            sync.Mutex
	pendingCounts []pendingTokenCount // guarded by mu; oldest first, at most bucketCount
}

// A pendingTokenCount counts tokens that have not yet been added to the history.
type pendingTokenCount struct{ bucketIndex, tokenCount int }

// accumulateToken records a token in the trace and in pendingCounts.
func (t *liveTrace) accumulateToken(now milliseconds) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recordToken(now)
	bucketIndex := getBucketIndex(now)
	if lastIndex := len(t.pendingCounts) - 1; lastIndex >= 0 && t.pendingCounts[lastIndex].bucketIndex == bucketIndex {
		t.pendingCounts[lastIndex].tokenCount++
		return
	}
	if len(t.pendingCounts) == bucketCount { // The oldest count's bucket has expired.
		t.pendingCounts = slices.Delete(t.pendingCounts, 0, 1)
	}
	t.pendingCounts = append(t.pendingCounts, pendingTokenCount{bucketIndex, 1})
}

// flushTokenCounts moves pendingCounts to target. The caller must hold Recorder.mu.
func (t *liveTrace) flushTokenCounts(target *history) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, pending := range t.pendingCounts {
		target.addCompletionTokens(pending.bucketIndex, pending.tokenCount)
	}
	t.pendingCounts = t.pendingCounts[:0]
}

// copyTrace returns a deep copy of the trace. The caller must hold Recorder.mu.
func (t *liveTrace) copyTrace() trace {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.clone()
}

// copyUsage returns [trace.getUsage]. The caller must hold Recorder.mu.
func (t *liveTrace) copyUsage() tokenUsage {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.getUsage()
}
