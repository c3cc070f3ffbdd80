package httpio

import (
	"crypto/rand"
	"net/http"
	"strings"

	"kvrelay/engine"
)

const requestIDHeader = "X-Request-Id"

// AssignRequestID sets the X-Request-Id header of w, and returns its value as requestID. That is
// the header of r if it is valid, and otherwise generatedID, which is always random.
func AssignRequestID(w http.ResponseWriter, r *http.Request) (requestID, generatedID string) {
	generatedID = strings.ToLower(rand.Text())
	if requestID = r.Header.Get(requestIDHeader); !engine.IsValidRequestID(requestID) {
		requestID = generatedID
	}
	w.Header().Set(requestIDHeader, requestID)
	return requestID, generatedID
}

// RequestID returns the value of the response's X-Request-Id header. The client may have chosen it.
func (w *ResponseWriter) RequestID() string { return w.requestID }

// GeneratedID returns the random id from which the ids of response objects are derived.
func (w *ResponseWriter) GeneratedID() string { return w.generatedID }
