package pool

import (
	"maps"
	"sync"
	"time"
)

// drainRetention is how long an address stays drained after it has left all pools. A pod
// leaves DNS while it restarts, and a later pod may get the address of a deleted one.
const drainRetention = 10 * time.Minute

// A WorkerKey identifies a worker across pools. It is comparable.
type WorkerKey struct {
	address     string
	localMember *memberState // for a worker in this process, which has no address
}

func (m *memberState) getKey() WorkerKey {
	if m.endpoint.URL == nil {
		return WorkerKey{localMember: m}
	}
	return WorkerKey{address: m.endpoint.Address}
}

// A DrainSet holds the workers that an operator has drained. The pools of a gateway share one, so
// that the state outlives a member and a pool. The zero value is empty. It is safe for concurrent use.
type DrainSet struct {
	mu            sync.Mutex
	lastSeenTimes map[WorkerKey]time.Time // when each was last a member of a pool
}

// SetDrained adds key to s, or removes it. That applies from the next selection of a worker.
func (s *DrainSet) SetDrained(key WorkerKey, isDrained bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !isDrained {
		delete(s.lastSeenTimes, key)
		return
	}
	if s.lastSeenTimes == nil {
		s.lastSeenTimes = map[WorkerKey]time.Time{}
	}
	s.lastSeenTimes[key] = time.Now()
}

// refreshKey reports whether s contains key, which is a member's, and restarts its retention.
func (s *DrainSet) refreshKey(key WorkerKey) (isDrained bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, isDrained = s.lastSeenTimes[key]; isDrained {
		s.lastSeenTimes[key] = time.Now()
	}
	return isDrained
}

// removeExpiredKeys must be called before an endpoint becomes a member.
func (s *DrainSet) removeExpiredKeys() {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.lastSeenTimes, func(_ WorkerKey, lastSeenTime time.Time) bool { return time.Since(lastSeenTime) > drainRetention })
}
