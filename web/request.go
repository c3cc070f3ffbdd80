package web

import (
	"cmp"
	"container/list"
	"context"
	"slices"

	"kvrelay/api/httpio"
)

const (
	// A request retains the traces of its first minTraceCount sequences, and those with a fault up to maxTraceCount.
	minTraceCount = 2
	maxTraceCount = 4
)

type outcome string

// A running request or sequence has the empty outcome.
const (
	outcomeDone      outcome = "done"
	outcomeCancelled outcome = "cancelled"
	outcomeRejected  outcome = "rejected"
	outcomeFailed    outcome = "failed"
)

// A requestRow is one row of the page's request list.
type requestRow struct {
	Serial       int    `json:"serial"` // unique, unlike ID
	ID           string `json:"id,omitzero"`
	Tenant       string `json:"tenant,omitzero"`
	Route        string `json:"route,omitzero"`
	Model        string `json:"model,omitzero"`
	IsPlayground bool   `json:"isPlayground,omitzero"`
	IsBackground bool   `json:"isBackground,omitzero"` // its sequences outlived the HTTP request
	IsFaulty     bool   `json:"isFaulty,omitzero"`
	IsSlowest    bool   `json:"isSlowest,omitzero"` // set only in a snapshot

	StartTime milliseconds `json:"startTimeMs"`
	EndTime   milliseconds `json:"endTimeMs"`
	TTFT      milliseconds `json:"ttftMs,omitzero"`
	Outcome   outcome      `json:"outcome"`
	Failure   failure      `json:"failure,omitzero"`

	tokenUsage            // of the ended sequences
	SequenceCount int     `json:"sequenceCount,omitzero"`
	Sequences     []trace `json:"sequences"` // set only in a snapshot
}

type tokenUsage struct {
	PromptTokens     int `json:"promptTokens"`
	CachedTokens     int `json:"cachedTokens"`
	CompletionTokens int `json:"completionTokens"`
}

func (u *tokenUsage) addUsage(delta tokenUsage) {
	u.PromptTokens += delta.PromptTokens
	u.CachedTokens += delta.CachedTokens
	u.CompletionTokens += delta.CompletionTokens
}

// A liveRequest is the recorder's state for one request. Recorder.mu guards it.
type liveRequest struct {
	requestRow
	recorder *Recorder
	traces   []*liveTrace

	// The request runs until its response and all its sequences have ended.
	runningElement       *list.Element // in requestIndex.running; nil afterwards
	runningSequenceCount int32
	isResponseOpen       bool
	isSingleResponse     bool // the response is not streamed
	isForwarded          bool // its traces count frames, not tokens
	hasStage             bool // a sequence has been sent to a worker
}

type requestKey struct{}

// StartRequest implements [httpio.Observer].
func (r *Recorder) StartRequest(ctx context.Context, info httpio.RequestInfo) (context.Context, httpio.Observation) {
	request := &liveRequest{
		recorder: r, isResponseOpen: true,
		ID: info.ID, Tenant: info.TenantLabel, Route: info.Route,
		IsPlayground: ctx.Value(playgroundKey{}) != nil, StartTime: toMilliseconds(info.ArrivalTime.Sub(r.startTime)),
	}
	ctx = context.WithValue(ctx, requestKey{}, request)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests.addRunning(request)
	return ctx, request
}

// getRunningRequest returns parent if it is running, and otherwise a new background request. parent
// is nil for a response that was taken over from another gateway. The caller must hold mu.
func (r *Recorder) getRunningRequest(parent *liveRequest) *liveRequest {
	if parent != nil && parent.runningElement != nil {
		return parent
	}
	request := &liveRequest{recorder: r, IsBackground: true, StartTime: r.getElapsedTime()}
	if parent != nil {
		request.ID, request.Tenant, request.Route = parent.ID, parent.Tenant, parent.Route
	}
	r.requests.addRunning(request)
	return request
}

// RecordAdmission implements [httpio.Observation].
func (q *liveRequest) RecordAdmission(modelName string, isStreamed bool) {
	q.recorder.mu.Lock()
	defer q.recorder.mu.Unlock()
	q.Model, q.isSingleResponse = modelName, !isStreamed
}

// End implements [httpio.Observation].
func (q *liveRequest) End(result httpio.RequestResult) {
	var requestFailure failure
	if result.Err != nil {
		requestFailure = describeFailure(result.Err, result.Failure, result.Status)
	}
	r := q.recorder
	r.mu.Lock()
	defer r.mu.Unlock()
	now := r.getElapsedTime()
	currentBucket := r.history.getBucket(getBucketIndex(now))
	currentBucket.RequestCount++
	r.tenants.getCounts(q.Tenant, now).RequestCount++

	q.isResponseOpen, q.Model = false, cmp.Or(q.Model, result.ModelName)
	if q.IsBackground = q.runningSequenceCount > 0; q.IsBackground {
		return
	}
	if stats := &result.Stats; stats.StageCount > 0 { // The usage that the client received replaces the traces' estimate.
		if q.isForwarded {
			currentBucket.CompletionTokens = max(0, currentBucket.CompletionTokens+stats.CompletionTokens-q.CompletionTokens)
		}
		q.tokenUsage = tokenUsage{stats.PromptTokens, stats.Counters.CachedTokens, stats.CompletionTokens}
	}
	r.finishRequest(q, requestFailure, now)
}

// finishRequest adds request to the totals and to the lists of ended requests. The caller must hold mu.
func (r *Recorder) finishRequest(request *liveRequest, requestFailure failure, now milliseconds) {
	request.EndTime, request.Outcome = now, requestFailure.getOutcome(request.hasStage, request.CompletionTokens > 0)
	currentBucket, tenantCounts := r.history.getBucket(getBucketIndex(now)), r.tenants.getCounts(request.Tenant, now)
	if request.hasStage {
		tenantCounts.addUsage(request.tokenUsage)
	}
	if request.CompletionTokens > 0 {
		currentBucket.PromptTokens += request.PromptTokens
		currentBucket.CachedTokens += request.CachedTokens
	}
	switch request.Outcome {
	case outcomeRejected:
		request.Failure = requestFailure
		currentBucket.countRejection(requestFailure.getRejectionClass())
		tenantCounts.RejectedCount++
	case outcomeFailed:
		request.Failure = requestFailure
		currentBucket.FailedCount++
		tenantCounts.FailedCount++
	case outcomeDone, outcomeCancelled:
	}
	r.requests.moveToEnded(request)
}

// retainTrace lists sequenceTrace in the request's row, unless the row has maxCount traces.
func (q *liveRequest) retainTrace(sequenceTrace *liveTrace, maxCount int) {
	if len(q.traces) < maxCount && !slices.Contains(q.traces, sequenceTrace) {
		q.traces = append(q.traces, sequenceTrace)
	}
}
