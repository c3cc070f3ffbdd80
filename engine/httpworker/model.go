// Package httpworker lets the relay use inference servers that have an OpenAI-style HTTP API.
//
// A [Worker] is one server, and a [Model] is a pool of them. This package implements the common
// parts: connections, health, event streams, forwarded requests and the hand-off state
// between stages. A [Dialect] implements the parts that are specific to one type of server.
package httpworker

import (
	"context"
	"iter"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/internal/telemetry"
)

// A Dialect adapts one kind of server. It is safe for concurrent use.
type Dialect interface {
	// ProbeServer returns the server's state. previous is the last one that it returned for
	// this server, or the zero value. The error is an [engine.ErrLost] if the server does not respond.
	ProbeServer(ctx context.Context, client *Client, previous ServerState) (ServerState, error)
	// PlanRequest decides how to forward a request, or rejects one that must not be sent to a server.
	PlanRequest(*engine.ForwardRequest) (RequestPlan, error)
	// BuildRequest returns the body to send for a stage.
	BuildRequest(StageInput) []byte
	// ParseResponse parses a response body or one event. It returns the error that the response reports, if any.
	ParseResponse(Response) (StageOutput, error)
}

// A RequestPlan describes how the stages of one forwarded request run.
type RequestPlan struct {
	// Patch applies to every stage.
	Patch JSONPatch
	// CanSplit allows a prefill stage.
	CanSplit bool
	// ForbidsReplay means that no other worker continues a stream that has delivered output.
	ForbidsReplay bool
	// HasNoTokenLimit means that the server generates until its context is full.
	HasNoTokenLimit bool
	// HidesTokenIDs means that Patch requests token ids, and the client did not.
	HidesTokenIDs bool
	// CanForcePrefix allows [StageInput.ForcedPrefixes], on a worker that supports them.
	CanForcePrefix bool
	// CanStreamPrefill allows [StageInput.StreamsFirstToken] on such a worker. The server accepts the
	// decode stage of a valid prefill stage if its context has capacity for ReservedTokenCount after the prompt.
	CanStreamPrefill   bool
	ReservedTokenCount int
}

// A Model runs requests on a pool whose workers are all [Worker]s of one dialect.
type Model struct {
	Relay    *relay.Relay
	Pool     *pool.Pool
	Dialect  Dialect
	Counters *telemetry.CacheCounters
}

// Run is [relay.Relay.Run] for a job whose stages share handOff.
func (m *Model) Run(ctx context.Context, job relay.Job, handOff *HandOff) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		defer m.releaseHandOff(ctx, job, handOff)
		for ev, err := range m.Relay.Run(ctx, job) {
			if ev.Kind == engine.EventCounters {
				m.Counters.Add(ev.Counters)
			}
			if !yield(ev, err) {
				return
			}
		}
	}
}

// releaseHandOff starts and cancels a decode stage if no worker has received handOff's parameters,
// because nothing else frees the prefill worker's blocks before they expire.
func (m *Model) releaseHandOff(ctx context.Context, job relay.Job, handOff *HandOff) {
	if !handOff.holdsBlocks {
		return
	}
	cancelledCtx, cancel := context.WithCancel(ctx)
	cancel()
	lease := m.Pool.AcquireLease(cancelledCtx, pool.Selector{Role: engine.Decode, PrefixHashes: job.GetRoute().PrefixHashes, AllowUnhealthy: true})
	if lease == nil {
		return
	}
	defer lease.Release()
	job.RunStage(engine.Decode, lease)(func(*engine.Event, error) bool { return false })
}
