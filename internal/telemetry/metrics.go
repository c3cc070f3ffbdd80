// Package telemetry defines the gateway's Prometheus metrics for requests and the KV cache.
// Package otlp exports traces. No label value contains text from a client.
package telemetry

import (
	"context"
	"iter"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kvrelay/engine"
)

// An Outcome is how a request ended.
type Outcome string

// The values of the label "outcome".
const (
	OK          Outcome = "ok"
	ClientError Outcome = "client_error"
	RateLimited Outcome = "rate_limited"
	Overloaded  Outcome = "overloaded"
	Unavailable Outcome = "unavailable"
	Cancelled   Outcome = "cancelled"
	Error       Outcome = "error"
)

// Metrics holds the request metrics of all models.
type Metrics struct {
	timeToFirstToken, interTokenLatency *prometheus.HistogramVec
	requests, tokens, queueRejections   *prometheus.CounterVec
	tenants                             *tenantRegistry
	factory                             promauto.Factory
}

// NewMetrics registers the metrics, unless registerer is nil.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	factory := promauto.With(registerer)
	newHistogram := func(name, help string, buckets ...float64) *prometheus.HistogramVec {
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, []string{"model"})
	}
	newCounter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	metrics := &Metrics{
		timeToFirstToken: newHistogram("kvrelay_time_to_first_token_seconds", "Time from a request's arrival to its first token, including queue time.",
			.005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300),
		interTokenLatency: newHistogram("kvrelay_token_gap_seconds", "Time between consecutive tokens of a sequence, including hand-offs and failovers.",
			.001, .0025, .005, .01, .025, .05, .075, .1, .15, .25, .5, 1, 2.5, 5, 10, 30),
		requests:        newCounter("kvrelay_requests_total", "Generation requests, by outcome.", "model", "outcome"),
		tokens:          newCounter("kvrelay_tokens_total", "Tokens of finished requests. Cached tokens are a subset of prompt tokens.", "model", "kind"),
		queueRejections: newCounter("kvrelay_queue_refused_total", "Requests rejected because the queue was full.", "model"),
		tenants:         newTenantRegistry(factory), factory: factory,
	}
	metrics.initOutcomeSeries("")
	return metrics
}

// Factory returns the factory that registers further metrics with those of m.
func (m *Metrics) Factory() promauto.Factory { return m.factory }

// initOutcomeSeries creates model's series at 0, because rate() misses the increment that creates a series.
func (m *Metrics) initOutcomeSeries(model string) {
	for _, outcome := range []Outcome{OK, ClientError, RateLimited, Overloaded, Unavailable, Cancelled, Error} {
		m.requests.WithLabelValues(model, string(outcome))
	}
}

// RecordOutcome counts a request. model is nil if the request ended before its model was resolved.
func (m *Metrics) RecordOutcome(model *ModelMetrics, outcome Outcome) {
	label := ""
	if model != nil {
		label = model.label
	}
	m.requests.WithLabelValues(label, string(outcome)).Inc()
}

// ObserveMemoryBudget exports the state of the memory budget. Call it once.
func (m *Metrics) ObserveMemoryBudget(getUsage func() (usedBytes, capacityBytes int)) {
	m.factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "kvrelay_request_memory_bytes", Help: "Memory that requests in progress have reserved."},
		func() float64 { usedBytes, _ := getUsage(); return float64(usedBytes) })
	m.factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "kvrelay_request_memory_budget_bytes", Help: "Memory that requests in progress may reserve."},
		func() float64 { _, capacityBytes := getUsage(); return float64(capacityBytes) })
}

// SanitizeLabel converts a model name to a valid label value.
func SanitizeLabel(model string) string { return strings.ToValidUTF8(model, "?") }

// ModelMetrics holds the series of one model.
type ModelMetrics struct {
	label                                                         string
	timeToFirstToken, interTokenLatency                           prometheus.Observer
	promptTokens, cachedTokens, completionTokens, queueRejections prometheus.Counter
}

// GetModelMetrics returns the series of the served model name, and creates any that are missing.
func (m *Metrics) GetModelMetrics(name string) *ModelMetrics {
	label := SanitizeLabel(name)
	m.initOutcomeSeries(label)
	return &ModelMetrics{
		label: label, timeToFirstToken: m.timeToFirstToken.WithLabelValues(label), interTokenLatency: m.interTokenLatency.WithLabelValues(label),
		promptTokens: m.tokens.WithLabelValues(label, "prompt"), cachedTokens: m.tokens.WithLabelValues(label, "cached"),
		completionTokens: m.tokens.WithLabelValues(label, "completion"), queueRejections: m.queueRejections.WithLabelValues(label),
	}
}

// RecordQueueRejection counts a request that was rejected because the queue was full.
func (m *ModelMetrics) RecordQueueRejection() { m.queueRejections.Inc() }

// RecordUsage counts a request's tokens.
func (m *ModelMetrics) RecordUsage(promptTokens, cachedTokens, completionTokens int) {
	m.promptTokens.Add(float64(max(promptTokens, 0)))
	m.cachedTokens.Add(float64(max(cachedTokens, 0)))
	m.completionTokens.Add(float64(max(completionTokens, 0)))
}

// A RequestTimer times the tokens of one request. It is safe for concurrent use.
type RequestTimer struct {
	model            *ModelMetrics
	arrivalTime      time.Time
	timeToFirstToken atomic.Int64 // a time.Duration; 0 before the first token
	stageCount       atomic.Int64
}

// StartRequestTimer returns a timer for a request that was received at arrivalTime.
func (m *ModelMetrics) StartRequestTimer(arrivalTime time.Time) *RequestTimer {
	return &RequestTimer{model: m, arrivalTime: arrivalTime}
}

// recordToken records a token's latency, and returns the time since arrivalTime.
// previousElapsed is its result for the sequence's previous token, or 0 for the first.
func (t *RequestTimer) recordToken(previousElapsed time.Duration) time.Duration {
	elapsed := max(time.Since(t.arrivalTime), 1)
	if previousElapsed != 0 {
		t.model.interTokenLatency.Observe((elapsed - previousElapsed).Seconds())
	} else if t.timeToFirstToken.CompareAndSwap(0, int64(elapsed)) {
		t.model.timeToFirstToken.Observe(elapsed.Seconds())
	}
	return elapsed
}

// GetTimeToFirstToken returns the time to the first token, or 0 if there has been none.
func (t *RequestTimer) GetTimeToFirstToken() time.Duration {
	return time.Duration(t.timeToFirstToken.Load())
}

// GetStageCount returns the number of stages started by all of the request's sequences.
func (t *RequestTimer) GetStageCount() int { return int(t.stageCount.Load()) }

// WrapEngine returns inner with [RequestTimer.ObserveEvents] applied to every sequence.
func (t *RequestTimer) WrapEngine(inner engine.Engine) engine.Engine {
	return instrumentedEngine{t, inner}
}

type instrumentedEngine struct {
	timer  *RequestTimer
	engine engine.Engine
}

func (e instrumentedEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return e.timer.ObserveEvents(e.engine.Continue(ctx, req))
}

// ObserveEvents returns one sequence's events, and times their tokens and counts their stages.
// An event with frames counts as one token.
func (t *RequestTimer) ObserveEvents(events iter.Seq2[*engine.Event, error]) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		var previousElapsed time.Duration
		for ev, err := range events {
			switch ev.Kind {
			case engine.EventToken, engine.EventFrames:
				previousElapsed = t.recordToken(previousElapsed)
			case engine.EventStageStarted:
				t.stageCount.Add(1)
			default:
			}
			if !yield(ev, err) {
				return
			}
		}
	}
}
