package pool

import (
	"fmt"
	"slices"
	"strings"

	"kvrelay/engine"
)

// Compatibility describes how the workers in service differ from each other.
type Compatibility struct {
	// FingerprintCount is above 1 if some workers cannot fail over to each other.
	// FingerprintDifferences then names the parts that differ.
	FingerprintCount       int
	FingerprintDifferences []string
	// HandOffMismatchCount is the number of decode workers whose block namespace differs from
	// that of every prefill worker with the same fingerprint, so that they compute all prompts themselves.
	HandOffMismatchCount int
}

// CheckCompatibility compares the members that are in service.
func CheckCompatibility(members []Member) (compatibility Compatibility) {
	members = slices.DeleteFunc(slices.Clone(members), func(worker Member) bool { return !worker.Health.IsInService() })
	var fingerprints []engine.Fingerprint
	for _, worker := range members {
		if !slices.Contains(fingerprints, worker.Fingerprint) {
			fingerprints = append(fingerprints, worker.Fingerprint)
		}
		isPrefillPeer := func(peer Member) bool {
			return servesRole(peer.Role, engine.Prefill) && peer.Fingerprint == worker.Fingerprint
		}
		canHandOff := func(peer Member) bool { return isPrefillPeer(peer) && peer.Namespace == worker.Namespace }
		if worker.Role == engine.Decode && slices.ContainsFunc(members, isPrefillPeer) && !slices.ContainsFunc(members, canHandOff) {
			compatibility.HandOffMismatchCount++
		}
	}
	if compatibility.FingerprintCount = len(fingerprints); compatibility.FingerprintCount > 1 {
		compatibility.FingerprintDifferences = fingerprints[0].ListDifferences(fingerprints...)
	}
	return compatibility
}

// logCompatibility logs the workers' settings whenever their [Compatibility] changes. Only the check loop calls it.
func (p *Pool) logCompatibility() {
	members := p.ListMembers()
	previous, current := p.loggedCompatibility, CheckCompatibility(members)
	p.loggedCompatibility = current
	describeWorkers := func(describeWorker func(Member) string) (descriptions []string) {
		for _, worker := range members {
			if worker.Health.IsInService() {
				descriptions = append(descriptions, worker.Name+": "+describeWorker(worker))
			}
		}
		return descriptions
	}
	if differences := current.FingerprintDifferences; len(differences) > 0 && !slices.Equal(differences, previous.FingerprintDifferences) {
		p.cfg.Log.Warn().Strs("differences", differences).
			Strs("workers", describeWorkers(func(worker Member) string {
				return fmt.Sprintf("%s %+v", worker.Fingerprint.ComputeID(), worker.Fingerprint)
			})).
			Msg("workers have different fingerprints: their answers differ, and streams cannot fail over between them")
	}
	if current.HandOffMismatchCount > previous.HandOffMismatchCount {
		p.cfg.Log.Warn().
			Strs("workers", describeWorkers(func(worker Member) string {
				return fmt.Sprintf("block size %d, namespace %s", worker.BlockSize, worker.Namespace)
			})).
			Msg("a decode worker has the block namespace of no prefill worker, so it computes prompts itself; give both pools the same --block-size, and on vLLM the same --max-model-len")
	}
}

// ExplainNoWorker returns the error for a sequence of tokenCount tokens that has found no
// worker with fingerprint. It names what excludes the workers that are in service.
func (p *Pool) ExplainNoWorker(fingerprint engine.Fingerprint, tokenCount int) error {
	var otherFingerprints []engine.Fingerprint
	for _, worker := range p.ListMembers() {
		switch {
		case !worker.Health.IsInService():
		case worker.Fingerprint != fingerprint:
			otherFingerprints = append(otherFingerprints, worker.Fingerprint)
		case worker.ContextLen <= tokenCount:
			return &engine.NoWorkerError{Reason: fmt.Sprintf("the sequence has %d tokens, and a remaining worker's context length is %d", tokenCount, worker.ContextLen)}
		}
	}
	if len(otherFingerprints) == 0 {
		return engine.ErrNoWorker
	}
	differences := strings.Join(fingerprint.ListDifferences(otherFingerprints...), ", ")
	return &engine.NoWorkerError{Reason: "the remaining workers would change the answer, because their fingerprint differs in: " + differences}
}
