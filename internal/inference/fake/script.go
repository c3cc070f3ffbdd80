package fake

import (
	"context"
	"slices"

	"kvrelay/engine"
)

// A Script produces the events of one engine request.
type Script func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool)

// newScoredToken returns id with a logprob that depends only on position.
// Its top candidates are "a", "b" and so on.
func newScoredToken(req engine.Request, position int, id int32) engine.Token {
	token := engine.Token{Position: position, ID: id, Logprob: -float32(position) / 4}
	for i, candidateID := range EncodeBytes("abcdefghijklmnopqrst"[:req.TopLogprobs]) {
		token.TopCandidates = append(token.TopCandidates, engine.Candidate{ID: candidateID, Logprob: -float32(i+1) / 10})
	}
	return token
}

// EmitTokens emits ids and then EOS, until a stop token or the request's MaxLen.
func EmitTokens(ids ...int32) Script {
	eosID := GetEOS()
	return func(_ context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		for position := req.PromptLogprobStart; position > 0 && position < len(req.Prompt); position++ {
			if !yield(&engine.Event{Kind: engine.EventPromptLogprob, Token: newScoredToken(req, position, req.Prompt[position])}, nil) {
				return
			}
		}
		if req.MaxLen == len(req.Prompt) {
			yield(&engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishLength}, nil)
			return
		}
		for i := len(req.Generated); ; i++ {
			id, position := eosID, len(req.Prompt)+i
			if i < len(ids) {
				id = ids[i]
			}
			event := engine.Event{Kind: engine.EventToken, Token: newScoredToken(req, position, id)}
			if slices.Contains(req.StopIDs, id) {
				event.FinishReason = engine.FinishStop
			} else if position+1 == req.MaxLen {
				event.FinishReason = engine.FinishLength
			}
			if !yield(&event, nil) || event.FinishReason != "" {
				return
			}
		}
	}
}

// EmitText is [EmitTokens] with one token for each byte of text.
func EmitText(text string) Script { return EmitTokens(EncodeBytes(text)...) }

// EmitEvents emits events, and then runs nextScript.
func EmitEvents(nextScript Script, events ...engine.Event) Script {
	return func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		for _, event := range events {
			if !yield(&event, nil) {
				return
			}
		}
		nextScript(ctx, req, yield)
	}
}

// RepeatEvent emits event until the consumer stops.
func RepeatEvent(event engine.Event) Script {
	return func(_ context.Context, _ engine.Request, yield func(*engine.Event, error) bool) {
		for {
			if !yield(new(event), nil) {
				return
			}
		}
	}
}

// ReturnError fails the request with err.
func ReturnError(err error) Script {
	return func(_ context.Context, _ engine.Request, yield func(*engine.Event, error) bool) {
		yield(new(engine.Event), err)
	}
}

// WaitForGate runs nextScript after gate is closed, or fails when the context ends.
func WaitForGate(gate <-chan struct{}, nextScript Script) Script {
	return func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		select {
		case <-gate:
			nextScript(ctx, req, yield)
		case <-ctx.Done():
			yield(new(engine.Event), ctx.Err())
		}
	}
}

// BlockUntilCancelled emits nothing, and fails when the context ends.
func BlockUntilCancelled() Script { return WaitForGate(nil, nil) }

// NewTokenEvent returns the event of the token for the first byte of character.
func NewTokenEvent(character string) engine.Event {
	return engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: 1, ID: EncodeBytes(character)[0]}}
}

// NewStageEvent returns the event with which worker starts a stage.
func NewStageEvent(role engine.Role, worker string) engine.Event {
	return engine.Event{Kind: engine.EventStageStarted, Stage: engine.Stage{Role: role, Worker: worker}}
}
