package httpio

import (
	"errors"
	"net/http"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/telemetry"

	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

// A Recorder logs every request, and counts and traces the observed ones.
type Recorder struct {
	Log      zerolog.Logger
	Metrics  *telemetry.Metrics
	Tracer   trace.Tracer // nil disables tracing
	Observer Observer     // may be nil
}

// NewObserveMiddleware returns middleware that counts and traces the requests of route.
func (rec *Recorder) NewObserveMiddleware(route string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return Handler(func(w *ResponseWriter, r *http.Request) error {
			w.isObserved, w.route = true, route
			if rec.Tracer != nil {
				ctx := propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header))
				ctx, w.span = rec.Tracer.Start(ctx, r.Method+" "+route, trace.WithSpanKind(trace.SpanKindServer), trace.WithTimestamp(w.caller.ArrivalTime),
					trace.WithAttributes(attribute.String("http.request.method", r.Method), attribute.String("http.route", route)))
				r = r.WithContext(ctx)
			}
			next.ServeHTTP(w, r)
			return nil
		})
	}
}

// recordRequest writes the request's log line, outcome counter and span. failure is the
// zero value for a successful request. Its Message is omitted, because it may quote the request.
func (rec *Recorder) recordRequest(w *ResponseWriter, r *http.Request, failure *inference.Error) {
	w.endObservation(r, failure)
	level := zerolog.InfoLevel
	switch {
	case failure.Kind == inference.KindInternal:
		level = zerolog.ErrorLevel
	case w.isProbe:
		level = zerolog.DebugLevel
	}

	attributes := w.getLogAttributes(failure)
	line := rec.Log.WithLevel(level).Str("method", inference.TruncateText(r.Method)).Str("path", inference.TruncateText(r.URL.Path)).
		Int("status", w.status).Int64("ms", time.Since(w.caller.ArrivalTime).Milliseconds())
	for _, field := range attributes {
		if field.Value.Type() == attribute.INT64 {
			line.Int64(string(field.Key), field.Value.AsInt64())
		} else {
			line.Str(string(field.Key), field.Value.AsString())
		}
	}
	if w.isObserved {
		var modelMetrics *telemetry.ModelMetrics
		if w.model != nil {
			modelMetrics = w.model.Metrics()
		}
		rec.Metrics.RecordOutcome(modelMetrics, w.classifyOutcome(failure))
	}
	if w.isLimited {
		rec.Metrics.GetTenantMetrics(w.caller.GetLabel()).RecordRequest(w.classifyRejection(failure))
	}
	if w.span != nil {
		line.Stringer("trace_id", w.span.SpanContext().TraceID())
		w.endSpan(attributes, failure)
	}
	if !errors.As(w.err, new(*inference.Error)) {
		line.Err(w.err)
	}
	line.Msg("request")
}

// getLogAttributes returns the fields that the log line and the span share. None contains a client's text.
func (w *ResponseWriter) getLogAttributes(failure *inference.Error) (attributes []attribute.KeyValue) {
	addString := func(key, value string) {
		if value != "" {
			attributes = append(attributes, attribute.String(key, value))
		}
	}
	addInt := func(key string, value int) { attributes = append(attributes, attribute.Int(key, value)) }

	addString("id", w.requestID)
	if w.generatedID != w.requestID {
		addString("generated_id", w.generatedID)
	}
	if w.getTenantLabel != nil {
		addString("tenant", w.getTenantLabel())
	}
	if w.model != nil {
		addString("model", telemetry.SanitizeLabel(w.model.Names[0]))
	}
	if w.isObserved {
		addString("outcome", string(w.classifyOutcome(failure)))
	}
	addString("code", failure.Code)
	addString("limit", string(failure.ExceededLimit))
	if w.request == nil {
		return attributes
	}
	stats := w.request.GetStats()
	addInt("queue_ms", int(stats.QueueTime.Milliseconds()))
	if stats.TimeToFirstToken > 0 {
		addInt("first_token_ms", int(stats.TimeToFirstToken.Milliseconds()))
	}
	addInt("legs", stats.StageCount)
	addString("prefill", stats.PrefillWorker)
	addString("decode", stats.DecodeWorker)
	addInt("prompt_tokens", stats.PromptTokens)
	addInt("cached_tokens", stats.Counters.CachedTokens)
	addInt("completion_tokens", stats.CompletionTokens)
	addInt("blocks_loaded", stats.Counters.BlocksLoaded)
	addInt("blocks_bad", stats.Counters.BlocksBad)
	addInt("tokens_recomputed", stats.Counters.TokensRecomputed)
	addInt("preemptions", stats.Counters.Preemptions)
	addInt("failovers", stats.Counters.Failovers)
	return attributes
}

// classifyOutcome uses failure and not the sent status, which is 200 for a stream that failed.
func (w *ResponseWriter) classifyOutcome(failure *inference.Error) telemetry.Outcome {
	switch failure.Kind {
	case 0:
		return telemetry.OK
	case inference.KindCancelled:
		return telemetry.Cancelled
	case inference.KindRateLimited:
		return telemetry.RateLimited
	case inference.KindInternal:
		return telemetry.Error
	case inference.KindOverloaded, inference.KindUnavailable:
		if errors.Is(w.err, engine.ErrBusy) || failure.ExceededLimit != "" {
			return telemetry.Overloaded
		}
		return telemetry.Unavailable
	default:
		return telemetry.ClientError
	}
}

// classifyRejection returns the limit that rejected the request, or an empty reason.
func (w *ResponseWriter) classifyRejection(failure *inference.Error) telemetry.RejectionReason {
	switch {
	case failure.ExceededLimit != "":
		return telemetry.RejectionReason(failure.ExceededLimit)
	case failure.Kind == inference.KindRequestTooLarge:
		return telemetry.RejectedSize
	case errors.Is(w.err, engine.ErrBusy):
		return telemetry.RejectedQueue
	}
	return ""
}

func (w *ResponseWriter) endSpan(attributes []attribute.KeyValue, failure *inference.Error) {
	for i := range attributes {
		attributes[i].Key = "kvrelay." + attributes[i].Key
	}
	w.span.SetAttributes(append(attributes, attribute.Int("http.response.status_code", w.status))...)
	if w.err != nil && GetStandardStatus(failure) >= http.StatusInternalServerError {
		w.span.SetStatus(codes.Error, failure.Code)
	}
	w.span.End()
}
