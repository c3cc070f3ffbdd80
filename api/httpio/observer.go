package httpio

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"kvrelay/internal/inference"
)

// An Observer is notified of every POST request. It is safe for concurrent use.
type Observer interface {
	// StartRequest is called when the tenant's limits have accepted the request, or else when it
	// ends. The request's sequences run with the values of the returned context.
	StartRequest(context.Context, RequestInfo) (context.Context, Observation)
}

// An Observation receives the progress of one request.
type Observation interface {
	// RecordAdmission is called when the request enters the queue of the model with modelName.
	RecordAdmission(modelName string, isStreamed bool)
	// End is called once, after the response.
	End(RequestResult)
}

// RequestInfo identifies a request.
type RequestInfo struct {
	ID          string // the client may have chosen it
	Route       string // a route's pattern and never the client's path; empty if the request reached no route
	TenantLabel string // empty without a valid key
	ArrivalTime time.Time
}

// A RequestResult describes how a request ended.
type RequestResult struct {
	ModelName string // empty if the request selected no model
	Status    int    // as sent, so it is 200 for a stream that failed
	// Err is nil for a successful request. Otherwise Failure is its [inference.ToError]. Both can quote the request.
	Err     error
	Failure *inference.Error
	// Stats is zero if the request's handler did not generate.
	Stats inference.Stats
}

// observerState is the part of a [ResponseWriter] that serves its [Observer].
type observerState struct {
	observer    Observer // may be nil
	observation Observation
	route       string // set only by the observe middleware
}

// startObservation returns r with the observer's context.
func (w *ResponseWriter) startObservation(r *http.Request) *http.Request {
	if w.observer == nil || r.Method != http.MethodPost {
		return r
	}
	var ctx context.Context
	ctx, w.observation = w.observer.StartRequest(r.Context(), w.getRequestInfo(r))
	return r.WithContext(ctx)
}

func (w *ResponseWriter) getRequestInfo(r *http.Request) RequestInfo {
	info := RequestInfo{ID: w.requestID, Route: cmp.Or(w.route, r.Pattern), ArrivalTime: w.caller.ArrivalTime}
	if w.getTenantLabel != nil {
		info.TenantLabel = w.getTenantLabel()
	}
	return info
}

func (w *ResponseWriter) getModelName() string {
	if w.model == nil {
		return ""
	}
	return w.model.Names[0]
}

func (w *ResponseWriter) endObservation(r *http.Request, failure *inference.Error) {
	if w.observer == nil || r.Method != http.MethodPost {
		return
	}
	if w.observation == nil {
		_, w.observation = w.observer.StartRequest(r.Context(), w.getRequestInfo(r))
	}
	result := RequestResult{ModelName: w.getModelName(), Status: w.status, Err: w.err, Failure: failure}
	if w.request != nil {
		result.Stats = w.request.GetStats()
	}
	w.observation.End(result)
}
