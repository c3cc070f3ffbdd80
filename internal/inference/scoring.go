package inference

import (
	"context"
	"fmt"

	"kvrelay/engine"
)

// GetPromptIDs returns the prompt of a choice. The caller must not modify it.
func (r *Request) GetPromptIDs(choiceIndex int) []int32 { return r.getPrompt(choiceIndex).ids }

// GetPromptLogprobs returns a choice's prompt from position 1, with logprobs and ranks. The choices of
// a prompt share the result. It is complete only after generation, and only with [Options.PromptLogprobCount].
func (r *Request) GetPromptLogprobs(choiceIndex int) []engine.Token {
	return r.getPrompt(choiceIndex).logprobs
}

func (r *Request) getPrompt(choiceIndex int) *prompt {
	return &r.prompts[choiceIndex/r.options.ChoicesPerPrompt]
}

// validatePromptLogprobCount bounds the prompt logprobs of a response that has promptTokenCount prompt tokens.
func (r *Request) validatePromptLogprobCount(promptTokenCount int) error {
	if count := r.options.PromptLogprobCount; count != nil && promptTokenCount*(1+*count) > maxBufferedTokens {
		return NewInvalidValueError("prompt_logprobs", "requests more than %d tokens and top logprobs. Split the request", maxBufferedTokens)
	}
	return nil
}

// scorePrompt computes the result of [Request.GetPromptLogprobs].
func (s *sequence) scorePrompt(ctx context.Context) (err error) {
	s.getPrompt(s.choiceIndex).logprobs, err = s.scoreTokens(ctx, engine.Request{
		Prompt: s.group.ids, PromptLogprobStart: 1, TopLogprobs: min(*s.options.PromptLogprobCount, s.model.VocabSize), NeedsPromptRanks: true,
	})
	return err
}

// scoreTokens returns the logprobs of req.Prompt from req.PromptLogprobStart, and generates nothing.
func (s *sequence) scoreTokens(ctx context.Context, req engine.Request) ([]engine.Token, error) {
	if !req.NeedsPromptLogprobs() {
		return nil, nil
	}
	req.MaxLen, req.RootHash, req.Pin, req.Share = len(req.Prompt), s.baseRequest.RootHash, s.baseRequest.Pin, s.baseRequest.Share
	tokens := make([]engine.Token, 0, len(req.Prompt)-req.PromptLogprobStart)
	for event, err := range s.engine.Continue(ctx, req) {
		if err != nil {
			return nil, err
		}
		if s.recordEvent(event); event.Kind == engine.EventPromptLogprob {
			tokens = append(tokens, event.Token)
		}
	}
	if s.hasComputedPrompt = true; len(tokens) != cap(tokens) {
		return nil, fmt.Errorf("the engine reported %d prompt logprobs, expected %d", len(tokens), cap(tokens))
	}
	return tokens, nil
}
