package httpio

import (
	"cmp"
	"net/http"
	"time"

	"kvrelay/internal/inference"
	"kvrelay/internal/quota"
)

// Admit admits req and sets the rate-limit headers, for a handler that does not generate it itself.
func Admit(w *ResponseWriter, service *inference.Service, req *inference.Request) error {
	decision, err := service.Admit(req)
	if err == nil && w.observation != nil {
		w.observation.RecordAdmission(w.getModelName(), req.IsStreamed())
	}
	setRateLimitHeaders(w.Header(), quota.Requests, decision.Requests)
	setRateLimitHeaders(w.Header(), quota.Tokens, decision.Tokens)
	return err
}

// A BackgroundForwarder handles a request in passthrough mode that has "background" set, while it holds
// a CPU slot. body is valid JSON, and newRequest returns the streamed request that forwards a body.
type BackgroundForwarder func(w *ResponseWriter, r *http.Request, body []byte, newRequest func(body []byte) *inference.Request) error

// ExemptFromGenerationLimits is a check that must precede the limit middleware. It leaves only the tenant's
// limit on requests, so that a tenant whose slots or tokens are used up can still read and cancel its responses.
func ExemptFromGenerationLimits(w *ResponseWriter, _ *http.Request) error {
	w.caller.Limits = quota.Limits{RequestsPerMinute: w.caller.Limits.RequestsPerMinute}
	return nil
}

// MarkAsCancellation is a check that must precede the limit middleware. It sets [inference.Caller.IsCancellation].
func MarkAsCancellation(w *ResponseWriter, _ *http.Request) error {
	w.caller.IsCancellation = true
	return nil
}

// An EventSource passes its available events to writeEvent. It returns a channel
// that is closed when it has more, or nil after its last event.
type EventSource func(writeEvent func(name, data []byte) error) (changed <-chan struct{}, _ error)

// StreamResumableEvents sends the events of source, with keep-alive comments, while the client is connected.
// After the header, an error cuts the connection without an event: an error event would take the sequence
// number of one that the client can still get by resuming.
func StreamResumableEvents(w *ResponseWriter, r *http.Request, source EventSource) error {
	// When the read deadline expires, net/http cancels the request's context.
	_ = w.controller.SetReadDeadline(time.Time{})
	w.errorEncoder = silentStreamErrorEncoder{w.errorEncoder}
	events, buffer := &w.events, &w.events.buffer
	writeEvent := func(name, data []byte) error {
		buffer.writeString("event: ")
		_, _ = buffer.Write(name)
		buffer.writeString("\ndata: ")
		_, _ = buffer.Write(data)
		_, err := buffer.Write([]byte("\n\n"))
		return err
	}
	keepAlive := time.NewTicker(keepAliveInterval)
	defer keepAlive.Stop()
	for {
		changed, err := source(writeEvent)
		if err != nil && !w.isStreaming && buffer.countBytes() == 0 {
			return err
		}
		if !w.isStreaming {
			_ = w.sendEvents(nil) // It writes the header, which a client needs even if no event is due.
		}
		keepAlive.Reset(keepAliveInterval)
		if err := cmp.Or(events.Flush(), err); err != nil || changed == nil {
			return err
		}
		select {
		case <-changed:
		case <-r.Context().Done():
			return inference.ErrClientGone
		case <-keepAlive.C:
			buffer.writeString(": ping\n")
		}
	}
}

type silentStreamErrorEncoder struct{ ErrorEncoder }

func (silentStreamErrorEncoder) WriteErrorEvent(*EventWriter, *inference.Error) error { return nil }
