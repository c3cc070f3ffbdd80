package native

import (
	"cmp"
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/scheduler"
	"kvrelay/engine/native/speculate"
)

// A speculator adds proposed tokens to the steps in which every sequence decodes. A step with a
// prefill is compute-bound, and a first token must not wait for a draft model.
type speculator struct {
	scheduler *scheduler.Scheduler
	planner   *speculate.Planner
	drafter   *drafter // nil without a draft model
	vocabSize int
	// hasWaited means that the latest forward pass waited for another engine's. Each pass of the
	// draft model would then wait too.
	hasWaited bool

	// State of the current step, parallel to its work. Both are empty if it does not speculate.
	sequences []*sequence
	proposers []*speculate.Proposer

	tokenIDs []int32 // scratch buffer
}

// A speculation is the speculative state of a sequence.
type speculation struct {
	proposer *speculate.Proposer // nil until the first speculative step
	// stepTokens are the sequence's last token, and then the proposed tokens of the current step.
	stepTokens []int32
}

func newSpeculator(sequenceScheduler *scheduler.Scheduler, target paged.ExecutorInfo, cfg Config, draftCache *paged.Cache) *speculator {
	s := &speculator{scheduler: sequenceScheduler, planner: speculate.NewPlanner(0), vocabSize: target.Spec.VocabSize}
	if cfg.Draft != nil {
		s.planner = speculate.NewPlanner(countMultiplications(cfg.Draft.GetInfo().Spec) / countMultiplications(target.Spec))
		s.drafter = newDrafter(sequenceScheduler, s.planner, target, cfg, draftCache)
	}
	return s
}

// proposeTokens sets the ProposalCount of workItems, and the stepTokens of their sequences. The caller
// must call finishStep after it has emitted the step's events.
func (s *speculator) proposeTokens(workItems []scheduler.Work, sequences map[*scheduler.Sequence]*sequence, isContended bool) {
	spareTokenCount := min(s.scheduler.CountSpareTokens(), speculate.MaxProposalLen)
	if spareTokenCount == 0 || len(workItems) > speculate.MaxSequenceCount {
		return
	}
	for _, work := range workItems {
		if seq := sequences[work.Sequence]; work.Start != len(seq.Tokens)-1 || work.Start < len(seq.req.Prompt) {
			return
		}
	}
	for _, work := range workItems {
		seq := sequences[work.Sequence]
		s.startProposal(seq, spareTokenCount)
		s.sequences, s.proposers = append(s.sequences, seq), append(s.proposers, seq.proposer)
	}
	s.planner.StartStep(s.proposers, spareTokenCount)
	if s.drafter != nil && !s.hasWaited {
		s.drafter.draftTokens(s.sequences, isContended)
	}
	s.planner.SelectTokens()
	for i, seq := range s.sequences {
		seq.stepTokens = seq.proposer.AppendSelectedTokens(append(seq.stepTokens[:0], seq.Tokens[len(seq.Tokens)-1]))
		workItems[i].ProposalCount = s.scheduler.ReserveProposalSlots(seq.Sequence, len(seq.stepTokens)-1)
		seq.stepTokens = seq.stepTokens[:1+workItems[i].ProposalCount]
	}
}

func (s *speculator) startProposal(seq *sequence, spareTokenCount int) {
	if seq.proposer == nil {
		seq.proposer = speculate.NewProposer(len(seq.req.Prompt), seq.req.Prediction)
	}
	maxLen := min(spareTokenCount, seq.countRemainingTokens()-1) // the step samples one token after the proposed ones
	if s.tokenIDs = s.tokenIDs[:0]; seq.constraint != nil && seq.constraint.err == nil {
		s.tokenIDs = seq.constraint.matcher.AppendForcedTokens(s.tokenIDs)
		s.tokenIDs = slices.DeleteFunc(s.tokenIDs, func(id int32) bool { return int(id) >= s.vocabSize }) // a tokenizer may have more tokens than its model
	}
	seq.proposer.StartStep(seq.Tokens, s.tokenIDs, maxLen, seq.ComputeWeight())
}

// countRemainingTokens returns the number of tokens that this stage may still sample.
func (s *sequence) countRemainingTokens() int {
	return min(s.req.MaxLen, cmp.Or(s.req.PauseAt, s.req.MaxLen)) - len(s.Tokens)
}

// canSampleAfter reports whether the logits of proposed token index are valid and usable. previous
// is the event for that token's position.
func (s *sequence) canSampleAfter(index int, previous *engine.Event) bool {
	return s.isAccepted(index, previous) && previous.FinishReason == "" && !s.needsMask()
}

func (s *sequence) isAccepted(index int, event *engine.Event) bool {
	return event.Kind == engine.EventToken && event.Token.ID == s.stepTokens[1+index]
}

// countAcceptedTokens returns the number of accepted tokens in a step whose results follow stepTokens.
func (s *sequence) countAcceptedTokens(results []engine.Event) (acceptedCount int) {
	for acceptedCount < len(results)-1 && s.isAccepted(acceptedCount, &results[acceptedCount]) {
		acceptedCount++
	}
	return acceptedCount
}

// finishStep updates the estimates, and releases the pages that hold only rejected tokens.
func (s *speculator) finishStep(workItems []scheduler.Work, stats paged.PassStats) {
	if s.hasWaited = stats.HasWaited; len(s.sequences) == 0 {
		s.planner.SkipStep()
		return
	}
	proposalCount := 0
	for i, seq := range s.sequences {
		proposalCount += workItems[i].ProposalCount
		seq.proposer.RecordSamples(seq.Tokens[workItems[i].End:])
		s.scheduler.ReleaseProposalSlots(seq.Sequence)
	}
	s.planner.RecordStep(proposalCount, stats.Duration)
	clear(s.sequences)
	clear(s.proposers)
	s.sequences, s.proposers = s.sequences[:0], s.proposers[:0]
}
