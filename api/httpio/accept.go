package httpio

import (
	"net/http"

	"kvrelay/internal/inference"
	"kvrelay/internal/quota"
)

// requestState is the part of a [ResponseWriter] that describes the request's body and limits.
type requestState struct {
	observerState
	isLimited  bool   // the tenant's limits apply
	isBodyDone bool   // the body was read to its end, or has timed out
	body       []byte // from [ReadBody] until it is decoded

	unreadBodyPrefix []byte
	// bodyBytes is the size of the body, and extensionBytes that of the stored data that the request has loaded.
	bodyBytes, extensionBytes int
	uploadLimiter             *byteRateLimiter // the tenant's
}

// NewLimitMiddleware returns middleware that applies the tenant's limits and the memory budget
// before the body is read, and holds the request's [inference.Grant] while the next handler runs.
// Every route that reads a body needs it, after [AccessPolicy.Authenticate].
func NewLimitMiddleware(service *inference.Service) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return Handler(func(w *ResponseWriter, r *http.Request) error {
			w.isLimited = true
			if r.ContentLength > maxBodyBytes {
				return newBodyTooLargeError()
			}
			ctx, releaseContext := NewClientContext(r)
			defer releaseContext()
			decision, err := service.Accept(ctx, &w.caller, memoryPerBodyByte*int(max(0, r.ContentLength)))
			setRateLimitHeaders(w.Header(), quota.Requests, decision.Requests)
			setRateLimitHeaders(w.Header(), quota.Tokens, decision.Tokens)
			if err != nil {
				return err
			}
			defer w.caller.Grant.Release()
			next.ServeHTTP(w, w.startObservation(r))
			return nil
		})
	}
}
