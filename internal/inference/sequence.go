package inference

import (
	"context"
	"errors"
	"sync"
	"unicode/utf8"

	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/toolcall"
)

// A choiceGroup is the choices of one prompt. The first choice computes the
// prompt's blocks and logprobs for the whole group.
type choiceGroup struct {
	prompt
	firstChoiceIndex int

	echo          promptEcho // read-only after the handoff
	handoffDone   chan struct{}
	signalHandoff func()
}

func newChoiceGroup(prompt prompt, firstChoiceIndex int) *choiceGroup {
	group := &choiceGroup{prompt: prompt, firstChoiceIndex: firstChoiceIndex, handoffDone: make(chan struct{})}
	group.signalHandoff = sync.OnceFunc(func() { close(group.handoffDone) })
	return group
}

// waitForHandoff reports whether the additional choices should start.
func (g *choiceGroup) waitForHandoff(ctx context.Context) bool {
	select {
	case <-g.handoffDone:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// A sequence converts the engine events of one choice to deltas.
type sequence struct {
	*generation
	group       *choiceGroup
	choiceIndex int
	result      *Result

	decoder       *chat.Decoder
	offsetDecoder *offsetDecoder // nil unless the request needs logprobs
	parser        *toolcall.Parser
	stopFilter    *chat.StopFilter
	budget        *thinkingBudget // nil if the reasoning is unlimited or has been closed

	// hasComputedPrompt means that this request has computed the prompt's blocks, so loading them is no cache hit.
	hasComputedPrompt bool

	fingerprintID       string       // of the current stage's worker
	hasSentDelta        bool         // sendDelta has been called
	lastSegment         chat.Segment // only its kind and index
	hasSignalledHandoff bool
	hasSentCall         bool
	hasContentOrCall    bool // a segment other than reasoning has been sent
}

// runSequence generates one choice of group.
//
// Its frame and those of its callers last as long as a stream, so they keep large values on the heap or in
// callees. The runtime halves a 32 KiB stack only if less than about 7 KiB of it is in use.
func (g *generation) runSequence(ctx context.Context, group *choiceGroup, indexInGroup int) (err error) {
	defer RecoverToError(&err)
	if err := ctx.Err(); err != nil {
		return err
	}
	seq := g.newSequence(group, indexInGroup)
	defer seq.parser.Close()
	req := seq.prepareRequest(indexInGroup)
	if indexInGroup == 0 && g.options.PromptLogprobCount != nil {
		if err := seq.scorePrompt(ctx); err != nil {
			return err
		}
	}
	isFinished, err := seq.consumeEvents(ctx, req)
	if err == nil && !isFinished {
		if isFinished, err = seq.closeReasoning(ctx, req); err == nil && !isFinished {
			_, err = seq.consumeEvents(ctx, req)
		}
	}
	if err == nil {
		group.signalHandoff()
	}
	return err
}

// newSequence returns a sequence whose parser the caller must close.
func (g *generation) newSequence(group *choiceGroup, indexInGroup int) *sequence {
	tokenizer, choiceIndex := g.model.Text.Tokenizer, group.firstChoiceIndex+indexInGroup
	seq := &sequence{
		generation: g, group: group, choiceIndex: choiceIndex, result: &g.choiceResults[choiceIndex],
		decoder: chat.NewDecoder(tokenizer), parser: toolcall.NewParser(g.parserConfig), stopFilter: chat.NewStopFilter(g.options.StopStrings),
		budget: g.newThinkingBudget(), hasComputedPrompt: indexInGroup > 0,
	}
	seq.decoder.SetPrompt(group.ids)
	seq.stopFilter.ShouldIncludeStop = g.options.ShouldIncludeStop
	if g.parserConfig.IsVerbatim() {
		seq.lastSegment.Kind = chat.Content // the only kind that this parser emits
	}
	return seq
}

// prepareRequest returns the engine's request, and prepares the echo and the text offsets that it needs.
func (s *sequence) prepareRequest(indexInGroup int) *engine.Request {
	group, tokenizer, req := s.group, s.model.Text.Tokenizer, new(s.baseRequest)
	req.Prompt, req.MinLen, req.MaxLen, req.Choice = group.ids, group.minLen, group.maxLen, indexInGroup
	if indexInGroup == 0 {
		s.result.PromptTokens = len(group.ids)
		if s.options.ShouldEcho {
			group.echo = group.buildEcho(tokenizer, req.Logprobs)
		}
		if s.options.ShouldEcho && req.Logprobs {
			req.PromptLogprobStart = 1
		}
	}
	if req.Logprobs {
		s.offsetDecoder = newOffsetDecoder(tokenizer, utf8.RuneCountInString(group.echo.text))
		s.offsetDecoder.decoder.SetPrompt(group.ids)
	}
	return req
}

// consumeEvents runs req until the sequence finishes or exhausts its thinking budget.
func (s *sequence) consumeEvents(ctx context.Context, req *engine.Request) (isFinished bool, _ error) {
	for event, err := range s.engine.Continue(ctx, *req) {
		if err != nil {
			return false, err
		}
		if s.hasSentDelta && !s.hasSignalledHandoff {
			s.hasSignalledHandoff = true
			s.group.signalHandoff()
		}
		if isFinished, err := s.handleEvent(ctx, event); isFinished || err != nil || s.isBudgetExhausted() {
			s.hasComputedPrompt = true
			return isFinished, err
		}
	}
	return false, errors.New("the engine ended a sequence without a finish reason")
}

// recordEvent adds a stage or counters to the result.
func (s *sequence) recordEvent(event *engine.Event) {
	switch event.Kind {
	case engine.EventStageStarted:
		s.result.recordStage(event.Stage)
		s.fingerprintID = event.Stage.FingerprintID
	case engine.EventCounters:
		if s.hasComputedPrompt {
			event.Counters.CachedTokens = 0
		}
		s.result.Counters.Add(event.Counters)
	default:
	}
}

func (s *sequence) handleEvent(ctx context.Context, event *engine.Event) (isFinished bool, err error) {
	switch event.Kind {
	case engine.EventPromptLogprob:
		s.group.echo.tokens[event.Token.Position].Token = event.Token
	case engine.EventToken:
		delta := s.decodeToken(event)
		delta.HasSuccessor = event.HasSuccessor
		return delta.FinishReason != "", s.sendDelta(ctx, delta)
	case engine.EventFinished:
		return true, s.sendDelta(ctx, s.parseText("", event.FinishReason))
	default:
		s.recordEvent(event)
	}
	return false, nil
}
