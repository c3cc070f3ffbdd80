package httpworker

import (
	"context"
	"errors"
	"iter"
	"sync"

	"kvrelay/engine"
	"kvrelay/internal/rawjson"
)

// A session is the [pool.Session] of one server process.
type session struct {
	*Worker
	ctx           context.Context // cancelled when the server has not responded for responseTimeout
	model         string          // the server's name for the model
	instance      uint64
	tasks         Tasks
	lacksProgress bool

	warningOnce sync.Once
}

// sendRequest is [Client.streamResponse], and updates the worker's health state from the result.
func (s *session) sendRequest(ctx context.Context, req *upstreamRequest) iter.Seq2[*StageOutput, error] {
	return func(yield func(*StageOutput, error) bool) {
		if err := s.tasks.validatePath(req.path); err != nil {
			yield(new(StageOutput), err)
			return
		}
		if isCanary := req.requestID == ""; s.lacksProgress && !isCanary && !rawjson.GetMember(req.body, "stream").Bool() {
			s.unobservableCount.Add(1)
			defer s.unobservableCount.Add(-1)
		}
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		defer context.AfterFunc(s.ctx, func() { cancel(context.Cause(s.ctx)) })()
		s.openRequestCount.Add(1)
		defer s.openRequestCount.Add(-1)
		usesEngine := engine.IsGenerationPath(req.path) || engine.IsPoolingPath(req.path)
		for output, err := range s.client.streamResponse(ctx, s.dialect, req) {
			switch {
			case err == nil && usesEngine && !output.IsPreamble:
				s.responseCount.Add(1)
				s.hasUnansweredRequest.Store(false)
			case err == nil, errors.Is(err, engine.ErrInvalid), errors.Is(err, engine.ErrBusy):
			case ctx.Err() != nil:
				s.hasUnansweredRequest.Store(true)
			case req.requestID != "": // A probe requested by a failed canary would immediately send another.
				if errors.Is(err, ErrAborted) {
					s.isAborting.Store(true)
				}
				s.requestProbe()
			}
			if warning := output.Warning; warning != "" {
				s.warningOnce.Do(func() { s.log.Warn().Msg(warning) })
			}
			if !yield(output, err) {
				return
			}
		}
	}
}

// sendCanary makes the server's engine run one minimal request.
func (s *session) sendCanary() {
	defer s.isCanaryPending.Store(false)
	path, template := s.tasks.getCanaryRequest()
	body := JSONPatch{"model": QuoteJSON(s.model)}.Apply([]byte(template))
	var lastErr error
	for _, err := range s.sendRequest(s.ctx, &upstreamRequest{path: path, body: body}) {
		lastErr = err
	}
	if lastErr == nil || errors.Is(lastErr, engine.ErrInvalid) { // If the server rejects the canary, client requests determine its health.
		s.hasUnansweredRequest.Store(false)
		s.isAborting.Store(false)
	}
}
