package relay

import (
	"math/bits"
	"sync"
	"time"

	"kvrelay/engine/pool"
)

const (
	// slowSampleThreshold is the number of consecutive slow hand-offs from which a bucket skips the prefill stage.
	slowSampleThreshold = 3
	// A bucket that skips sends a probe, which is one hand-off, when both of these have passed since its last measurement.
	probeInterval     = 5 * time.Second
	minSkipsPerProbe  = 8
	slowHandOffReason = "slow_handoff"
)

// A handOffResult compares the duration of a hand-off with that of computing its prompt.
type handOffResult uint8

const (
	resultInconclusive handOffResult = iota
	resultFast
	resultSlow
)

// A HandOffPolicy skips the prefill stage for prompt lengths whose hand-offs take longer than
// computing the prompt. It describes one pool. The zero value is ready, and it is safe for concurrent use.
//
// Skipped prompts add load to the decode workers, which slows hand-offs down. Two rules break that feedback
// loop: a skipped prompt needs a fallback slot, and a probe that such a prompt may have delayed resumes hand-offs.
type HandOffPolicy struct {
	mu      sync.Mutex
	buckets [bits.UintSize + 1]handOffBucket // by the bit length of the uncached token count
}

type handOffBucket struct {
	slowCount int // at most slowSampleThreshold
	// lastProbeTime is when the bucket started to skip or last sent a probe. skipCount counts from then.
	lastProbeTime time.Time
	skipCount     int
}

// applyHandOffPolicy returns the reason label if the job is to skip its prefill stage.
// Otherwise it returns "", and arranges for the hand-off to be measured.
func (r *jobRun) applyHandOffPolicy(decodeLease *pool.Lease) string {
	// A prefill worker completes a one-token job without a hand-off.
	if !r.Capabilities.HandOffCanBeSlow || r.MinPrefillTokens != 0 || r.route.BypassesCache || r.route.MaxLen == r.route.Len+1 {
		return ""
	}
	uncachedCount := r.route.Len - decodeLease.CachedTokenCount
	shouldSkip, isProbe := r.HandOffPolicy.chooseAction(uncachedCount, decodeLease)
	if shouldSkip {
		return slowHandOffReason
	}
	r.job = &timedJob{Job: r.job, decodeLease: decodeLease, promptLen: r.route.Len, recordResult: func(result handOffResult) {
		r.HandOffPolicy.recordResult(uncachedCount, result, isProbe)
	}}
	return ""
}

// chooseAction acquires a fallback slot of decodeLease if it returns shouldSkip.
func (p *HandOffPolicy) chooseAction(uncachedCount int, decodeLease *pool.Lease) (shouldSkip, isProbe bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch bucket := p.getBucket(uncachedCount); {
	case bucket.slowCount < slowSampleThreshold:
	case bucket.skipCount >= minSkipsPerProbe && time.Since(bucket.lastProbeTime) >= probeInterval:
		bucket.lastProbeTime, bucket.skipCount, isProbe = time.Now(), 0, true
	case decodeLease.AcquireFallbackSlot(false):
		bucket.skipCount++
		shouldSkip = true
	}
	return shouldSkip, isProbe
}

func (p *HandOffPolicy) recordResult(uncachedCount int, result handOffResult, isProbe bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch bucket := p.getBucket(uncachedCount); {
	case result == resultFast:
		bucket.slowCount = 0
	case result == resultSlow && bucket.slowCount < slowSampleThreshold:
		bucket.slowCount++
		bucket.lastProbeTime, bucket.skipCount = time.Now(), 0
	case result == resultInconclusive && isProbe: // Hand-offs resume until one has a result.
		bucket.slowCount = min(bucket.slowCount, slowSampleThreshold-1)
	}
}

func (p *HandOffPolicy) getBucket(uncachedCount int) *handOffBucket {
	return &p.buckets[bits.Len(uint(uncachedCount))]
}
