package inference

import (
	"context"
	"slices"
	"unicode/utf8"

	"kvrelay/engine"
	"kvrelay/internal/toolcall"
)

// A thinkingBudget is the state of [Options.ThinkingBudget] in one sequence. When it is exhausted, the
// gateway appends the tokens that end the reasoning and continues the sequence, so engines know nothing of it.
type thinkingBudget struct {
	remainingTokens int // negative while the reasoning's last character is being completed
	generatedIDs    []int32
}

// DisableReasoning enforces disabled reasoning with a budget of 0, because a template may ignore enable_thinking.
func (o *Options) DisableReasoning() { o.ThinkingBudget, o.ShouldHideReasoning = new(0), true }

// newThinkingBudget returns nil if r's reasoning is unlimited or disabled.
func (r *Request) newThinkingBudget() *thinkingBudget {
	if r.options.ThinkingBudget == nil || r.parserConfig.ReasoningMode == toolcall.ReasoningDisabled {
		return nil
	}
	return &thinkingBudget{remainingTokens: *r.options.ThinkingBudget}
}

// recordToken charges id if it was generated inside the reasoning, which excludes the opening delimiter.
func (b *thinkingBudget) recordToken(id int32, isInReasoning bool) {
	if b.generatedIDs = append(b.generatedIDs, id); isInReasoning {
		b.remainingTokens--
	}
}

// closePromptReasoning ends the reasoning that the chat template has started if the budget is 0.
func (r *Request) closePromptReasoning(ids []int32) []int32 {
	if budget := r.options.ThinkingBudget; budget == nil || *budget > 0 || r.model.Text.DetectReasoningMode(ids) != toolcall.ReasoningStarted {
		return ids
	}
	return slices.Concat(ids, r.model.Text.GetReasoningCloseIDs())
}

// buildContentGrammar returns the grammar of the output after the reasoning, if [sequence.closeReasoning] needs it.
func (r *Request) buildContentGrammar(chatRequest *ChatRequest) ([]byte, error) {
	if r.newThinkingBudget() == nil || !r.model.replaysGeneratedTokens() {
		return nil, nil
	}
	contentRequest := *r
	contentRequest.parserConfig.ReasoningMode = toolcall.ReasoningDisabled
	return contentRequest.buildGrammar(chatRequest)
}

// replaysGeneratedTokens reports whether m's engine is vLLM, which rebuilds the state of a grammar,
// of penalties and of bad words only by generating every token again.
func (m *ServedModel) replaysGeneratedTokens() bool {
	return m.GrammarFormat == engine.GrammarStructuredOutputs
}

// isBudgetExhausted reports whether the reasoning must end before the next token. It lets
// the model complete a character, because a grammar accepts only valid UTF-8.
func (s *sequence) isBudgetExhausted() bool {
	budget := s.budget
	if budget == nil || budget.remainingTokens > 0 || !s.parser.InReasoning() {
		return false
	}
	var suffix []byte
	for _, id := range budget.generatedIDs[max(0, len(budget.generatedIDs)-utf8.UTFMax):] {
		suffix = append(suffix, s.model.Text.Tokenizer.Bytes(id)...)
	}
	lastRune, size := utf8.DecodeLastRune(suffix)
	return lastRune != utf8.RuneError || size != 1 || budget.remainingTokens <= 1-utf8.UTFMax
}

// closeReasoning emits the tokens that end the reasoning, and advances req past them.
func (s *sequence) closeReasoning(ctx context.Context, req *engine.Request) (isFinished bool, err error) {
	startPosition := len(req.Prompt) + len(s.budget.generatedIDs)
	ids := slices.Concat(req.Prompt, s.budget.generatedIDs, s.model.Text.GetReasoningCloseIDs())
	ids, s.budget = ids[:min(len(ids), req.MaxLen)], nil

	var tokens []engine.Token
	if req.Logprobs {
		if tokens, err = s.scoreTokens(ctx, engine.Request{Prompt: ids, PromptLogprobStart: startPosition, TopLogprobs: req.TopLogprobs}); err != nil {
			return false, err
		}
	}
	for position := startPosition + len(tokens); position < len(ids); position++ {
		tokens = append(tokens, engine.Token{Position: position, ID: ids[position]})
	}
	for _, token := range tokens {
		if isFinished, err := s.handleEvent(ctx, &engine.Event{Kind: engine.EventToken, Token: token, FinishReason: req.GetFinishReason(token)}); isFinished || err != nil {
			return isFinished, err
		}
	}

	req.Generated = ids[len(req.Prompt):]
	if s.model.replaysGeneratedTokens() && req.DependsOnPromptBoundary() {
		// A replay would take as long as the reasoning did, and would diverge at the appended tokens on a worker without a forced prefix.
		req.Prompt, req.Generated, req.Grammar = ids, nil, s.contentGrammar
	}
	return false, nil
}
