package threadpool

import (
	"sync"
	"sync/atomic"
	"time"
)

// spinDuration covers the idle intervals within a step and between two steps. Waking a blocked thread
// takes about a quarter of it.
const spinDuration = 200 * time.Microsecond

// A conditionSignal lets goroutines wait for a condition on atomic variables.
type conditionSignal struct {
	cond         sync.Cond
	blockedCount atomic.Int32
}

func (s *conditionSignal) init() { s.cond.L = new(sync.Mutex) }

// waitUntil spins, then blocks, until isReady returns true. The goroutine that makes it true must call notifyAll.
func (s *conditionSignal) waitUntil(isReady func() bool) {
	if isReady() {
		return
	}
	for start := time.Now(); time.Since(start) < spinDuration; {
		if isReady() {
			return
		}
	}
	s.cond.L.Lock()
	defer s.cond.L.Unlock()
	s.blockedCount.Add(1)
	defer s.blockedCount.Add(-1)
	for !isReady() {
		s.cond.Wait()
	}
}

func (s *conditionSignal) notifyAll() {
	if s.blockedCount.Load() > 0 {
		s.cond.L.Lock()
		defer s.cond.L.Unlock()
		s.cond.Broadcast()
	}
}
