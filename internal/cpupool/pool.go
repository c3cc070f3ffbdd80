// Package cpupool bounds the CPU work that prepares requests: decoding, rendering,
// tokenizing and grammar compilation.
//
// The pool has no goroutines. A request's own goroutine acquires a slot, so work that
// finds a free slot costs one mutex. Short and long work have separate slots, and no
// tenant can hold all slots of either class. A released slot goes to the waiting tenant
// that has held slots for the least time, divided by its weight.
package cpupool

import (
	"container/list"
	"context"
	"sync"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/socket"
)

// A Class selects a set of slots by the worst-case duration of the work.
type Class uint8

// The classes.
const (
	Short Class = iota // at most tens of milliseconds
	Long
)

// A Pool is safe for concurrent use.
type Pool struct{ classes [2]slotSet }

// New returns a Pool with these slot counts, each raised to at least 2.
func New(shortSlotCount, longSlotCount int) *Pool {
	newSlotSet := func(slotCount int) slotSet {
		return slotSet{slotCount: max(2, slotCount), tenants: map[uint64]*tenantState{}}
	}
	return &Pool{[...]slotSet{Short: newSlotSet(shortSlotCount), Long: newSlotSet(longSlotCount)}}
}

type slotSet struct {
	mu                   sync.Mutex
	slotCount, usedCount int
	tenants              map[uint64]*tenantState // those that hold or await a slot
	// virtualTime is that of the tenant that last acquired a slot. A new tenant starts there, so idle time earns no credit.
	virtualTime time.Duration
}

type tenantState struct {
	usedCount   int
	virtualTime time.Duration
	waiters     list.List // of chan struct{}, each closed when it is given a slot
}

func (s *slotSet) hasSlotFor(tenant *tenantState) bool {
	return s.usedCount < s.slotCount && tenant.usedCount < s.slotCount-1
}

func (s *slotSet) assignSlot(tenant *tenantState) {
	s.usedCount++
	tenant.usedCount++
	s.virtualTime = max(s.virtualTime, tenant.virtualTime)
}

func (s *slotSet) acquireSlot(ctx context.Context, tenantID uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	tenant := s.tenants[tenantID]
	if tenant == nil {
		tenant = &tenantState{virtualTime: s.virtualTime}
		s.tenants[tenantID] = tenant
	}
	if s.hasSlotFor(tenant) {
		s.assignSlot(tenant)
		return nil
	}
	assigned := make(chan struct{})
	waiter := tenant.waiters.PushBack(assigned)
	s.mu.Unlock()
	select {
	case <-assigned:
	case <-ctx.Done():
	}
	s.mu.Lock()
	select {
	case <-assigned:
		return nil
	default:
		tenant.waiters.Remove(waiter)
		s.deleteIfIdle(tenantID)
		return context.Cause(ctx)
	}
}

func (s *slotSet) releaseSlot(tenantID uint64, cost time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	tenant := s.tenants[tenantID]
	s.usedCount--
	tenant.usedCount--
	tenant.virtualTime += cost
	s.deleteIfIdle(tenantID)

	var next *tenantState
	for _, candidate := range s.tenants {
		if candidate.waiters.Len() > 0 && s.hasSlotFor(candidate) && (next == nil || candidate.virtualTime < next.virtualTime) {
			next = candidate
		}
	}
	if next != nil {
		s.assignSlot(next)
		close(next.waiters.Remove(next.waiters.Front()).(chan struct{}))
	}
}

func (s *slotSet) deleteIfIdle(tenantID uint64) {
	if tenant := s.tenants[tenantID]; tenant.usedCount == 0 && tenant.waiters.Len() == 0 {
		delete(s.tenants, tenantID)
	}
}

// A Job is the work of one request, and holds at most one slot. It is not safe for
// concurrent use, except for ReleaseSlot while it holds none. A nil Job is not bounded.
type Job struct {
	pool  *Pool
	ctx   context.Context
	share engine.Share

	heldSet    *slotSet // nil if it holds no slot
	acquiredAt time.Time
}

// NewJob returns a job that holds no slot, and whose work must stop when ctx ends.
func (p *Pool) NewJob(ctx context.Context, share engine.Share) *Job {
	return &Job{pool: p, ctx: ctx, share: share}
}

// Context returns the context that ends the job's work.
func (j *Job) Context() context.Context {
	if j == nil {
		return context.Background()
	}
	return j.ctx
}

// AcquireSlot releases any slot that j holds, and waits for one of class.
// If the job's context has ended, it returns the cause, and j holds no slot.
func (j *Job) AcquireSlot(class Class) error {
	if j == nil {
		return nil
	}
	j.ReleaseSlot()
	set := &j.pool.classes[class]
	if err := set.acquireSlot(j.ctx, j.share.TenantID); err != nil {
		return err
	}
	if class == Long {
		socket.EnablePreemption()
	}
	j.heldSet, j.acquiredAt = set, time.Now()
	err := context.Cause(j.ctx)
	if err != nil {
		j.ReleaseSlot()
	}
	return err
}

// ReleaseSlot releases the slot that j holds, if any. It must precede every wait for I/O.
func (j *Job) ReleaseSlot() {
	if j != nil && j.heldSet != nil {
		j.heldSet.releaseSlot(j.share.TenantID, time.Since(j.acquiredAt)/time.Duration(j.share.GetWeight()))
		j.heldSet = nil
	}
}
