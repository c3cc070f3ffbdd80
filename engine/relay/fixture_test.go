package relay_test

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

const (
	stepDuration  = 10 * time.Millisecond // a token takes one step, and a prompt ten
	promptLen     = 40
	completionLen = 20
)

// computeNextToken is the fake model. Its result depends on weights and on every preceding token.
func computeNextToken(weights string, tokens []int32) int32 {
	hash := int32(len(weights))
	for _, id := range tokens {
		hash = (hash*31 + id) % 50_021
	}
	return hash
}

// A fakeWorker is an engine with fault injection.
type fakeWorker struct {
	fixture *fixture
	// fixture.mu guards these.
	report            engine.Report
	connectionErr     error
	activePromptCount int // prompts being computed
	peakPromptCount   int
	// resumeEvent, if not nil, is sent before the first token of a stage that continues another.
	resumeEvent *engine.Event
	// fault, if not nil, is called before each event. It may modify the event, or end the stage with an error.
	fault func(req *engine.Request, ev *engine.Event) error
}

func (w *fakeWorker) GetReport() (pool.Session, engine.Report, error) {
	w.fixture.mu.Lock()
	defer w.fixture.mu.Unlock()
	return w, w.report, w.connectionErr
}

func (*fakeWorker) Close() {}

func (w *fakeWorker) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		emit := func(delay time.Duration, ev engine.Event) bool {
			var err error
			select {
			case <-time.After(delay):
				w.fixture.withLock(func() {
					if err = w.connectionErr; err == nil && w.fault != nil {
						err = w.fault(&req, &ev)
					}
				})
			case <-ctx.Done():
				err = ctx.Err()
			}
			return yield(&ev, err) && err == nil
		}
		if _, report, _ := w.GetReport(); req.MaxLen > report.ContextLen {
			w.fixture.t.Errorf("MaxLen %d exceeds the worker's context length %d", req.MaxLen, report.ContextLen)
		}
		tokens := slices.Concat(req.Prompt, req.Generated)
		if !req.IsContinuation() {
			w.fixture.withLock(func() { w.activePromptCount++; w.peakPromptCount = max(w.peakPromptCount, w.activePromptCount) })
			ok := emit(10*stepDuration, engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{CachedTokens: 16}})
			if w.fixture.withLock(func() { w.activePromptCount-- }); !ok {
				return
			}
		}
		var resumeEvent *engine.Event
		if w.fixture.withLock(func() { resumeEvent = w.resumeEvent }); resumeEvent != nil && req.IsContinuation() && !emit(0, *resumeEvent) {
			return
		}
		for position := req.PromptLogprobStart; position > 0 && position < len(req.Prompt); position++ {
			if !emit(0, engine.Event{Kind: engine.EventPromptLogprob, Token: engine.Token{Position: position, ID: tokens[position]}}) {
				return
			}
		}
		for len(tokens) != req.PauseAt && len(tokens) < req.MaxLen {
			ev := engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: len(tokens), ID: computeNextToken(w.report.Fingerprint.Weights, tokens)}}
			if tokens = append(tokens, ev.Token.ID); len(tokens) == req.MaxLen {
				ev.FinishReason = engine.FinishLength
			}
			if !emit(stepDuration, ev) {
				return
			}
		}
	}
}

// A fixture is a relay and a pool of fake workers.
type fixture struct {
	*relay.Relay
	t        *testing.T
	pool     *pool.Pool
	registry *prometheus.Registry
	mu       sync.Mutex
	workers  map[string]*fakeWorker
}

// runWithFixture runs testBody on a fake clock, and then asserts that every worker's load is 0.
func runWithFixture(t *testing.T, prefillCount, decodeCount int, testBody func(*testing.T, *fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, pool: pool.New(pool.Config{}), registry: prometheus.NewRegistry(), workers: map[string]*fakeWorker{}}
		defer f.pool.Close()
		f.Relay = relay.New(relay.Config{Pool: f.pool, Capabilities: engine.GetNativeCapabilities(), Model: "m", Metrics: relay.NewMetrics(f.registry)})
		for range prefillCount {
			f.addWorker(engine.Prefill, "old")
		}
		for range decodeCount {
			f.addWorker(engine.Decode, "old")
		}
		testBody(t, f)
		for _, member := range f.pool.ListMembers() {
			if member.Load != 0 {
				t.Errorf("load of %s after the test: actual %d, expected 0", member.Name, member.Load)
			}
		}
	})
}

func (f *fixture) addWorker(role engine.Role, weights string) {
	w := &fakeWorker{fixture: f, report: engine.Report{
		Fingerprint: engine.Fingerprint{Weights: weights}, Namespace: weights, BlockSize: 16, ContextLen: 4096,
		Status: engine.Status{Pages: 4096}, Store: engine.StoreUp,
	}}
	f.pool.AddWorker(role, w)
	members := f.pool.ListMembers()
	f.withLock(func() { f.workers[members[len(members)-1].Name] = w })
}

