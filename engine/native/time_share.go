package native

import (
	"slices"
	"sync"
	"time"

	"kvrelay/engine/native/paged"
)

// shareIdleTimeout is how long a share counts as active after its last pass. It covers the gap
// between an engine's steps: otherwise the other share would always start a pass in that gap.
const shareIdleTimeout = 2 * time.Millisecond

// A TimeScheduler divides the time of one thread pool equally between its active shares, by
// start-time fair queueing. The pool alone alternates passes, which limits a small model to one
// token per pass of a large one. The zero value is ready to use. It is safe for concurrent use.
type TimeScheduler struct {
	mu          sync.Mutex
	shares      []*TimeShare
	virtualTime time.Duration // the largest usedTime with which a pass has started
	hasChanged  sync.Cond     // a share's usedTime has increased, or it has become inactive
}

// A TimeShare accounts for the passes of all executors of one model.
type TimeShare struct {
	scheduler *TimeScheduler
	usedTime  time.Duration
	passCount int // waiting or running
	isActive  bool
	idleTimer *time.Timer
}

// AddShare returns a new share, which is inactive until its first pass.
func (s *TimeScheduler) AddShare() *TimeShare {
	share := &TimeShare{scheduler: s}
	share.idleTimer = time.AfterFunc(shareIdleTimeout, share.deactivateIfIdle)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasChanged.L, s.shares = &s.mu, append(s.shares, share)
	return share
}

// WrapExecutor returns executor with its passes charged to s.
func (s *TimeShare) WrapExecutor(executor Executor) Executor { return timeSharedExecutor{executor, s} }

// startPass blocks while an active share has used less time than s.
func (s *TimeShare) startPass() (hasWaited bool) {
	scheduler := s.scheduler
	scheduler.mu.Lock()
	defer scheduler.mu.Unlock()
	if !s.isActive {
		s.isActive, s.usedTime = true, max(s.usedTime, scheduler.virtualTime) // Idle time earns no credit.
	}
	s.passCount++
	for slices.ContainsFunc(scheduler.shares, func(other *TimeShare) bool { return other.isActive && other.usedTime < s.usedTime }) {
		hasWaited = true
		scheduler.hasChanged.Wait()
	}
	scheduler.virtualTime = max(scheduler.virtualTime, s.usedTime)
	return hasWaited
}

func (s *TimeShare) finishPass(duration time.Duration) {
	s.scheduler.mu.Lock()
	defer s.scheduler.mu.Unlock()
	s.usedTime, s.passCount = s.usedTime+duration, s.passCount-1
	s.idleTimer.Reset(shareIdleTimeout)
	s.scheduler.hasChanged.Broadcast()
}

func (s *TimeShare) deactivateIfIdle() {
	s.scheduler.mu.Lock()
	defer s.scheduler.mu.Unlock()
	s.isActive = s.passCount > 0
	s.scheduler.hasChanged.Broadcast()
}

type timeSharedExecutor struct {
	Executor
	share *TimeShare
}

func (e timeSharedExecutor) Forward(cache *paged.Cache, chunks []paged.Chunk, sink paged.Sink) paged.PassStats {
	hasWaited := e.share.startPass()
	stats := e.Executor.Forward(cache, chunks, sink)
	e.share.finishPass(stats.Duration)
	stats.HasWaited = stats.HasWaited || hasWaited
	return stats
}
