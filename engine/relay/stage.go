package relay

import (
	"context"
	"errors"
	"fmt"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// errFingerprintMismatch ends a stage whose output would mix two models in one response.
var errFingerprintMismatch = errors.New("the request is pinned to another fingerprint")

// runStage runs the job's stage of role and releases lease. It returns only errors that are final.
func (r *jobRun) runStage(ctx context.Context, role engine.Role, lease *pool.Lease) error {
	defer lease.Release()
	if r.isFailoverPending {
		r.isFailoverPending = false
		r.Metrics.failovers.Inc()
		r.emitEvent(&engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{Failovers: 1}})
	}
	stage := engine.Stage{Role: role, Worker: lease.Name, FingerprintID: lease.FingerprintID}
	if r.emitEvent(&engine.Event{Kind: engine.EventStageStarted, Stage: stage}); r.isDone {
		return nil
	}

	var counters stageCounters
	endSpan := r.startStageSpan(ctx, role, lease, &counters)
	hasProgressed, err := r.forwardEvents(role, lease, &counters)
	r.route = r.job.GetRoute()
	endSpan(err)
	r.isStarted = r.isStarted || !errors.Is(err, engine.ErrBusy)
	if hasProgressed {
		r.retryState = retryState{}
	}
	switch {
	case err == nil:
		if hasProgressed {
			lease.RecordCachedPrefix(r.route.PrefixHashes)
			lease.RecordResult(nil)
		}
		r.isPrefilled, r.isHandOffPending = true, role == engine.Prefill
		r.isDone = r.isDone || role == engine.Decode || r.route.IsPaused
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case errors.Is(err, errFingerprintMismatch):
		return nil
	case errors.Is(err, engine.ErrDiverged):
		return fmt.Errorf("%s: %w", lease.Name, err)
	case errors.Is(err, ErrContextFull): // It does not count against the worker.
		return r.recordFailure(lease, err, hasProgressed)
	case lease.Context().Err() != nil:
		err = context.Cause(lease.Context())
	}
	lease.RecordResult(err)
	return r.recordFailure(lease, err, hasProgressed)
}

// forwardEvents emits a stage's events, and reports whether the stage produced output or completed.
func (r *jobRun) forwardEvents(role engine.Role, lease *pool.Lease, counters *stageCounters) (hasProgressed bool, _ error) {
	isPromptComputed := false
	for ev, err := range r.job.RunStage(role, lease) {
		if err != nil {
			return hasProgressed, err
		}
		switch ev.Kind {
		case engine.EventCounters, engine.EventBlockLookup:
			counters.addEvent(ev)
			if r.isStarted {
				ev.Counters.CachedTokens = 0 // An earlier stage may have computed what this one found.
			}
		case engine.EventPromptLogprob, engine.EventToken, engine.EventFrames, engine.EventFinished:
			if !hasProgressed && !r.route.Pin.Claim(&lease.Fingerprint) {
				return false, errFingerprintMismatch
			}
			if !isPromptComputed && ev.Kind != engine.EventPromptLogprob {
				isPromptComputed = true
				lease.ReleaseFallbackSlot()
				lease.RecordCachedPrefix(r.route.PrefixHashes)
			}
			if r.isHandOffPending && (r.Capabilities.ReportsBlockLookups || ev.FinishReason != "") {
				r.isHandOffPending = false
				r.countHandOff(lease, counters)
			}
			hasProgressed = true
		case engine.EventStageStarted:
		}
		r.job.Advance(ev)
		if r.emitEvent(ev); r.isDone {
			return hasProgressed, nil
		}
	}
	return true, nil
}

func (r *jobRun) emitEvent(ev *engine.Event) {
	r.isDone = r.isDone || !r.yield(ev, nil) || ev.FinishReason != ""
}