func (f *fixture) withLock(callback func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	callback()
}

// forEachWorker calls callback, with mu held, for each worker whose name starts with prefix.
func (f *fixture) forEachWorker(prefix string, callback func(*fakeWorker)) {
	f.withLock(func() {
		for name, w := range f.workers {
			if strings.HasPrefix(name, prefix) {
				callback(w)
			}
		}
	})
}

// injectFault sets the fault of each worker whose name starts with prefix.
func (f *fixture) injectFault(prefix string, fault func(*engine.Request, *engine.Event) error) {
	f.forEachWorker(prefix, func(w *fakeWorker) { w.fault = fault })
}

func newErrorFault(err error) func(*engine.Request, *engine.Event) error {
	return func(*engine.Request, *engine.Event) error { return err }
}

func (f *fixture) sumCounter(name string) (sum float64, labelValues string) {
	families, _ := f.registry.Gather()
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if family.GetName() == name {
				sum += series.GetCounter().GetValue()
				for _, label := range series.GetLabel() {
					labelValues += label.GetValue()
				}
			}
		}
	}
	return sum, labelValues
}

// buildRequest returns a request whose prompt is consecutive token ids from firstTokenID.
func buildRequest(firstTokenID int) engine.Request {
	req := engine.Request{MaxLen: promptLen + completionLen}
	for i := range promptLen {
		req.Prompt = append(req.Prompt, int32(firstTokenID+i))
	}
	return req
}

// A sequenceResult collects the events of one sequence.
type sequenceResult struct {
	req                    engine.Request
	tokens                 []int32
	promptLogprobPositions []int
	stages                 []engine.Stage
	counters               engine.Counters
	err                    error
}

// runSequence runs req, and calls each of callbacks after every event.
func (f *fixture) runSequence(ctx context.Context, req engine.Request, callbacks ...func(*sequenceResult)) *sequenceResult {
	result := &sequenceResult{req: req}
	for ev, err := range f.Continue(ctx, req) {
		switch result.err = err; ev.Kind {
		case engine.EventStageStarted:
			result.stages = append(result.stages, ev.Stage)
		case engine.EventToken:
			result.tokens = append(result.tokens, ev.Token.ID)
		case engine.EventPromptLogprob:
			result.promptLogprobPositions = append(result.promptLogprobPositions, ev.Token.Position)
		default:
			result.counters.Add(ev.Counters)
		}
		for _, callback := range callbacks {
			callback(result)
		}
	}
	return result
}

// afterTokens returns a callback that applies fault once, to the current stage's worker, when tokenCount tokens have been received.
func (f *fixture) afterTokens(tokenCount int, fault func(*fakeWorker)) func(*sequenceResult) {
	isApplied := false
	return func(result *sequenceResult) {
		if !isApplied && len(result.tokens) == tokenCount {
			isApplied = true
			f.withLock(func() { fault(f.workers[result.stages[len(result.stages)-1].Worker]) })
		}
	}
}

func killWorker(w *fakeWorker) { w.connectionErr = engine.ErrLost }

// isCompleteOutputOf reports whether the result is the fake model's complete output for weights.
func (r *sequenceResult) isCompleteOutputOf(weights string) bool {
	tokens := slices.Concat(r.req.Prompt, r.req.Generated)
	for len(tokens) < r.req.MaxLen {
		tokens = append(tokens, computeNextToken(weights, tokens))
	}
	return r.err == nil && slices.Equal(r.tokens, tokens[r.req.Len():])
}

// formatRoute lists the pool of each stage's worker, such as "prefill decode".
func (r *sequenceResult) formatRoute() string {
	var poolNames []string
	for _, stage := range r.stages {
		name, _, _ := strings.Cut(stage.Worker, "-")
		poolNames = append(poolNames, name)
	}
	return strings.Join(poolNames, " ")
}

// assertCompleted asserts the complete output of the weights "old", the route and the failover count.
func (r *sequenceResult) assertCompleted(t *testing.T, expectedRoute string, expectedFailovers int) {
	t.Helper()
	if !r.isCompleteOutputOf("old") || r.formatRoute() != expectedRoute || r.counters.Failovers != expectedFailovers {
		t.Errorf("actual %s; expected the complete output by route %q, with %d failovers", r, expectedRoute, expectedFailovers)
	}
}

func (r *sequenceResult) String() string {
	return fmt.Sprintf("%d tokens by %v with %+v, and error %v", len(r.tokens), r.stages, r.counters, r.err)
}
