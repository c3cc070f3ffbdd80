// Package httpio is the HTTP plumbing that all wire protocols share: access control,
// body decoding, deadlines, server-sent events, rate-limit headers and request logging.
// It knows no protocol's schema; the error format is an [ErrorEncoder].
package httpio

import (
	"encoding/json/v2"
	"net/http"
	"slices"
	"time"

	"kvrelay/internal/inference"

	"go.opentelemetry.io/otel/trace"
)

// A ResponseWriter is the [http.ResponseWriter] of every handler below a [Dispatcher].
// It also holds the state of its request.
type ResponseWriter struct {
	http.ResponseWriter
	controller   *http.ResponseController
	errorEncoder ErrorEncoder
	events       EventWriter
	requestState

	requestID, generatedID string           // see [AssignRequestID]
	caller                 inference.Caller // Tenant is empty if the server has no keys

	status        int  // 0 until the header is written
	isStreaming   bool // the body is server-sent events
	writeDeadline writeDeadline
	err           error

	// Middleware and handlers set the following fields, and the [Recorder] reads them.
	isProbe, isObserved bool
	getTenantLabel      func() string
	span                trace.Span
	model               *inference.ServedModel
	request             *inference.Request
}

func newResponseWriter(base http.ResponseWriter, r *http.Request, errorEncoder ErrorEncoder) *ResponseWriter {
	w := &ResponseWriter{
		ResponseWriter: base,
		controller:     http.NewResponseController(base),
		errorEncoder:   errorEncoder,
		caller:         inference.Caller{ArrivalTime: time.Now()},
	}
	w.events.buffer.send = w.sendEvents
	w.events.response = w
	// Every request needs the deadline, because net/http also reads the body of a rejected one.
	_ = w.controller.SetReadDeadline(w.caller.ArrivalTime.Add(bodyTimeout))
	w.requestID, w.generatedID = AssignRequestID(base, r)
	return w
}

// Caller returns the request's sender. It is complete after [AccessPolicy.Authenticate].
func (w *ResponseWriter) Caller() inference.Caller { return w.caller }

// Events returns the writer for a body of server-sent events.
func (w *ResponseWriter) Events() *EventWriter { return &w.events }

// SetModel attributes the request to model in its log line, metrics and span.
func (w *ResponseWriter) SetModel(model *inference.ServedModel) { w.model = model }

// MarkAsProbe lowers the request's log line to debug level.
func (w *ResponseWriter) MarkAsProbe() { w.isProbe = true }

// WriteHeader records status and sends the header.
func (w *ResponseWriter) WriteHeader(status int) {
	w.status = status
	w.extendWriteDeadline(0)
	w.ResponseWriter.WriteHeader(status)
}

// extendWriteDeadline must precede each write of byteCount bytes.
func (w *ResponseWriter) extendWriteDeadline(byteCount int) {
	if deadline, isChanged := w.writeDeadline.extend(time.Since(w.caller.ArrivalTime), byteCount); isChanged {
		_ = w.controller.SetWriteDeadline(w.caller.ArrivalTime.Add(deadline))
	}
}

// Write sets a new deadline for every writeChunkBytes of data, so that a slow client
// can read a response of any length and a stalled client times out.
func (w *ResponseWriter) Write(data []byte) (int, error) {
	if w.status == 0 {
		w.WriteHeader(http.StatusOK)
	}
	totalBytes := 0
	for chunk := range slices.Chunk(data, writeChunkBytes) {
		w.extendWriteDeadline(len(chunk))
		byteCount, err := w.ResponseWriter.Write(chunk)
		if totalBytes += byteCount; err != nil {
			return totalBytes, inference.ErrClientGone
		}
	}
	return totalBytes, nil
}

// WriteJSON sends a complete response with this status and body. It writes a large body while
// it encodes it. If encoding fails within the first writeChunkBytes, it has sent nothing.
func (w *ResponseWriter) WriteJSON(status int, body any) error {
	buffer := w.newJSONBuffer(status)
	if err := json.MarshalWrite(buffer, body); err != nil {
		return err
	}
	buffer.writeString("\n")
	return buffer.flush()
}

// WriteRawJSON sends a complete response with status 200, whose body is the concatenation of parts.
func (w *ResponseWriter) WriteRawJSON(parts ...string) error {
	buffer := w.newJSONBuffer(http.StatusOK)
	for _, part := range parts {
		buffer.writeString(part)
	}
	return buffer.flush()
}

func (w *ResponseWriter) newJSONBuffer(status int) *outputBuffer {
	return &outputBuffer{send: func(data []byte) error {
		if w.status == 0 {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
		}
		_, err := w.Write(data)
		return err
	}}
}
