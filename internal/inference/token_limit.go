package inference

import (
	"context"
	"fmt"
	"iter"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/quota"
)

// SetForwardedSequences declares that a forwarded request makes its worker generate
// sequenceCount sequences of up to maxTokens tokens each. The gateway cannot delay any of
// them, so all but the first are charged in full at admission, and corrected at the end.
func (r *Request) SetForwardedSequences(sequenceCount, maxTokens int) {
	r.prepaidTokenCount = max(0, sequenceCount-1) * maxTokens
}

// countCertainTokens returns the tokens that the sequences after the first will generate, whatever the model outputs.
func (r *Request) countCertainTokens() (tokenCount int) {
	options := &r.options
	isLengthFixed := len(r.baseRequest.StopIDs)+len(options.StopStrings) == 0 && r.baseRequest.Grammar == nil
	sequenceCount := options.ChoicesPerPrompt - 1
	for _, prompt := range r.prompts {
		length := prompt.minLen
		if isLengthFixed {
			length = prompt.maxLen
		}
		tokenCount += sequenceCount * (length - len(prompt.ids))
		sequenceCount = options.ChoicesPerPrompt
	}
	return tokenCount
}

// chargePrompts charges the prompts of r to its token limit, and returns the rate-limit state.
func (r *Request) chargePrompts() (quota.Decision, error) {
	grant, limits := r.caller.Grant, r.caller.Limits
	decision := grant.arrivalDecision
	if !grant.quota.HasTokenLimit() || r.journal != nil && r.journal.isResumed {
		return decision, nil
	}
	var reason string
	switch completionTokens := r.prepaidTokenCount + r.countCertainTokens(); {
	case r.promptTokenCount > limits.TokensPerMinute:
		reason = fmt.Sprintf("its prompts have %d tokens", r.promptTokenCount)
	case r.promptTokenCount+completionTokens > limits.TokensPerMinute:
		reason = fmt.Sprintf("its prompts have %d tokens, and 'n' and the token maximum give its additional choices %d", r.promptTokenCount, completionTokens)
	}
	if reason != "" {
		return decision, &Error{
			Kind: KindRateLimited, Code: "rate_limit_exceeded", ExceededLimit: quota.Tokens, RetryAfter: time.Minute, IsPermanent: true,
			Message: fmt.Sprintf("Request too large: %s, but this key's limit is %d tokens per minute. Shorten or split it.", reason, limits.TokensPerMinute),
		}
	}
	decision = grant.quota.ChargePrompt(r.promptTokenCount + r.prepaidTokenCount)
	decision.Requests = grant.arrivalDecision.Requests
	if decision.Exceeded != "" {
		return decision, newRateLimitError(limits, decision)
	}
	return decision, nil
}

// A tokenLimitedEngine starts sequences as the token limit of grant allows, and charges each token.
type tokenLimitedEngine struct {
	grant                *quota.Grant
	engine               engine.Engine
	hasMultipleSequences bool
}

func (e tokenLimitedEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		if e.hasMultipleSequences { // A request's only sequence never waits, not even to resume.
			endSequence, err := e.grant.StartSequence(ctx, req.MaxLen-len(req.Prompt)-len(req.Generated))
			if err != nil {
				yield(new(engine.Event), err)
				return
			}
			defer endSequence()
		}
		for event, err := range e.engine.Continue(ctx, req) {
			if event.Kind == engine.EventToken {
				e.grant.ChargeTokens(1)
			}
			if !yield(event, err) {
				return
			}
		}
	}
}
