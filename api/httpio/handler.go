package httpio

import (
	"net/http"
	"sync/atomic"

	"kvrelay/engine"
	"kvrelay/internal/inference"
)

// A Handler is an [http.Handler] below a [Dispatcher], which reports its error to the client.
type Handler func(*ResponseWriter, *http.Request) error

func (h Handler) ServeHTTP(base http.ResponseWriter, r *http.Request) {
	w := base.(*ResponseWriter)
	if err := h(w, r); err != nil {
		w.err = err
	}
}

// NewCheckMiddleware returns middleware that calls the next handler only if check returns nil.
func NewCheckMiddleware(check Handler) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return Handler(func(w *ResponseWriter, r *http.Request) error {
			err := check(w, r)
			if err == nil {
				next.ServeHTTP(w, r)
			}
			return err
		})
	}
}

// A Dispatcher is the [http.Handler] above all middleware and handlers.
type Dispatcher struct {
	Router http.Handler
	// DefaultErrorEncoder applies unless the route selects another with [NewErrorEncoderMiddleware].
	DefaultErrorEncoder ErrorEncoder
	Recorder            *Recorder

	discarderCount atomic.Int32 // calls of discardBody in progress
	discardLimiter byteRateLimiter
}

// ServeHTTP calls the router with a [ResponseWriter], reports a handler's error or panic to the client, and records the request.
func (d *Dispatcher) ServeHTTP(base http.ResponseWriter, r *http.Request) {
	w := newResponseWriter(base, r, d.DefaultErrorEncoder)
	w.observer = d.Recorder.Observer
	shouldDiscardBody := r.Method != http.MethodPost && prepareUnreadBody(w, r) // Only POST routes read a body.
	func() {
		defer inference.RecoverToError(&w.err)
		d.Router.ServeHTTP(w, r.WithContext(engine.WithRequestID(r.Context(), w.requestID)))
	}()

	isIncomplete, failure := w.err != nil && w.status != 0, &inference.Error{}
	if w.err != nil {
		failure = inference.ToError(w.err)
		shouldDiscardBody = shouldDiscardBody || prepareUnreadBody(w, r)
		w.writeError(failure)
	}
	d.Recorder.recordRequest(w, r, failure)
	if shouldDiscardBody {
		d.discardBody(w, r)
	}
	if isIncomplete {
		// SDKs treat a cleanly terminated body as success.
		panic(http.ErrAbortHandler)
	}
}
