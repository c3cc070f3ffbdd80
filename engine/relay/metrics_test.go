package relay_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"kvrelay/engine"
)

func TestHandOffsAreCountedByDecodeLookupResult(t *testing.T) {
	newLookupEvent := func(result engine.LookupResult) engine.Event {
		return engine.Event{Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{BlockCount: promptLen / 16, Result: result}}
	}
	for name, testCase := range map[string]struct {
		resumeEvent                         engine.Event
		maxLen                              int
		expectedOKCount, expectedEmptyCount int
	}{
		"loaded":          {newLookupEvent(engine.LookupLoaded), promptLen + 5, 1, 0},
		"cached":          {newLookupEvent(engine.LookupCached), promptLen + 5, 1, 0},
		"cached prefix":   {engine.Event{Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{BlockCount: 1, Result: engine.LookupCached}}, promptLen + 5, 0, 1},
		"counters only":   {engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{BlocksLoaded: 1}}, promptLen + 5, 1, 0},
		"missing":         {newLookupEvent(engine.LookupMissing), promptLen + 5, 0, 1},
		"bad":             {newLookupEvent(engine.LookupBad), promptLen + 5, 0, 1},
		"no decode stage": {newLookupEvent(engine.LookupMissing), promptLen + 1, 0, 0},
	} {
		runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
			fixture.forEachWorker("decode", func(w *fakeWorker) { w.resumeEvent = &testCase.resumeEvent })
			req := buildRequest(0)
			req.MaxLen = testCase.maxLen
			fixture.runSequence(t.Context(), req)
			expected := fmt.Sprintf(`# HELP kvrelay_handoffs_total Decode stages after a prefill stage. An empty one lacked blocks of its prompt and loaded none.
				# TYPE kvrelay_handoffs_total counter
				kvrelay_handoffs_total{model="m",result="empty"} %d
				kvrelay_handoffs_total{model="m",result="ok"} %d
			`, testCase.expectedEmptyCount, testCase.expectedOKCount)
			if err := testutil.GatherAndCompare(fixture.registry, strings.NewReader(expected), "kvrelay_handoffs_total"); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		})
	}
}

func TestEachStageHasSpanWithoutWorkerErrorText(t *testing.T) {
	runWithFixture(t, 2, 2, func(t *testing.T, fixture *fixture) {
		recorder := tracetest.NewSpanRecorder()
		ctx, parent := sdk.NewTracerProvider(sdk.WithSpanProcessor(recorder)).Tracer("").Start(t.Context(), "request")
		hasFailed := false
		fixture.injectFault("prefill", func(*engine.Request, *engine.Event) (err error) {
			if !hasFailed {
				hasFailed, err = true, errors.New("cannot read the prompt 'secret'")
			}
			return err
		})
		fixture.runSequence(ctx, buildRequest(0), fixture.afterTokens(5, killWorker)).assertCompleted(t, "prefill prefill decode decode", 2)

		var actual []string
		for _, span := range recorder.Ended() {
			actual = append(actual, span.Name()+": "+span.Status().Description)
			if span.Parent().SpanID() != parent.SpanContext().SpanID() {
				t.Errorf("span %s is not a child of the request's span", span.Name())
			}
		}
		if expected := []string{"prefill: the worker failed", "prefill: ", "decode: the worker is lost", "decode: "}; !slices.Equal(actual, expected) {
			t.Errorf("spans: actual %q, expected %q", actual, expected)
		}
	})
}
