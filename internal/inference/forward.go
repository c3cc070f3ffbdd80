package inference

import (
	"cmp"
	"context"
	"iter"

	"kvrelay/engine"
	"kvrelay/engine/queue"
	"kvrelay/kvstore"
)

// NewForwardedRequest returns a request that sends forwardRequest to the Forwarder of model.
// It derives forwardRequest.RootHash from the caller's tenant and cacheSalt.
func NewForwardedRequest(caller Caller, model *ServedModel, forwardRequest engine.ForwardRequest, cacheSalt string, isStreamed bool) *Request {
	forwardRequest.RootHash = kvstore.ComputeRootHash(caller.Tenant, cacheSalt)
	return &Request{
		caller: caller, model: model, options: Options{ChoicesPerPrompt: 1, IsStreamed: isStreamed},
		promptTokenCount: forwardRequest.EstimatePromptTokens(), forwardRequest: &forwardRequest, outputMutex: make(ChannelMutex, 1),
	}
}

// FetchResponse runs a forwarded request that generates no tokens, such as one to
// the worker's tokenizer, and returns its response. It needs no admission.
func (s *Service) FetchResponse(ctx context.Context, req *Request) (response engine.Frame, _ error) {
	req.forwardRequest.ReserveMemory = req.Memory().Grow
	for event, err := range req.model.Forwarder.Forward(ctx, *req.forwardRequest) {
		switch {
		case ctx.Err() != nil:
			return engine.Frame{}, context.Cause(ctx)
		case err != nil:
			return engine.Frame{}, err
		case event.Kind == engine.EventFrames:
			response = event.Frames[0]
		}
	}
	return response, nil
}

// runForwarded is the counterpart of runSequence for a forwarded request.
func (g *generation) runForwarded(ctx context.Context) (err error) {
	defer RecoverToError(&err)
	g.choiceResults[0].PromptTokens = g.promptTokenCount
	for event, err := range g.journal.recordForwardedEvents(g.readEvents(ctx, g.forwardEvents)) {
		if err == nil && event.Kind == engine.EventFrames {
			err = g.emitDelta(ctx, Delta{Frames: event.Frames, FinishReason: event.FinishReason})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// forwardEvents is the [eventSource] of a forwarded request. A worker cannot pause one, so while the
// backlog is full the response stays open and unread, and the worker buffers the rest of it.
func (g *generation) forwardEvents(ctx context.Context, backlog *backlog) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		slot := forwardSlot{reservation: g.admission.reservation}
		defer slot.release()
		if err := slot.acquire(ctx, g.promptTokenCount); err != nil {
			yield(new(engine.Event), err)
			return
		}
		req := *g.forwardRequest
		req.ReserveMemory = func(byteCount int) error {
			if !g.options.IsStreamed {
				slot.release() // The worker has completed the response.
				return g.responseMemory.grow(ctx, byteCount)
			}
			if ok, err := g.responseMemory.tryGrow(byteCount); ok || err != nil {
				return err
			}
			slot.release() // The requests that hold the memory may be waiting for a slot.
			return cmp.Or(g.responseMemory.grow(ctx, byteCount), slot.acquire(ctx, 0))
		}
		for event, err := range g.admission.timer.ObserveEvents(g.model.Forwarder.Forward(ctx, req)) {
			g.recordForwardedEvent(event, &slot)
			if !yield(event, err) {
				return
			}
			if !backlog.isFull.Load() {
				continue
			}
			slot.release()
			if err := cmp.Or(backlog.waitUntilEmpty(ctx), slot.acquire(ctx, 0)); err != nil {
				yield(new(engine.Event), err)
				return
			}
		}
	}
}

// recordForwardedEvent updates the request's result. Until the worker reports its usage, each event with frames counts as one token.
func (g *generation) recordForwardedEvent(event *engine.Event, slot *forwardSlot) {
	result := &g.choiceResults[0]
	switch event.Kind {
	case engine.EventCounters:
		result.Counters.Add(event.Counters)
	case engine.EventStageStarted:
		if result.recordStage(event.Stage); event.Stage.Role == engine.Decode && !g.options.IsStreamed {
			slot.chargeTokens(0) // A non-streamed response has no first token to mark the end of the prefill.
		}
	case engine.EventFrames:
		previousTokenCount := result.CompletionTokens
		result.CompletionTokens++
		if event.FinishReason != "" {
			if usage, ok := event.Frames[len(event.Frames)-1].GetUsage(); ok {
				result.PromptTokens, result.CompletionTokens = usage.PromptTokens, usage.CompletionTokens
			}
		}
		newTokenCount := max(0, result.CompletionTokens-previousTokenCount)
		slot.chargeTokens(newTokenCount)
		g.admission.grant.ChargeTokens(newTokenCount)
	default:
	}
}

// A forwardSlot is the concurrency slot of a forwarded request. Its methods do nothing if the model has no queue.
type forwardSlot struct {
	reservation *queue.Reservation
	slot        *queue.Slot // the last one that was acquired
}

func (s *forwardSlot) acquire(ctx context.Context, promptTokens int) (err error) {
	if s.reservation != nil {
		s.slot, err = s.reservation.AcquireSlot(ctx, promptTokens)
	}
	return err
}

func (s *forwardSlot) chargeTokens(tokenCount int) {
	if s.slot != nil {
		s.slot.ChargeTokens(tokenCount)
	}
}

func (s *forwardSlot) release() {
	if s.slot != nil {
		s.slot.Release()
	}
}
