package pool

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
)

// Health is a worker's state as observed by one gateway.
type Health string

// The health states. If several apply, the one listed last takes precedence.
const (
	Healthy  Health = "healthy"
	Failing  Health = "failing"  // circuit breaker open
	Drained  Health = "drained"  // taken out of service by an operator
	Leaving  Health = "leaving"  // removed from the targets
	Draining Health = "draining" // shutting down
	Stuck    Health = "stuck"    // has sequences, but made no progress for StallTimeout
	Down     Health = "down"     // unreachable or unresponsive
	Refused  Health = "refused"  // unusable until a setting changes
)

// IsInService reports whether a worker in this state may receive new sequences.
func (h Health) IsInService() bool { return h == Healthy || h == Failing }

const (
	checkInterval = 250 * time.Millisecond
	// A worker's circuit breaker opens for breakerOpenDuration after breakerFailureThreshold consecutive failed stages.
	breakerFailureThreshold = 3
	breakerOpenDuration     = 5 * time.Second
	// startupLogDelay is how long a newly added worker may be down before that is logged.
	startupLogDelay = time.Second
)

// A memberState is the pool's state for one worker. The pool's mutex guards it.
type memberState struct {
	id        string // the same on every gateway
	hashSeed  uint64 // a hash of id
	name      string
	role      engine.Role
	endpoint  Endpoint
	worker    Worker
	isLeaving bool

	// refreshMember updates these fields.
	session   Session
	report    engine.Report
	health    Health
	reportErr error
	isDrained bool
	// contextLen is that of the latest accepted report, and 0 if the worker was refused since.
	contextLen    int
	fingerprintID string

	leases        map[*Lease]struct{}
	fallbackSlots fallbackSlots
	cachedBlocks  boundedMap[struct{}] // keys of the blocks estimated to be in the worker's pages

	consecutiveFailures int
	breakerOpenUntil    time.Time

	// These advance by checkInterval per check instead of by wall-clock time, so that
	// a gateway that was suspended does not time out its workers when it resumes.
	age, stalledTime, idleTime time.Duration // since it was added, last made progress, and last had a lease released
	loggedState                string
}

// isUnused reports whether no request of this gateway uses the worker. It waits a full
// checkInterval after a lease, because a request holds none between two of its sequences.
func (m *memberState) isUnused() bool { return len(m.leases) == 0 && m.idleTime > checkInterval }

// isIdle reports whether the worker runs no sequence of any gateway.
func (m *memberState) isIdle() bool {
	return m.isUnused() && (m.reportErr != nil || m.report.Status.Running+m.report.Status.Waiting == 0 && m.report.PeerSequenceCount <= 0)
}

// refreshMember updates member from its worker's latest report. It does no I/O, so every selection calls it.
func (p *Pool) refreshMember(member *memberState) {
	previousHealth := member.health
	session, report, err := member.worker.GetReport()
	if err == nil {
		if report.Instance != member.report.Instance {
			member.cachedBlocks, member.consecutiveFailures = boundedMap[struct{}]{}, 0
		}
		if report.Instance != member.report.Instance || report.Status.Progress != member.report.Status.Progress {
			member.stalledTime = 0
		}
		if member.fingerprintID == "" || report.Fingerprint != member.report.Fingerprint {
			member.fingerprintID = report.Fingerprint.ComputeID()
		}
		member.session, member.report, member.contextLen = session, report, report.ContextLen
		err = p.validateInfo(&report.Info)
	}
	member.isDrained = p.cfg.DrainSet.refreshKey(member.getKey())
	switch member.reportErr = err; {
	case errors.Is(err, engine.ErrMisconfigured):
		member.health, member.contextLen = Refused, 0
	case err != nil:
		member.health = Down
	case member.stalledTime >= p.cfg.StallTimeout:
		member.health = Stuck
	case report.IsDraining:
		member.health = Draining
	case member.isLeaving:
		member.health = Leaving
	case member.isDrained:
		member.health = Drained
	case member.consecutiveFailures >= breakerFailureThreshold && (len(member.leases) > 0 || time.Now().Before(member.breakerOpenUntil)):
		member.health = Failing // After breakerOpenUntil the breaker is half-open: one stage at a time, until one succeeds.
	default:
		member.health = Healthy
	}
	if previousHealth != member.health && (previousHealth == Healthy || member.health == Down && previousHealth != Refused) {
		p.remainingGracePeriod = gracePeriod
	}
}

