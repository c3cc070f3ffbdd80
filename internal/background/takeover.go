package background

import (
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/inference"
)

const (
	scanInterval = 500 * time.Millisecond
	// retryDelay is how long a gateway leaves a response that it has given up to the other gateways.
	retryDelay = 2 * time.Second
	// takeoverTimeout is how long gateways may decline a response before one of them fails it.
	takeoverTimeout = 30 * time.Second
)

// runScanLoop takes over the responses whose leases have expired.
func (m *Manager) runScanLoop() {
	for sleep(m.ctx, scanInterval) {
		m.deleteAbandonedLogs()
		for hasMore := true; hasMore; {
			hasMore = m.scanExpired()
		}
	}
}

// scanExpired reports whether it has rescheduled a full page of ended logs in the index, so that more may be due.
func (m *Manager) scanExpired() (hasMore bool) {
	if m.service.GetModels() == nil {
		return false
	}
	names, err := m.store.listExpired(m.ctx)
	m.recordStoreResult(err)
	isFullPage := len(names) == maxExpiredPerScan
	if names = m.selectTakeovers(names); len(names) == 0 {
		return false
	}
	for i, lease := range m.store.execute(m.ctx, newOperations(opAcquire, names)...) {
		switch lease.status {
		case statusRunning:
			m.metrics.takeovers.Inc()
			m.delayRetry(names[i])
			m.loops.Go(func() { m.takeOver(parseName(names[i]), lease) })
		case statusFinished, statusDeleted, statusMissing:
			hasMore = isFullPage
		default:
		}
	}
	return hasMore
}

// selectTakeovers returns those of names that this gateway should try to acquire now.
func (m *Manager) selectTakeovers(names []string) []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	maps.DeleteFunc(m.retryTimes, func(_ string, retryTime time.Time) bool { return !retryTime.After(now) })
	// After an outage all leases have expired, and their owners need time to renew them.
	if m.isDraining || now.Sub(m.lastStoreErrorTime) < leaseDuration {
		return nil
	}
	names = slices.DeleteFunc(names, func(name string) bool { return m.runs[name] != nil || !m.retryTimes[name].IsZero() })
	rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	return names
}

func (m *Manager) delayRetry(name string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.retryTimes[name] = time.Now().Add(retryDelay)
}

// takeOver runs the response with key, whose lease this gateway has acquired.
func (m *Manager) takeOver(key Key, lease result) {
	log := m.newOwnedLog(key, lease.fence)
	if err := log.load(m.ctx, m.store, lease.length); err != nil {
		log.memory.Close()
		m.handleUnreadableLog(log, lease, err)
		return
	}
	snapshot, err := log.entries[requestIndex].decodeSnapshot()
	isFinal := log.entries[len(log.entries)-1].isFinal()
	// The log does not store the creating request's id, so workers get the response's.
	r := m.addRun(engine.WithRequestID(m.ctx, log.key.ID), log, err == nil && snapshot.Forwarded != nil)
	if r == nil {
		return
	}
	defer m.removeRun(r)
	r.declinedFor = lease.declinedFor
	switch {
	case isFinal: // The former owner did not live to save the result.
		m.endRun(r, nil, nil)
	case err != nil:
		m.endRun(r, nil, err)
	default:
		req, err := m.resumeGeneration(r, snapshot)
		m.endRun(r, req, err)
	}
}

// resumeGeneration returns the request if it was admitted.
func (m *Manager) resumeGeneration(r *run, snapshot *inference.Snapshot) (_ *inference.Request, err error) {
	defer inference.RecoverToError(&err)
	caller, ok := m.findCaller(r.key.Tenant)
	if !ok {
		return nil, errUnknownTenant
	}
	storedEntryCount := len(r.getEntries())
	history, err := decodeHistory(r.getEntries()[initialBatchIndex:])
	if err != nil {
		return nil, err
	}
	journal := &inference.Journal{TokenIDs: history.tokenIDs}
	if history.stateJSON != nil {
		if err := decodeJSON(history.stateJSON, &journal.State); err != nil {
			return nil, err
		}
	}
	r.tokenCount = len(journal.TokenIDs)
	req, err := m.service.Resume(caller, snapshot, journal)
	if err != nil {
		return nil, err
	}
	encoder, err := m.newRecordingEncoder(r.ownedLog, req, history.events)
	if err != nil {
		m.releaseAdmission(req)
		return nil, err
	}
	encoder.journal = journal
	if err = m.generateEvents(r, req, encoder); len(r.getEntries()) > storedEntryCount {
		r.declinedFor = 0
	}
	return req, err
}

// handleUnreadableLog gives up the lease of a log that failed to load with cause, or fails its response.
func (m *Manager) handleUnreadableLog(log *ownedLog, lease result, cause error) {
	outcome, op := outcomeFailed, operation{kind: opDelete, name: log.name, fence: log.fence}
	switch {
	case errors.Is(cause, errFenced):
		return
	case isTransient(cause):
		outcome, op.kind = outcomeReleased, opRelease
	case canSucceedElsewhere(cause) && lease.declinedFor < takeoverTimeout:
		outcome, op.kind = outcomeDeclined, opDecline
	case m.archive.SaveFailure(m.ctx, log.key, toClientError(cause)) != nil:
		return
	}
	m.store.execute(m.ctx, op) // If it fails, the lease expires and the next owner repeats this.
	m.recordRun(log, nil, outcome, cause)
}
