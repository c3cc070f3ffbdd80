package inference

import (
	"context"
	"slices"

	"kvrelay/engine"
	"kvrelay/internal/chat"
)

// decodeToken returns the delta of a token event, and counts the token.
func (s *sequence) decodeToken(event *engine.Event) Delta {
	text, wasInReasoning := "", s.parser.InReasoning()
	if s.options.ShouldIncludeStop || !slices.Contains(s.baseRequest.StopIDs, event.Token.ID) {
		text = s.decoder.Push(event.Token.ID)
		if tokenizer := s.model.Text.Tokenizer; tokenizer.IsSpecial(event.Token.ID) {
			text += s.parser.MarkDelimiterToken(tokenizer.Bytes(event.Token.ID))
		}
	}
	s.result.CompletionTokens++
	delta := s.parseText(text, event.FinishReason)

	isReasoning := wasInReasoning || s.parser.InReasoning()
	if isReasoning {
		s.result.ReasoningTokens++
	}
	if s.budget != nil {
		s.budget.recordToken(event.Token.ID, wasInReasoning)
	}
	token := Token{Token: event.Token}
	if s.offsetDecoder != nil {
		token.TextOffset, _ = s.offsetDecoder.decodeToken(token.ID)
	}
	if (s.options.NeedsLogprobs || s.options.NeedsTokenIDs) && (!isReasoning || !s.options.ShouldHideReasoning) {
		delta.Tokens = []Token{token}
	}
	return delta
}

// parseText returns the delta for text. finishReason is the engine's, or empty.
func (s *sequence) parseText(text string, finishReason engine.FinishReason) Delta {
	if finishReason != "" {
		text += s.decoder.Flush()
	}
	segments := s.parser.Push(text)
	if s.parser.IsDone() {
		finishReason = engine.FinishStop
	}
	if finishReason != "" {
		segments = append(segments, s.parser.Flush(finishReason == engine.FinishLength)...)
	}
	if s.options.ShouldHideReasoning {
		segments = slices.DeleteFunc(segments, func(segment chat.Segment) bool { return segment.Kind == chat.Reasoning })
	}
	// As in vLLM, a stop string that is completed within the first MinTokens tokens is ordinary text.
	segments, stopString := s.stopFilter.Apply(segments, s.result.CompletionTokens > s.options.MinTokens)
	if stopString != "" {
		finishReason = engine.FinishStop
	} else if finishReason != "" {
		segments = append(segments, s.stopFilter.Flush()...)
	}
	// The parser may have read a call after the stop string, which the filter has removed.
	s.hasSentCall = s.hasSentCall || slices.ContainsFunc(segments, func(segment chat.Segment) bool { return segment.Kind == chat.Call })
	if finishReason == engine.FinishStop && s.hasSentCall && s.parser.HasToolCalls() {
		finishReason = FinishToolCalls
	}
	return Delta{Segments: segments, FinishReason: finishReason, StopString: stopString}
}

// addEmptySegments adds the empty segments that clients need. SDKs interpret a chunk without
// a segment as the end of the content or call, and a choice without calls must have content.
func (s *sequence) addEmptySegments(delta *Delta) {
	if len(delta.Segments) == 0 && s.lastSegment.Kind != 0 && (delta.IsFirst || delta.Tokens != nil) {
		delta.Segments = append(delta.Segments, s.lastSegment)
	}
	for _, segment := range delta.Segments {
		s.lastSegment = chat.Segment{Kind: segment.Kind, Index: segment.Index}
		s.hasContentOrCall = s.hasContentOrCall || segment.Kind != chat.Reasoning
	}
	if delta.FinishReason != "" && !s.hasContentOrCall {
		delta.Segments = append(delta.Segments, chat.Segment{Kind: chat.Content})
	}
}

// sendDelta emits delta unless it is empty. The first delta is always emitted, and includes the echo.
func (s *sequence) sendDelta(ctx context.Context, delta Delta) error {
	delta.ChoiceIndex, delta.IsFirst, s.hasSentDelta = s.choiceIndex, !s.hasSentDelta, true
	delta.FingerprintID = s.fingerprintID
	if delta.IsFirst && s.options.ShouldEcho {
		delta.Segments = slices.Insert(delta.Segments, 0, chat.Segment{Kind: chat.Content, Text: s.group.echo.text})
		delta.echoTokens = s.group.echo.tokens
	}
	s.addEmptySegments(&delta)
	if !delta.IsFirst && len(delta.Segments) == 0 && delta.Tokens == nil && delta.FinishReason == "" {
		return nil
	}
	if s.options.NeedsRunningUsage {
		delta.Usage = new(*s.result)
		delta.Usage.PromptTokens = len(s.group.ids)
	}
	return s.emitDelta(ctx, delta)
}
