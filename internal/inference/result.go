package inference

import (
	"cmp"

	"kvrelay/engine"
)

// A Result is the usage, cache counters and workers of one or more sequences.
type Result struct {
	PromptTokens     int
	CompletionTokens int
	ReasoningTokens  int // included in CompletionTokens
	Counters         engine.Counters
	// PrefillWorker and DecodeWorker are those of the lowest choice that had such a stage, or empty.
	PrefillWorker, DecodeWorker string
	// FingerprintID is the [Delta.FingerprintID] of the request's last delta.
	FingerprintID string
}

func (r *Result) addChoice(choice Result) {
	r.PromptTokens += choice.PromptTokens
	r.CompletionTokens += choice.CompletionTokens
	r.ReasoningTokens += choice.ReasoningTokens
	r.Counters.Add(choice.Counters)
	r.PrefillWorker, r.DecodeWorker = cmp.Or(r.PrefillWorker, choice.PrefillWorker), cmp.Or(r.DecodeWorker, choice.DecodeWorker)
}

func (r *Result) recordStage(stage engine.Stage) {
	if stage.Role == engine.Prefill {
		r.PrefillWorker = stage.Worker
	} else {
		r.DecodeWorker = stage.Worker
	}
}
