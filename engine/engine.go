// Package engine is the contract between the gateway, which handles text, and the
// engines, which handle only token ids.
//
// There is one operation: continue a token sequence. A prefill stage is that
// operation paused after one token, a decode stage is the same operation from the
// next position, and failover is the same operation on another worker. A [Request]
// holds every input that determines the next token, so losing an engine loses no
// required state.
package engine

import (
	"context"
	"errors"
	"iter"
)

// An Engine continues token sequences. It is safe for concurrent use.
type Engine interface {
	// Continue runs req while the caller ranges over the result. The stream ends
	// in one of three ways: after an event with a FinishReason; at req.PauseAt,
	// once the sequence's blocks have been passed to the store; or with one error.
	// Breaking out of the loop or cancelling ctx releases the sequence's resources.
	//
	// The event is never nil, not even with an error. The caller may modify it, and must copy
	// it to keep it, because the engine reuses it. The engine does not modify req's slices.
	Continue(ctx context.Context, req Request) iter.Seq2[*Event, error]
}

// Errors that callers match with [errors.Is]. Engines wrap them with details.
var (
	// ErrInvalid marks a request that no engine of this model would accept.
	ErrInvalid = errors.New("invalid request")
	// ErrBusy marks a new request that was rejected because of overload. It may be retried.
	ErrBusy = errors.New("too many requests are in progress")
	// ErrStopped marks a request that was interrupted because its engine is shutting down.
	ErrStopped = errors.New("the engine has stopped")
)

// A Status is a snapshot of an engine's load.
type Status struct {
	Running, Waiting  int // sequences
	MaxRunning        int // 0 if unknown
	Pages, PagesInUse int
	// Progress increases whenever the engine completes any work. An engine that has
	// sequences while Progress stays constant is stalled.
	Progress uint64
	// IsSaveFailing means that the store is reachable, but did not accept the engine's last write.
	IsSaveFailing bool
}
