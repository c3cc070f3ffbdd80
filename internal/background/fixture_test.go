package background

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/quota"
)

const (
	// answer has characters of several tokens, and prefixes of stopString, which delay their text.
	answer        = "Señor 世界 ST STO 🎉 is the answer, and it is long enough to be interrupted anywhere. STOP and more"
	stopString    = "STOP"
	tokenInterval = 30 * time.Millisecond
)

var testKey = Key{"tenant:a", "resp_1"}

func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		t.Errorf("%s (-expected +actual):\n%s", description, diff)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A testProtocol has one event for each delta, and one with the usage or the failure.
type testProtocol struct{ writer *EventWriter }

func (testProtocol) NewEncoder(_ *inference.Request, _ []Event, writer *EventWriter) (inference.StreamEncoder, error) {
	return testProtocol{writer}, nil
}

func (p testProtocol) WriteDelta(delta inference.Delta) error {
	return p.writer.WriteEncoded("delta", fmt.Appendf(nil, "%d %s %s", p.writer.EventCount(), delta.FingerprintID, delta.JoinText(chat.Content)))
}

func (p testProtocol) WriteResult(last inference.Delta, result inference.Result) error {
	return errors.Join(p.WriteDelta(last), p.writer.WriteJSON("usage", []int{result.PromptTokens, result.Counters.CachedTokens, result.CompletionTokens}))
}

func (testProtocol) WriteFinalEvent(_ []Event, failure *inference.Error, writer *EventWriter) error {
	if failure == nil {
		return writer.WriteEncoded("cancelled", nil)
	}
	return writer.WriteEncoded("failed", []byte(failure.Code))
}

// A testCluster is a store, an archive and a limiter for several gateways. It must run on synctest's clock.
type testCluster struct {
	t       *testing.T
	store   atomic.Pointer[memoryStore]
	limiter quota.Limiter
	limits  quota.Limits

	mu              sync.Mutex
	savedResult     string
	savedLog        []byte
	recordSaveCount int
}

func newTestCluster(t *testing.T) *testCluster {
	cluster := &testCluster{t: t}
	cluster.store.Store(newMemoryStore(memoryCapacityBytes))
	return cluster
}

func (c *testCluster) SaveResult(_ context.Context, _ Key, finalEvent Event, encodedLog []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.savedResult, c.savedLog = formatEvent(finalEvent), encodedLog
	return nil
}

func (c *testCluster) SaveFailure(ctx context.Context, key Key, failure *inference.Error) error {
	return c.SaveResult(ctx, key, Event{[]byte("failed"), []byte(failure.Code)}, nil)
}

func (c *testCluster) LoadLog(context.Context, Key, func(int) error) ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.savedLog == nil {
		return nil, ErrNotFound
	}
	return c.savedLog, nil
}

func (c *testCluster) getSavedResult() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.savedResult
}

func formatEvent(event Event) string { return fmt.Sprintf("%s: %s", event.Name, event.Data) }

// A testGateway is a manager with its own service, worker and connection to the store.
type testGateway struct {
	*Manager
	cluster        *testCluster
	engine         *fake.Engine
	isDisconnected atomic.Bool
	callCount      atomic.Int32
	// afterExecute, if not nil, can change the store or the results after each call.
	afterExecute func([]operation, []result)
}

var errDisconnected = errors.New("disconnected")

func (g *testGateway) execute(ctx context.Context, operations ...operation) []result {
	if g.isDisconnected.Load() {
		return slices.Repeat([]result{{err: errDisconnected}}, len(operations))
	}
	g.callCount.Add(int32(len(operations)))
	results := g.cluster.store.Load().execute(ctx, operations...)
	if g.afterExecute != nil {
		g.afterExecute(operations, results)
	}
	return results
}

func (g *testGateway) listExpired(ctx context.Context) ([]string, error) {
	if g.isDisconnected.Load() {
		return nil, errDisconnected
	}
	return g.cluster.store.Load().listExpired(ctx)
}