func (p *Pool) validateInfo(info *engine.Info) (err error) {
	if info.BlockSize < 1 || info.ContextLen < 1 {
		err = fmt.Errorf("worker reports block size %d and context length %d; both must be positive", info.BlockSize, info.ContextLen)
	} else if p.cfg.ValidateFingerprint != nil {
		err = p.cfg.ValidateFingerprint(info.Fingerprint)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", engine.ErrMisconfigured, err)
	}
	return nil
}

// recordResult updates member's circuit breaker with a stage's error. Rejected requests
// and drains are not worker failures, and a lost worker is already down.
func (p *Pool) recordResult(member *memberState, requestID string, err error) {
	exemptErrors := []error{engine.ErrInvalid, engine.ErrBusy, engine.ErrStopped, engine.ErrUnsupported, engine.ErrLost}
	if err == nil {
		member.consecutiveFailures = 0
	} else if !slices.ContainsFunc(exemptErrors, func(exemptErr error) bool { return errors.Is(err, exemptErr) }) {
		member.consecutiveFailures++
		member.breakerOpenUntil = time.Now().Add(breakerOpenDuration)
		p.cfg.Log.Warn().Str("id", requestID).Str("worker", member.name).Err(err).Msg("a stage failed on a worker")
	}
}

// checkMembers runs every checkInterval. It updates health, revokes leases, and closes idle workers that are leaving or draining.
func (p *Pool) checkMembers() {
	var workersToClose []Worker
	p.mu.Lock()
	p.remainingGracePeriod = max(0, p.remainingGracePeriod-checkInterval)
	for _, member := range p.members {
		member.age, member.stalledTime, member.idleTime = member.age+checkInterval, member.stalledTime+checkInterval, member.idleTime+checkInterval
		if p.refreshMember(member); member.reportErr != nil || member.report.Status.Running+member.report.Status.Waiting == 0 {
			member.stalledTime = 0
		}
		p.logHealth(member)
	}
	for _, member := range p.members {
		p.revokeLeases(member)
	}
	p.members = slices.DeleteFunc(p.members, func(member *memberState) bool {
		if !member.isUnused() || member.endpoint.URL == nil {
			return false
		}
		if member.isLeaving || member.health == Draining {
			workersToClose = append(workersToClose, member.worker) // A draining worker exits only after its gateways disconnect.
		}
		if !member.isLeaving && member.health == Draining {
			member.worker = p.cfg.Connect(member.endpoint) // for the next instance at this endpoint
		}
		return member.isLeaving
	})
	p.mu.Unlock()
	for _, worker := range workersToClose {
		worker.Close()
	}
}

// revokeLeases cancels all leases of a stuck worker, and those of a draining worker that have a compatible replacement.
func (p *Pool) revokeLeases(member *memberState) {
	for lease := range member.leases {
		isReplacement := func(candidate *memberState) bool {
			return candidate.health == Healthy && servesRole(candidate.role, lease.requestedRole) &&
				candidate.report.Fingerprint == lease.Fingerprint && candidate.report.ContextLen >= lease.minContextLen
		}
		switch {
		case member.health == Stuck:
			lease.cancel(fmt.Errorf("%w: no progress for %v", engine.ErrLost, p.cfg.StallTimeout))
		case member.health == Draining && slices.ContainsFunc(p.members, isReplacement):
			lease.cancel(fmt.Errorf("%w: worker is draining", engine.ErrStopped))
		}
	}
}

// logHealth logs state changes. A down worker's error may differ on each reconnect, so only the first is logged.
func (p *Pool) logHealth(member *memberState) {
	state, level := string(member.health), zerolog.WarnLevel
	switch member.health {
	case Refused:
		state, level = member.reportErr.Error(), zerolog.ErrorLevel
	case Healthy, Drained, Leaving, Draining:
		level = zerolog.InfoLevel
	case Failing, Stuck, Down:
	}
	if state == member.loggedState || member.loggedState == "" && (member.health == Down && member.age < startupLogDelay || member.health == Healthy && member.endpoint.URL == nil) {
		return
	}
	member.loggedState = state
	p.cfg.Log.WithLevel(level).Str("worker", member.name).Str("address", member.endpoint.Address).Err(member.reportErr).Msg("a worker is " + string(member.health))
}
