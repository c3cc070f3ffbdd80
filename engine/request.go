package engine

import (
	"fmt"
	"slices"
)

// A Request is one sequence and the parameters for continuing it. Lengths and
// positions are absolute: they count from the first token of the prompt, so
// they are the same in every stage.
type Request struct {
	Prompt    []int32
	Generated []int32 // by earlier stages

	Sampling Sampling
	// Seed, Choice and a token's position determine the random number that samples it.
	Seed   uint64
	Choice int
	// Pin, if not nil, is shared by the sequences that must run on one fingerprint. It is not sent to workers.
	Pin *FingerprintPin

	// MinLen is the length up to which StopIDs cannot be sampled.
	MinLen int
	// MaxLen is the length at which the sequence finishes. If it equals the
	// prompt's, nothing is sampled.
	MaxLen int
	// StopIDs finish the sequence. The stop token is still reported.
	StopIDs []int32
	// IgnoredEOSIDs do not finish the sequence, but cannot be sampled up to MinLen either.
	IgnoredEOSIDs []int32
	// AllowedIDs, if not empty, are the only tokens that can be sampled.
	AllowedIDs []int32
	// BadWords cannot be completed within Generated. The prompt is not matched.
	BadWords []BadWord
	// BadWordTexts are the source of BadWords, for engines that accept only text. Native workers do not get them.
	BadWordTexts []string
	// Grammar, if not empty, is a compiled grammar that Generated must follow.
	Grammar []byte
	// Prediction is the client's estimate of Generated. An engine may propose its tokens; it never affects the output.
	Prediction []int32

	// RootHash is the parent hash of the first block. Requests share cached blocks
	// only if their RootHash is equal.
	RootHash [32]byte
	// Share selects the tenant that the sequence is scheduled for.
	Share Share
	// RequestID carries [GetRequestID] across the worker protocol, for the worker's log. Only package remote uses it.
	RequestID string

	// Logprobs requests each sampled token's log-probability.
	Logprobs bool
	// TopLogprobs is the number of top candidates reported with each log-probability.
	TopLogprobs int
	// PromptLogprobStart, if not 0, is the position of the first prompt token whose log-probability is reported.
	PromptLogprobStart int
	// NeedsPromptRanks adds [Token.Rank] to those log-probabilities. MaxLen must equal the prompt's length.
	NeedsPromptRanks bool

	// PauseAt, if not 0, is the length at which the engine stops so that another
	// can continue. A paused sequence has no FinishReason.
	PauseAt int
}

// Sampling holds the sampling parameters. The zero value is greedy decoding. They
// are applied in the order of the fields.
type Sampling struct {
	LogitBias map[int32]float32

	RepetitionPenalty float32 // on prompt and generated tokens; 0 and 1 disable it
	FrequencyPenalty  float32 // on generated tokens
	PresencePenalty   float32 // on generated tokens

	Temperature float32 // 0 is greedy
	MinP        float32 // 0 disables it
	TopK        int     // 0 disables it
	TopP        float32 // 0 and 1 disable it
}

// Len returns the number of prompt and generated tokens.
func (r *Request) Len() int { return len(r.Prompt) + len(r.Generated) }

// IsContinuation reports whether an earlier stage has generated tokens. Such a request
// has priority over new ones and is never rejected with [ErrBusy].
func (r *Request) IsContinuation() bool { return len(r.Generated) > 0 }

// NeedsPromptLogprobs reports whether any prompt log-probability remains to be reported.
func (r *Request) NeedsPromptLogprobs() bool {
	return r.PromptLogprobStart > 0 && r.PromptLogprobStart < len(r.Prompt)
}

// GetFinishReason returns the reason for which token ends the sequence, or "" if it does not.
func (r *Request) GetFinishReason(token Token) FinishReason {
	switch {
	case slices.Contains(r.StopIDs, token.ID):
		return FinishStop
	case token.Position+1 == r.MaxLen:
		return FinishLength
	}
	return ""
}

// Advance updates r with event, so that r requests exactly the remaining output.
func (r *Request) Advance(event *Event) {
	switch event.Kind {
	case EventToken:
		r.Generated = append(r.Generated, event.Token.ID)
	case EventPromptLogprob:
		r.PromptLogprobStart = event.Token.Position + 1
	case EventStageStarted, EventCounters, EventBlockLookup, EventFinished, EventFrames:
	}
}

// Validate returns an [ErrInvalid] if a model with vocabSize and contextLen cannot serve r.
func (r *Request) Validate(vocabSize, contextLen int) error {
	isOutOfVocab := func(id int32) bool { return id < 0 || int(id) >= vocabSize }
	for id := range r.Sampling.LogitBias {
		if isOutOfVocab(id) {
			return newInvalidError("LogitBias token id %d is outside the vocabulary of size %d", id, vocabSize)
		}
	}
	idLists := [][]int32{r.Prompt, r.Generated, r.StopIDs, r.IgnoredEOSIDs, r.AllowedIDs, r.Prediction}
	for i, word := range r.BadWords {
		if len(word) == 0 {
			return newInvalidError("BadWords[%d] is empty", i)
		}
		idLists = append(idLists, word)
	}
	for _, ids := range idLists {
		if i := slices.IndexFunc(ids, isOutOfVocab); i >= 0 {
			return newInvalidError("token id %d is outside the vocabulary of size %d", ids[i], vocabSize)
		}
	}
	switch {
	case len(r.Prompt) == 0:
		return newInvalidError("the prompt is empty")
	case r.MaxLen > contextLen:
		return newInvalidError("MaxLen %d exceeds the context length %d", r.MaxLen, contextLen)
	case r.MaxLen < r.Len(), r.MaxLen == r.Len() && r.IsContinuation():
		return newInvalidError("sequence length %d must be less than MaxLen %d", r.Len(), r.MaxLen)
	case r.PauseAt != 0 && r.PauseAt <= r.Len():
		return newInvalidError("sequence length %d must be less than PauseAt %d", r.Len(), r.PauseAt)
	case r.PromptLogprobStart < 0 || r.PromptLogprobStart > len(r.Prompt):
		return newInvalidError("PromptLogprobStart %d must be between 0 and the prompt length %d", r.PromptLogprobStart, len(r.Prompt))
	case r.NeedsPromptRanks && r.MaxLen != len(r.Prompt):
		return newInvalidError("MaxLen %d must equal the prompt length %d if NeedsPromptRanks is set", r.MaxLen, len(r.Prompt))
	case r.TopLogprobs < 0 || r.TopLogprobs > vocabSize:
		return newInvalidError("TopLogprobs %d must be between 0 and the vocabulary size %d", r.TopLogprobs, vocabSize)
	}
	return nil
}

func newInvalidError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
