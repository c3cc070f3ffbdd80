package fake

import (
	"context"
	"iter"
	"slices"
	"sync"
	"testing"

	"kvrelay/engine"
)

// An Engine runs Script for each request, records the requests, and fails TB if one is invalid.
type Engine struct {
	TB     testing.TB
	Script Script
	// VocabSize applies if it exceeds the package's [VocabSize].
	VocabSize int

	mu           sync.Mutex
	requests     []engine.Request
	runningCount int
}

// Continue implements [engine.Engine].
func (e *Engine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		if err := req.Validate(max(e.VocabSize, VocabSize), 1<<20); err != nil {
			e.TB.Errorf("the engine received an invalid request: %v", err)
		}
		e.mu.Lock()
		e.requests = append(e.requests, req)
		e.runningCount++
		e.mu.Unlock()
		defer func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.runningCount--
		}()
		e.Script(ctx, req, yield)
	}
}

// GetRequests returns the recorded requests, and how many of them are still running.
func (e *Engine) GetRequests() (requests []engine.Request, runningCount int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.requests), e.runningCount
}

// GetLastRequest returns the most recent request.
func (e *Engine) GetLastRequest() engine.Request {
	requests, _ := e.GetRequests()
	return requests[len(requests)-1]
}

// Reset clears the recorded requests and replaces TB. No request may be running.
func (e *Engine) Reset(tb testing.TB) { e.TB, e.requests = tb, nil }