// startGateway returns a gateway whose worker has fingerprintID and continues text. It reports
// the whole sequence as cached if it gets a continuation, and otherwise 7 tokens.
func (c *testCluster) startGateway(fingerprintID, text string) *testGateway {
	g := &testGateway{cluster: c, engine: &fake.Engine{TB: c.t, Script: func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		counters := engine.Counters{CachedTokens: 7}
		if req.IsContinuation() {
			counters.CachedTokens = req.Len()
		}
		fake.EmitEvents(fake.EmitText(text),
			engine.Event{Kind: engine.EventStageStarted, Stage: engine.Stage{Role: engine.Decode, FingerprintID: fingerprintID}},
			engine.Event{Kind: engine.EventCounters, Counters: counters},
		)(ctx, req, func(event *engine.Event, err error) bool {
			if event.Kind == engine.EventToken && !sleep(ctx, tokenInterval) {
				yield(new(engine.Event), ctx.Err())
				return false
			}
			return yield(event, err)
		})
	}}}
	service := inference.NewService(inference.Config{Limiter: &c.limiter})
	service.SetModels(fake.NewModel(g.engine))
	g.Manager = newManager(Config{Service: service, Protocol: testProtocol{}, Archive: c, FindCaller: func(tenant string) (inference.Caller, bool) {
		return inference.Caller{Tenant: tenant, Limits: c.limits}, tenant == testKey.Tenant
	}}, g, true)
	c.t.Cleanup(g.Close)
	return g
}

func (g *testGateway) kill() {
	g.isDisconnected.Store(true)
	g.Close()
}

func (g *testGateway) startResponse() *Follower { return must(g.tryStartResponse()) }

func (g *testGateway) tryStartResponse() (*Follower, error) {
	caller, _ := g.findCaller(testKey.Tenant)
	must(g.service.Accept(context.Background(), &caller, 0))
	defer caller.Grant.Release()
	req := must(inference.NewRequest(caller, g.service.GetModels().GetModel(fake.ModelName), inference.Options{StopStrings: []string{stopString}, IsStreamed: true}))
	if err := req.SetChat(&inference.ChatRequest{Messages: []chat.Message{{Role: "user", Content: "Hi"}}}); err != nil {
		g.cluster.t.Fatal(err)
	}
	must(g.service.Admit(req))
	return g.Start(context.Background(), NewResponse{
		Key: testKey, Request: req,
		WriteInitialEvents: func(writer *EventWriter) error { return writer.WriteEncoded("created", nil) },
		SaveRecord: func(context.Context) error {
			g.cluster.mu.Lock()
			defer g.cluster.mu.Unlock()
			g.cluster.recordSaveCount++
			return nil
		},
	})
}

func (g *testGateway) follow(firstEventIndex int) *Follower {
	return must(g.Follow(context.Background(), testKey, firstEventIndex))
}

// readEvents closes follower after its last event or its error.
func readEvents(follower *Follower) (events []string, _ error) {
	defer follower.Close()
	for {
		changed, err := follower.Read(func(event Event) error {
			events = append(events, formatEvent(event))
			return nil
		})
		if err != nil || changed == nil {
			return events, err
		}
		<-changed
	}
}

// getUndisturbedEvents returns the events of a response without faults, after checking its text and usage.
func getUndisturbedEvents(t *testing.T) []string {
	events := must(readEvents(newTestCluster(t).startGateway("fp", answer).startResponse()))
	var text strings.Builder
	for _, event := range events[1 : len(events)-1] {
		_, delta, _ := strings.Cut(event, " fp ")
		text.WriteString(delta)
	}
	expectedText, _, _ := strings.Cut(answer, stopString)
	assertEqual(t, "text", text.String(), expectedText)
	assertEqual(t, "usage", strings.HasSuffix(events[len(events)-1], fmt.Sprintf(",7,%d]", len(expectedText+stopString))), true)
	return events
}
