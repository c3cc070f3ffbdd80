package relay

import (
	"iter"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// A timedJob is a [Job] that measures one hand-off to decodeLease's worker. The compute time lasts until the
// prefill stage's first output, or until its counters if it has no output. The hand-off lasts from then until
// the decode stage's first output. A job with a failed stage has no result.
type timedJob struct {
	Job
	decodeLease  *pool.Lease
	promptLen    int
	recordResult func(handOffResult) // called at most once

	isDone, hasPrefillOutput bool
	computeDuration          time.Duration
	computeEndTime           time.Time
	// waitDuration is the part of the hand-off spent waiting for a worker, and not for the caller.
	waitDuration time.Duration
	// prefillCachedCount is the number of prompt tokens that the prefill worker did not compute.
	prefillCachedCount int
	// isDecodeContended means that the decode worker was computing a prompt that had no prefill stage.
	isDecodeContended bool
}

func (j *timedJob) RunStage(role engine.Role, lease *pool.Lease) iter.Seq2[*engine.Event, error] {
	if role == engine.Prefill {
		j.prefillCachedCount = lease.CachedTokenCount
	} else {
		j.isDone = j.isDone || lease != j.decodeLease || j.computeEndTime.IsZero()
		j.isDecodeContended = lease.IsFallbackSlotInUse()
	}
	return func(yield func(*engine.Event, error) bool) {
		waitStartTime := time.Now()
		for ev, err := range j.Job.RunStage(role, lease) {
			if j.isDone = j.isDone || err != nil; !j.isDone {
				j.recordEvent(role, ev, time.Since(waitStartTime))
			}
			if !yield(ev, err) {
				return
			}
			if !j.isDone {
				waitStartTime = time.Now()
			}
		}
	}
}

func (j *timedJob) recordEvent(role engine.Role, ev *engine.Event, waitDuration time.Duration) {
	isOutput := ev.Kind != engine.EventCounters && ev.Kind != engine.EventBlockLookup
	if j.hasPrefillOutput || role == engine.Decode {
		j.waitDuration += waitDuration
	} else {
		j.computeDuration, j.computeEndTime = j.computeDuration+waitDuration, time.Now()
		j.hasPrefillOutput = isOutput
	}
	if role == engine.Prefill {
		j.prefillCachedCount = max(j.prefillCachedCount, ev.Counters.CachedTokens)
	} else if isOutput {
		j.isDone = true
		j.recordResult(j.computeResult(ev.FinishReason != ""))
	}
}

// computeResult is called at the decode stage's first output. If that is also its last, as
// for a response that is not streamed, the hand-off's duration includes generating the answer.
func (j *timedJob) computeResult(isLastOutput bool) handOffResult {
	computedCount, uncachedCount := j.promptLen-j.prefillCachedCount, j.promptLen-j.decodeLease.CachedTokenCount
	switch {
	case computedCount*2 < uncachedCount, uncachedCount*2 < computedCount:
		return resultInconclusive // The decode worker's compute time would have been different.
	case time.Since(j.computeEndTime) <= j.computeDuration:
		return resultFast
	case j.waitDuration <= j.computeDuration, isLastOutput, j.isDecodeContended, j.decodeLease.IsFallbackSlotInUse():
		return resultInconclusive
	}
	return resultSlow
}
