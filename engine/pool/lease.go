package pool

import (
	"context"
	"slices"

	"kvrelay/engine"
)

// A Selector holds the criteria for a sequence's worker.
type Selector struct {
	Role         engine.Role
	PrefixHashes *PrefixHashes
	// MinContextLen is the worker's minimum context length, in tokens.
	MinContextLen int
	// MaxLen is the length that the sequence may reach. A drain moves it only to a worker
	// that fits as much of that as the selected one.
	MaxLen int
	// Fingerprint, if not nil, must equal the worker's.
	Fingerprint *engine.Fingerprint
	// HandOffTo, if not nil, is the lease whose worker must be able to load the selected worker's blocks from the store.
	HandOffTo *Lease
	// Excluded holds earlier leases, whose workers do not match unless they have restarted.
	Excluded []*Lease
	// AllowUnhealthy also matches failing workers and, if Fingerprint is set,
	// drained, leaving and draining ones.
	AllowUnhealthy bool
	// TenantID is the [engine.Share.TenantID] that holds the lease's fallback slot.
	TenantID uint64
}

func (s *Selector) matches(candidate *memberState) bool {
	isShuttingDown := candidate.health == Drained || candidate.health == Leaving || candidate.health == Draining
	return (candidate.health == Healthy || s.AllowUnhealthy && (candidate.health == Failing || isShuttingDown && s.Fingerprint != nil)) &&
		candidate.report.ContextLen >= s.MinContextLen &&
		(s.Fingerprint == nil || *s.Fingerprint == candidate.report.Fingerprint) &&
		(s.HandOffTo == nil || candidate.report.Store == engine.StoreUp && candidate.report.Namespace == s.HandOffTo.Namespace) &&
		!slices.ContainsFunc(s.Excluded, func(excluded *Lease) bool {
			return excluded.member == candidate && excluded.Instance == candidate.report.Instance
		})
}

// A Lease assigns one sequence to a worker. One goroutine uses it at a time.
type Lease struct {
	Name    string
	Role    engine.Role // the worker's, which may be [Both]
	Session Session
	engine.Report
	FingerprintID string
	// CachedTokenCount estimates the number of the sequence's leading tokens in the worker's pages.
	CachedTokenCount int

	pool            *Pool
	member          *memberState
	requestedRole   engine.Role
	minContextLen   int
	tenantID        uint64
	ctx             context.Context
	cancel          context.CancelCauseFunc
	hasFallbackSlot bool
}

// AcquireLease returns a lease on the highest-scoring worker that matches selector, or nil if none matches.
func (p *Pool) AcquireLease(ctx context.Context, selector Selector) *Lease {
	p.mu.Lock()
	defer p.mu.Unlock()
	candidates := make([]*memberState, 0, len(p.members))
	for _, candidate := range p.members {
		if servesRole(candidate.role, selector.Role) {
			if p.refreshMember(candidate); selector.matches(candidate) {
				candidates = append(candidates, candidate)
			}
		}
	}
	if len(candidates) == 0 {
		return nil
	}
	selected := selectWorker(candidates, selector.PrefixHashes, p.sharedPrefixes.countSharedBlocks(selector.PrefixHashes))
	lease := &Lease{
		Name: selected.name, Role: selected.role, Session: selected.session, Report: selected.report, FingerprintID: selected.fingerprintID,
		pool: p, member: selected, requestedRole: selector.Role, tenantID: selector.TenantID,
		minContextLen: max(selector.MinContextLen, min(selector.MaxLen, selected.report.ContextLen)),
	}
	lease.CachedTokenCount = selected.countCachedBlocks(selector.PrefixHashes) * indexBlockSize / lease.BlockSize * lease.BlockSize
	lease.ctx, lease.cancel = context.WithCancelCause(ctx)
	selected.leases[lease] = struct{}{}
	return lease
}

// Context returns the context for the lease's stage. If the pool cancels it, its cause is an
// [engine.ErrLost] or an [engine.ErrStopped].
func (l *Lease) Context() context.Context { return l.ctx }

// IsStale reports whether l's context is done, or its worker has become unavailable or restarted.
func (l *Lease) IsStale() bool {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.pool.refreshMember(l.member)
	return l.ctx.Err() != nil || l.member.reportErr != nil || l.member.report.Instance != l.Instance
}

// RecordCachedPrefix records that the worker's pages now hold the blocks of hashes.
func (l *Lease) RecordCachedPrefix(hashes *PrefixHashes) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if l.member.report.Instance == l.Instance {
		l.member.recordCachedBlocks(hashes)
	}
}

// AcquireFallbackSlot acquires one of the worker's slots for computing a prompt without
// a prefill worker, and reports whether it succeeded. With shouldWait, it waits only while
// the lease's tenant holds another slot, and fails only when the lease's context is done.
func (l *Lease) AcquireFallbackSlot(shouldWait bool) bool {
	l.hasFallbackSlot = l.hasFallbackSlot || l.member.fallbackSlots.acquire(l.ctx, l.tenantID, shouldWait)
	return l.hasFallbackSlot
}

// ReleaseFallbackSlot releases the slot from [Lease.AcquireFallbackSlot], if l holds one.
func (l *Lease) ReleaseFallbackSlot() {
	if l.hasFallbackSlot {
		l.hasFallbackSlot = false
		l.member.fallbackSlots.release(l.tenantID)
	}
}

// IsFallbackSlotInUse reports whether any lease holds a fallback slot of l's worker.
func (l *Lease) IsFallbackSlotInUse() bool { return l.member.fallbackSlots.isInUse() }

// RecordResult updates the worker's circuit breaker with a stage's error. Do not call
// it for a stage that the caller cancelled, which is neither a success nor a failure.
func (l *Lease) RecordResult(err error) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.pool.recordResult(l.member, engine.GetRequestID(l.ctx), err)
}

// Release cancels l's context and removes l from the worker's load. It is idempotent.
func (l *Lease) Release() {
	l.cancel(nil)
	l.ReleaseFallbackSlot()
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	delete(l.member.leases, l)
	l.member.idleTime = 0
}
