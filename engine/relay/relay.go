// Package relay runs jobs on a pool of workers. A prefill worker computes a prompt
// and saves its blocks; a decode worker loads the blocks and generates the output.
// If either is lost, another worker continues.
//
// The relay selects workers and retries. A [Job] owns the payload and records the
// output, so a failover depends neither on the stored blocks nor on the previous worker.
package relay

import (
	"cmp"
	"context"
	"iter"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// A Job is one sequence or one forwarded request. One goroutine uses it at a time.
type Job interface {
	// GetRoute describes the remaining work.
	GetRoute() Route
	// RunStage runs the remaining work of role on lease's worker, in lease's context.
	// The stream ends without an error only if that work is complete.
	RunStage(role engine.Role, lease *pool.Lease) iter.Seq2[*engine.Event, error]
	// Advance records an event of the current stage that the relay has accepted.
	Advance(*engine.Event)
	// CanResume reports whether another worker could continue after the recorded events.
	CanResume() bool
}

// A Route holds the properties of a job that worker selection depends on.
type Route struct {
	// PrefixHashes covers the first Len tokens.
	PrefixHashes *pool.PrefixHashes
	Pin          *engine.FingerprintPin
	// These are in tokens. For a forwarded request, all are estimates, and MaxLen is 0 until it has output.
	PromptLen, Len, MaxLen int
	Choice                 int
	TenantID               uint64 // of the request's [engine.Share]

	// IsUnsplittable means that one worker must do both prefill and decode.
	IsUnsplittable bool
	// BypassesCache means that the prompt is computed even if it is cached, as for prompt logprobs.
	BypassesCache bool
	// IsPaused means that the job has reached the length at which its caller stops it.
	IsPaused bool
}

// Config holds the settings of a relay.
type Config struct {
	Pool         *pool.Pool
	Capabilities engine.Capabilities // of the pool's workers
	// MinPrefillTokens is the number of uncached prompt tokens below which
	// the prefill stage is skipped. 0 means one block, and enables HandOffPolicy.
	MinPrefillTokens int
	HandOffPolicy    *HandOffPolicy // of Pool; nil for one without measurements
	Metrics          *Metrics       // nil for none
	Model            string         // the model label of the metrics
}

// A Relay accepts every job; package queue bounds their number.
// It implements [engine.Engine] if its workers' sessions do.
type Relay struct{ cfg Config }

// New returns a relay.
func New(cfg Config) *Relay {
	if cfg.Metrics == nil {
		cfg.Metrics = NewMetrics(nil)
	}
	cfg.HandOffPolicy = cmp.Or(cfg.HandOffPolicy, new(HandOffPolicy))
	for _, result := range []string{"ok", "empty"} {
		cfg.Metrics.handOffs.WithLabelValues(cfg.Model, result) // A series must exist for rate() to see its first increment.
	}
	return &Relay{cfg: cfg}
}

// NewNativeBackend returns the backend of cfg.Pool, whose workers must run kvrelay's own engine.
func NewNativeBackend(cfg Config) engine.Backend {
	cfg.Capabilities = engine.GetNativeCapabilities()
	return engine.Backend{Engine: New(cfg), Capabilities: cfg.Capabilities}
}

// Run runs job while the caller ranges over the result, which ends as [engine.Engine.Continue]'s does.
func (r *Relay) Run(ctx context.Context, job Job) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		run := &jobRun{Config: &r.cfg, job: job, route: job.GetRoute(), yield: yield}
		if err := run.runToCompletion(ctx); err != nil {
			yield(new(engine.Event), err)
		}
	}
}

// Continue implements [engine.Engine].
func (r *Relay) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		r.Run(ctx, r.NewTokenJob(req, continueOnEngine))(yield)
	}
}

func continueOnEngine(_ engine.Role, lease *pool.Lease, req engine.Request) iter.Seq2[*engine.Event, error] {
	return lease.Session.(engine.Engine).Continue(lease.Context(), req)
}
