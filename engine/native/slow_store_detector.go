package native

import (
	"sync"
	"time"
)

const (
	// slowLoadThreshold is the duration below which a load never counts as slow. It is
	// ten times the vLLM connector's. Here a load shares the CPUs with compute threads
	// that never yield, and its duration includes the lookup, so a short delay says little
	// about the store; and it is small beside a CPU prefill. A GPU computes thousands of
	// tokens in 1 s, so there this threshold would hide a store that multiplies the latency.
	slowLoadThreshold = time.Second
	// loadBackoff is how long loads are skipped after the store is found to be slow.
	loadBackoff = 10 * time.Second
)

// A slowStoreDetector detects a store that responds, but delivers blocks more slowly than the
// engine computes them. It is safe for concurrent use.
type slowStoreDetector struct {
	mu                     sync.Mutex
	minComputeTimePerToken time.Duration // 0 before the first forward pass
	firstSlowLoadEnd       time.Time     // zero if no load was slow since the last one that was faster than computing
	backoffEnd             time.Time
}

func (d *slowStoreDetector) recordCompute(tokenCount int, elapsed time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if timePerToken := elapsed / time.Duration(tokenCount); d.minComputeTimePerToken == 0 || timePerToken < d.minComputeTimePerToken {
		d.minComputeTimePerToken = timePerToken
	}
}

// recordLoad records a load of tokenCount tokens that began at start and has just ended. One
// latency spike delays all concurrent loads, so loads are disabled only if a slow load starts
// after firstSlowLoadEnd.
func (d *slowStoreDetector) recordLoad(tokenCount int, start time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch now := time.Now(); {
	case tokenCount == 0 || d.minComputeTimePerToken == 0: // no rate to compare; the store's circuit breaker handles outages
	case now.Sub(start) <= time.Duration(tokenCount)*d.minComputeTimePerToken:
		d.firstSlowLoadEnd = time.Time{}
	case now.Sub(start) < slowLoadThreshold:
	case d.firstSlowLoadEnd.IsZero():
		d.firstSlowLoadEnd = now
	case !start.Before(d.firstSlowLoadEnd):
		d.backoffEnd = now.Add(loadBackoff)
	}
}

func (d *slowStoreDetector) shouldLoad() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return !time.Now().Before(d.backoffEnd)
}
