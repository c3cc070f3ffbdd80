package inference

import (
	"context"
	"iter"
	"slices"

	"kvrelay/engine"
)

// A pausingEngine runs the sequences of one generation. It ends a sequence whose backlog is full,
// which frees its slot and its pages, and continues it when the client has read the backlog.
type pausingEngine struct {
	generation *generation
	inner      engine.Engine
}

func (e pausingEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return e.generation.readEvents(ctx, func(ctx context.Context, backlog *backlog) iter.Seq2[*engine.Event, error] {
		return func(yield func(*engine.Event, error) bool) {
			req.Generated = slices.Clip(req.Generated)
			for e.runUntilPaused(ctx, &req, backlog, yield) {
				if err := backlog.waitUntilEmpty(ctx); err != nil {
					yield(new(engine.Event), err)
					return
				}
			}
		}
	})
}

// runUntilPaused advances req by the events that it yields.
func (e pausingEngine) runUntilPaused(ctx context.Context, req *engine.Request, backlog *backlog, yield func(*engine.Event, error) bool) (isPaused bool) {
	// A worker with an HTTP API may have to replay such a sequence to continue it, which can fail.
	// Its backlog is bounded by its length instead.
	canPause := e.generation.model.Forwarder == nil || !req.DependsOnPromptBoundary()
	isResumed := req.IsContinuation()
	for event, err := range e.inner.Continue(ctx, *req) {
		if isResumed {
			event.Counters.CachedTokens = 0 // This request has computed them.
		}
		if req.Advance(event); !yield(event, err) {
			return false
		}
		if event.Kind == engine.EventToken && canPause && backlog.isFull.Load() {
			return true
		}
	}
	return false
}
