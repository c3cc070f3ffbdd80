package relay

import (
	"context"
	"errors"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// Metrics may be shared by the relays of several models.
type Metrics struct {
	skippedPrefills, handOffs *prometheus.CounterVec
	failovers                 prometheus.Counter
}

// NewMetrics registers the metrics, unless registerer is nil.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	factory := promauto.With(registerer)
	return &Metrics{
		skippedPrefills: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kvrelay_prefill_skipped_total", Help: "Sequences that skipped the prefill stage.",
		}, []string{"reason"}),
		handOffs: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kvrelay_handoffs_total", Help: "Decode stages after a prefill stage. An empty one lacked blocks of its prompt and loaded none.",
		}, []string{"model", "result"}),
		failovers: factory.NewCounter(prometheus.CounterOpts{
			Name: "kvrelay_failovers_total", Help: "Stages that took over from a worker that died, hung, failed or drained.",
		}),
	}
}

// stageCounters accumulates the counters and block lookups of one stage.
type stageCounters struct {
	engine.Counters
	blockCounts [engine.LookupBad + 1]int // by lookup result
}

func (c *stageCounters) addEvent(ev *engine.Event) {
	c.Add(ev.Counters)
	if ev.BlockRange.Result <= engine.LookupBad {
		c.blockCounts[ev.BlockRange.Result] += ev.BlockRange.BlockCount
	}
}

// countHandOff records the hand-off to lease's worker, which must have reported its counters.
func (r *jobRun) countHandOff(lease *pool.Lease, counters *stageCounters) {
	// A prefix in the worker's own cache, such as a system prompt, must not hide a store
	// failure. For a worker that reports no block lookups, CachedTokens decides.
	result := "ok"
	hasUncachedBlocks := counters.CachedTokens == 0 && counters.blockCounts[engine.LookupCached] < r.route.PromptLen/lease.BlockSize
	if hasUncachedBlocks && counters.BlocksLoaded+counters.blockCounts[engine.LookupLoaded] == 0 {
		result = "empty"
	}
	r.Metrics.handOffs.WithLabelValues(r.Model, result).Inc()
}

// startStageSpan starts a child span if ctx's span is recording, and returns the function that ends it.
func (r *jobRun) startStageSpan(ctx context.Context, role engine.Role, lease *pool.Lease, counters *stageCounters) func(error) {
	parent, startPosition := trace.SpanFromContext(ctx), r.route.Len
	if !parent.IsRecording() {
		return func(error) {}
	}
	_, span := parent.TracerProvider().Tracer("kvrelay").Start(ctx, string(role), trace.WithSpanKind(trace.SpanKindClient))
	return func(err error) {
		span.SetAttributes(
			attribute.String("kvrelay.worker", lease.Name), attribute.Int("kvrelay.choice", r.route.Choice),
			attribute.Int("kvrelay.position", startPosition), attribute.Int("kvrelay.completion_tokens", r.route.Len-startPosition),
			attribute.Int("kvrelay.blocks_loaded", counters.BlocksLoaded), attribute.Int("kvrelay.blocks_bad", counters.BlocksBad),
			attribute.Int("kvrelay.tokens_recomputed", counters.TokensRecomputed),
		)
		if err != nil && ctx.Err() == nil {
			span.SetStatus(codes.Error, describeErrorKind(errors.Join(err, context.Cause(lease.Context()))))
		}
		span.End()
	}
}

// describeErrorKind omits the worker's message, which may quote the request.
func describeErrorKind(err error) string {
	for _, kind := range []error{engine.ErrLost, engine.ErrStopped, engine.ErrBusy, engine.ErrInvalid, engine.ErrUnsupported, engine.ErrDiverged, errFingerprintMismatch} {
		if errors.Is(err, kind) {
			return kind.Error()
		}
	}
	return "the worker failed"
}
