package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

const (
	// maxRetries is the number of workers tried after one has failed without producing
	// output, so that a request that crashes workers cannot crash them all.
	maxRetries = 2
	// workerWaitTimeout is how long a job that has lost its worker waits for another.
	workerWaitTimeout  = 3 * time.Second
	workerPollInterval = 25 * time.Millisecond
)

// A jobRun is the state of one call of [Relay.Run].
type jobRun struct {
	*Config
	job   Job
	route Route // as of the end of the last stage
	yield func(*engine.Event, error) bool

	isDone            bool // the job has finished or paused, or the caller has stopped iterating
	isStarted         bool // a worker has accepted the job
	isFailoverPending bool // the next stage is a failover
	isSkipCounted     bool // the skipped prefill stage is in the metrics
	isPrefilled       bool // a prefill stage has completed
	isHandOffPending  bool // the hand-off from that stage is not yet in the metrics
	retryState
}

// A retryState holds the failures since the job last made progress.
type retryState struct {
	lastErr      error
	failureCount int
	// Both lists are excluded from selection. lostWorkers is cleared if no other worker is available.
	lostWorkers, excludedWorkers []*pool.Lease
	waitDuration                 time.Duration
}

// runToCompletion selects the decode worker first, because that decides whether a
// prefill stage helps, and which prefill workers save blocks that it can load.
func (r *jobRun) runToCompletion(ctx context.Context) error {
	for !r.isDone {
		decodeLease, err := r.waitForDecodeLease(ctx)
		if err == nil {
			err = r.runWithDecodeLease(ctx, decodeLease)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// runWithDecodeLease runs stages until the job is done or needs another decode worker.
// It returns only errors that are final.
func (r *jobRun) runWithDecodeLease(ctx context.Context, decodeLease *pool.Lease) error {
	defer decodeLease.Release()
	isLeaseUsable := func() bool {
		return !r.isDone && r.route.Pin.Allows(&decodeLease.Fingerprint) && !decodeLease.IsStale()
	}

	skipReason := r.getPrefillSkipReason(decodeLease)
	if skipReason == "" && !r.isPromptComputed() {
		skipReason = r.applyHandOffPolicy(decodeLease)
	}
	for skipReason == "" && !r.isPromptComputed() && isLeaseUsable() {
		selector := r.buildSelector(engine.Prefill)
		selector.Fingerprint, selector.HandOffTo = &decodeLease.Fingerprint, decodeLease
		selector.MinContextLen = min(r.route.MaxLen, r.route.Len+2) // It must pause before it reaches its context length.
		if prefillLease := r.Pool.AcquireLease(ctx, selector); prefillLease == nil {
			skipReason = "no_worker"
		} else if err := r.runStage(ctx, engine.Prefill, prefillLease); err != nil {
			return err
		}
	}
	// Busy prefill workers must not shift their load to the decode pool, so a job
	// waits for a fallback slot only if they are all lost.
	if isBusy := errors.Is(r.lastErr, engine.ErrBusy); skipReason == "no_worker" && !decodeLease.AcquireFallbackSlot(!isBusy) && isBusy {
		return r.lastErr
	}
	if !isLeaseUsable() {
		return nil
	}
	if skipReason != "" && !r.isSkipCounted {
		r.isSkipCounted = true
		r.Metrics.skippedPrefills.WithLabelValues(skipReason).Inc()
	}
	return r.runStage(ctx, engine.Decode, decodeLease)
}

func (r *jobRun) isPromptComputed() bool { return r.isPrefilled || r.route.Len > r.route.PromptLen }

// getPrefillSkipReason returns the metric's reason label if a prefill stage cannot help, and otherwise "".
func (r *jobRun) getPrefillSkipReason(decodeLease *pool.Lease) string {
	minTokens := cmp.Or(r.MinPrefillTokens, decodeLease.BlockSize)
	switch route := &r.route; {
	case r.isPromptComputed():
		return ""
	case route.IsUnsplittable:
		return "unsplittable"
	case decodeLease.Role != engine.Decode:
		return "same_worker"
	case route.Len < minTokens:
		return "short"
	case decodeLease.Store != engine.StoreUp:
		return "store_down"
	case route.Choice > 0 && route.MaxLen > route.Len+1:
		return "sibling" // The first choice has handed off the same blocks.
	case route.Len-decodeLease.CachedTokenCount < minTokens && !route.BypassesCache:
		return "cached"
	}
	return ""
}

func (r *jobRun) buildSelector(role engine.Role) pool.Selector {
	return pool.Selector{
		Role: role, PrefixHashes: r.route.PrefixHashes, Fingerprint: r.route.Pin.Load(), TenantID: r.route.TenantID,
		Excluded: slices.Concat(r.lostWorkers, r.excludedWorkers),
	}
}

// waitForDecodeLease rejects a new job immediately if no worker is available or expected.
// A job that has lost its worker waits, because the replacement may be starting.
func (r *jobRun) waitForDecodeLease(ctx context.Context) (*pool.Lease, error) {
	for ; ctx.Err() == nil; r.waitDuration += workerPollInterval {
		if lease := r.acquireDecodeLease(ctx); lease != nil {
			return lease, nil
		}
		needsReplacement := errors.Is(r.lastErr, engine.ErrLost) || errors.Is(r.lastErr, engine.ErrStopped) || errors.Is(r.lastErr, ErrContextFull)
		switch {
		case r.lastErr != nil && !needsReplacement:
			return nil, r.lastErr
		case r.lastErr == nil && r.route.Pin.Load() == nil && !r.Pool.IsExpectingWorker():
			return nil, engine.ErrNoWorker
		case r.waitDuration >= workerWaitTimeout:
			return nil, errors.Join(r.explainNoWorker(), r.lastErr)
		}
		r.lostWorkers = nil
		select {
		case <-ctx.Done():
		case <-time.After(workerPollInterval):
		}
	}
	return nil, ctx.Err()
}

// acquireDecodeLease falls back to a prefill worker if the decode workers are lost, but
// not if they are busy. It prefers a worker that can reach MaxLen, and otherwise
// accepts one that fits the next token, because most sequences finish long before MaxLen.
func (r *jobRun) acquireDecodeLease(ctx context.Context) *pool.Lease {
	nextLen := min(r.route.MaxLen, r.route.Len+1)
	for _, tier := range [...]struct {
		minContextLen  int
		allowUnhealthy bool
	}{{r.route.MaxLen, false}, {nextLen, false}, {nextLen, true}} {
		for _, role := range [...]engine.Role{engine.Decode, engine.Prefill} {
			if role == engine.Prefill && errors.Is(r.lastErr, engine.ErrBusy) {
				continue
			}
			selector := r.buildSelector(role)
			selector.MinContextLen, selector.MaxLen, selector.AllowUnhealthy = tier.minContextLen, r.route.MaxLen, tier.allowUnhealthy
			if lease := r.Pool.AcquireLease(ctx, selector); lease != nil {
				return lease
			}
		}
	}
	return nil
}

func (r *jobRun) explainNoWorker() error {
	if fingerprint := r.route.Pin.Load(); fingerprint != nil {
		return r.Pool.ExplainNoWorker(*fingerprint, r.route.Len)
	}
	return engine.ErrNoWorker
}

// recordFailure records why a stage ended early, and returns an error if the job is not to be retried.
func (r *jobRun) recordFailure(lease *pool.Lease, err error, hasProgressed bool) error {
	r.lastErr = fmt.Errorf("%s: %w", lease.Name, err)
	if errors.Is(err, engine.ErrLost) {
		r.lostWorkers = append(r.lostWorkers, lease)
	} else {
		r.excludedWorkers = append(r.excludedWorkers, lease)
	}
	switch {
	case errors.Is(err, engine.ErrInvalid), !r.job.CanResume():
		return r.lastErr
	case errors.Is(err, engine.ErrBusy), errors.Is(err, engine.ErrUnsupported):
		return nil
	case !hasProgressed && !errors.Is(err, engine.ErrStopped):
		r.failureCount++
	}
	if r.isFailoverPending = true; r.failureCount > maxRetries {
		return fmt.Errorf("%d consecutive workers failed; last error: %w", r.failureCount, r.lastErr)
	}
	return nil
}
