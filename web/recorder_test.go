package web

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tidwall/gjson"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/queue"
	"kvrelay/internal/inference"
)

// A fakeEngine yields its events and errors in order, and sleeps for its durations.
type fakeEngine []any

func (e fakeEngine) Continue(context.Context, engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		var event engine.Event
		for _, item := range e {
			switch item := item.(type) {
			case time.Duration:
				time.Sleep(item)
			case error:
				if !yield(new(engine.Event), item) {
					return
				}
			case engine.Event:
				if event = item; !yield(&event, nil) {
					return
				}
			}
		}
	}
}

func newStageEvent(role engine.Role) engine.Event {
	return engine.Event{Kind: engine.EventStageStarted, Stage: engine.Stage{Role: role, Worker: string(role) + "-0"}}
}

func newLookupEvent(firstIndex, blockCount int, result engine.LookupResult) engine.Event {
	return engine.Event{Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{FirstIndex: firstIndex, BlockCount: blockCount, Result: result}}
}

func newCountersEvent(counters engine.Counters) engine.Event {
	return engine.Event{Kind: engine.EventCounters, Counters: counters}
}

// secretTokenID is the id of every token. It must never appear in the dashboard's state.
const secretTokenID = 987654

func newTokenEvent() engine.Event {
	return engine.Event{Kind: engine.EventToken, Token: engine.Token{ID: secretTokenID}}
}

func newFinalTokenEvent() engine.Event {
	ev := newTokenEvent()
	ev.FinishReason = engine.FinishStop
	return ev
}

// A fixture is a dashboard of one model with a block size of 16.
type fixture struct {
	tb       testing.TB
	recorder *Recorder
	model    Model
	request  engine.Request // four full blocks and a partial one

	hidesTenants bool
}

func newFixture(tb testing.TB) *fixture {
	decodeMember := pool.Member{Name: "decode-0", ErrorMessage: "invalid UTF-8: \xff", BlockSize: 16}
	f := &fixture{tb: tb, recorder: NewRecorder(), model: Model{Name: "m", Members: func() []pool.Member { return []pool.Member{decodeMember} }}}
	f.model.Queue = func() queue.Stats { return queue.Stats{} }
	for range 70 {
		f.request.Prompt = append(f.request.Prompt, secretTokenID)
	}
	return f
}

func (f *fixture) runSequence(ctx context.Context, items ...any) {
	for _, err := range f.wrapEngine(fakeEngine(items)).Continue(ctx, f.request) {
		if err != nil && !slices.Contains(items, any(err)) {
			f.tb.Errorf("actual error %v, expected only the fake engine's errors", err)
		}
	}
}

func (f *fixture) getState() gjson.Result { return f.fetchJSON("/state") }

func (f *fixture) fetchJSON(target string) gjson.Result {
	w := httptest.NewRecorder()
	NewHandler(Config{
		Recorder: f.recorder, Models: func() []Model { return []Model{f.model} }, Authenticate: func(handler http.Handler) http.Handler { return handler },
		MayShowTenants: func() bool { return !f.hidesTenants },
	}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, target, nil))
	if body := w.Body.String(); !gjson.Valid(body) || strings.Contains(body, fmt.Sprint(secretTokenID)) {
		f.tb.Errorf("the state is invalid JSON or contains a token id: %s", body)
	}
	return gjson.Parse(w.Body.String())
}

func (f *fixture) assertState(path, expected string) {
	f.tb.Helper()
	if actual := f.getState().Get(path).Raw; actual != expected {
		f.tb.Errorf("%s: actual %s, expected %s", path, actual, expected)
	}
}

// runWithFixture runs testBody on a fake clock, which advances only during sleeps.
func runWithFixture(t *testing.T, testBody func(context.Context, *fixture)) {
	synctest.Test(t, func(t *testing.T) { testBody(t.Context(), newFixture(t)) })
}

func TestHandOffWithBadBlockIsRecorded(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		const ms = time.Millisecond
		fixture.runSequence(ctx,
			5*ms, newStageEvent(engine.Prefill), newLookupEvent(0, 1, engine.LookupCached), newLookupEvent(1, 1, engine.LookupCached), newCountersEvent(engine.Counters{CachedTokens: 32}), 100*ms, newTokenEvent(),
			10*ms, newStageEvent(engine.Decode), newLookupEvent(0, 3, engine.LookupLoaded), newLookupEvent(3, 1, engine.LookupBad),
			newCountersEvent(engine.Counters{BlocksLoaded: 3, BlocksBad: 1, TokensRecomputed: 16}), 20*ms, newTokenEvent(),
			newLookupEvent(0, 4, engine.LookupCached), 30*ms, newFinalTokenEvent(), // a second lookup, after a preemption
		)
		fixture.assertState("requests.0.[promptTokens,completionTokens,startTimeMs,endTimeMs,outcome,isFaulty,sequences.0.[blocksBad,tokensRecomputed,hasEmptyHandOff]]", `[70,3,0,165,"done",true,[1,16]]`)
		fixture.assertState("requests.0.sequences.0.stages.#.[worker,startLen,completionTokens,startTimeMs,firstTokenTimeMs,lastTokenTimeMs]", `[["prefill-0",70,1,5,105,105],["decode-0",71,2,115,135,165]]`)
		fixture.assertState("requests.0.sequences.0.stages.#.blockRanges.#.[firstIndex,blockCount,result]", `[[[0,2,"cached"]],[[0,3,"loaded"],[3,1,"bad"]]]`)
		fixture.assertState("history.149", `{"completionTokens":3,"firstTokenCount":1,"ttftSumMs":105,"ttftMaxMs":105,"promptTokens":70,"cachedTokens":32,"blocksLoaded":3,"blocksBad":1,"tokensRecomputed":16,"handOffCount":1}`)
	})
}

func TestEmptyHandOffDependsOnLookupResults(t *testing.T) {
	for name, testCase := range map[string]struct {
		lookupEvent engine.Event
		expected    string
	}{
		"all blocks missing":     {newLookupEvent(0, 4, engine.LookupMissing), "[1,1]"},
		"all blocks bad":         {newLookupEvent(0, 4, engine.LookupBad), "[1,1]"},
		"only a prefix cached":   {newLookupEvent(0, 3, engine.LookupCached), "[1,1]"},
		"one block loaded":       {newLookupEvent(2, 1, engine.LookupLoaded), "[1]"},
		"all full blocks cached": {newLookupEvent(0, 4, engine.LookupCached), "[1]"},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, func(ctx context.Context, fixture *fixture) {
				fixture.runSequence(ctx, newStageEvent(engine.Prefill), newTokenEvent(), newStageEvent(engine.Decode), testCase.lookupEvent, newTokenEvent(), newFinalTokenEvent())
				fixture.runSequence(ctx, newStageEvent(engine.Decode), newTokenEvent(), newFinalTokenEvent()) // no hand-off
				fixture.assertState("history.149.[handOffCount,emptyHandOffCount]", testCase.expected)
			})
		})
	}
}

func TestHandOffWithoutBlockLookupsIsNotEmpty(t *testing.T) {
	fixture := newFixture(t)
	// vLLM reports its counters with the last token.
	baseEngine := fakeEngine{newStageEvent(engine.Prefill), newTokenEvent(), newStageEvent(engine.Decode), newTokenEvent(), newCountersEvent(engine.Counters{BlocksLoaded: 4}), newFinalTokenEvent()}
	for _, err := range fixture.recorder.WrapBackend(fixture.model, engine.Backend{Engine: baseEngine}).Engine.Continue(t.Context(), fixture.request) {
		if err != nil {
			t.Fatal(err)
		}
	}
	fixture.assertState("[requests.0.[completionTokens,isFaulty],history.#.emptyHandOffCount]", "[[3],[]]")
}

func TestOutcomeDependsOnErrorKind(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		cancelledCtx, cancel := context.WithCancel(ctx)
		cancel()
		fixture.runSequence(ctx, fmt.Errorf("token %d", secretTokenID))
		fixture.runSequence(ctx, fmt.Errorf("%w: token %d", engine.ErrInvalid, secretTokenID))
		fixture.runSequence(ctx, fmt.Errorf("decode-0: %w", engine.ErrBusy))
		fixture.runSequence(cancelledCtx, newStageEvent(engine.Decode), errors.New("stream interrupted"))
		for _, err := range fixture.wrapEngine(fakeEngine{newTokenEvent(), newTokenEvent()}).Continue(ctx, fixture.request) {
			if err != nil {
				t.Error(err)
			}
			fixture.assertState("requests.0.outcome", `""`)
			break // as at a stop string
		}
		fixture.assertState("requests.#.[outcome,completionTokens,failure.status]", `[["done",1],["cancelled",0],["rejected",0,503],["rejected",0,400],["failed",0,500]]`)
		fixture.assertState("history.149.[clientErrorCount,unavailableCount,failedCount]", "[1,1,1]")
	})
}

func TestAdditionalChoicesDoNotCountAsCacheHits(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		fixture.runSequence(ctx, newFinalTokenEvent())
		fixture.request.Choice = 1
		fixture.runSequence(ctx, newCountersEvent(engine.Counters{CachedTokens: 64}), newFinalTokenEvent())
		fixture.assertState("history.149.{promptTokens,cachedTokens}", `{"promptTokens":70}`)
	})
}

func TestHistoryExpiresAfterFiveMinutes(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		fixture.runSequence(ctx, newTokenEvent(), newTokenEvent(), 298*time.Second)
		fixture.assertState("history.[0.completionTokens,#.completionTokens]", "[2,[2]]")
		fixture.runSequence(ctx, 2*time.Second)
		fixture.assertState("history.#.completionTokens", "[]")
		fixture.runSequence(ctx, newTokenEvent()) // This reuses the bucket of the first two tokens.
		fixture.assertState("history.[149.completionTokens,#.completionTokens]", "[1,[1]]")
	})
}

func TestStageAndBlockRangeCountsAreBounded(t *testing.T) {
	fixture, items := newFixture(t), []any{newStageEvent(engine.Prefill), newTokenEvent()}
	for range 100 {
		items = append(items, newTokenEvent(), newStageEvent(engine.Decode))
	}
	for i := range 1000 {
		items = append(items, newLookupEvent(2*i, 1, engine.LookupLoaded))
	}
	fixture.runSequence(t.Context(), items...)
	fixture.assertState("requests.0.sequences.0.stages.[#,0.role,5.startLen,5.blockRanges.#,5.isTruncated]", `[6,"prefill",171,64,true]`)
}

// BenchmarkRecorder runs sequences with a hand-off and tokenCount tokens on every core.
func BenchmarkRecorder(b *testing.B) {
	for _, tokenCount := range []int{2, 1002} {
		baseEngine := fakeEngine{newStageEvent(engine.Prefill), newTokenEvent(), newStageEvent(engine.Decode), newLookupEvent(0, 4, engine.LookupLoaded), newCountersEvent(engine.Counters{BlocksLoaded: 4})}
		for range tokenCount - 1 {
			baseEngine = append(baseEngine, newTokenEvent())
		}
		fixture := newFixture(b)
		runEngine := func(ctx context.Context, e engine.Engine) {
			for _, err := range e.Continue(ctx, fixture.request) {
				if err != nil {
					b.Error(err)
				}
			}
		}
		recordedEngine := fixture.wrapEngine(baseEngine)
		for name, serveRequest := range map[string]func(context.Context){
			"baseline": func(ctx context.Context) { runEngine(ctx, baseEngine) },
			"recorded": func(ctx context.Context) {
				ctx, observation := fixture.startRequest(ctx, "id", "tenant")
				observation.RecordAdmission("m", true)
				runEngine(ctx, recordedEngine)
				observation.End(httpio.RequestResult{Status: http.StatusOK})
			},
		} {
			b.Run(fmt.Sprintf("%s/%d", name, tokenCount), func(b *testing.B) {
				b.ReportAllocs()
				b.RunParallel(func(pb *testing.PB) {
					for ctx := b.Context(); pb.Next(); {
						serveRequest(ctx)
					}
				})
			})
		}
	}
}

func BenchmarkRecorderRejection(b *testing.B) {
	fixture, err := newFixture(b), inference.NewInvalidValueError("temperature", "is too high")
	b.ReportAllocs()
	for b.Loop() {
		fixture.serveRequest(b.Context(), "id", "tenant", err)
	}
}

func (f *fixture) wrapEngine(e engine.Engine) engine.Engine {
	return f.recorder.WrapBackend(f.model, engine.Backend{Engine: e, Capabilities: engine.GetNativeCapabilities()}).Engine
}

// Forward implements [engine.Forwarder].
func (e fakeEngine) Forward(ctx context.Context, _ engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return e.Continue(ctx, engine.Request{})
}

func TestOnlyGeneratedFramesCountAsCompletionTokens(t *testing.T) {
	forwarder := fakeEngine{newStageEvent(engine.Decode), engine.Event{Kind: engine.EventFrames, FinishReason: engine.FinishStop}}
	for path, expectedCount := range map[string]int64{engine.PathChat: 1, engine.PathEmbeddings: 0, engine.PathRerank: 0, "/tokenize": 0} {
		runWithFixture(t, func(ctx context.Context, fixture *fixture) {
			var lastKind engine.EventKind
			for ev, err := range fixture.recorder.WrapBackend(fixture.model, engine.Backend{Forwarder: forwarder}).Forwarder.Forward(ctx, engine.ForwardRequest{Path: path}) {
				if err != nil {
					fixture.tb.Fatal(err)
				}
				lastKind = ev.Kind
			}
			fixture.assertState("requests.0.[completionTokens,outcome]", fmt.Sprintf(`[%d,"done"]`, expectedCount))
			if actualCount := fixture.getState().Get("history.149.completionTokens").Int(); actualCount != expectedCount || lastKind != engine.EventFrames {
				fixture.tb.Errorf("%s: actual %d tokens in the history and last event kind %d, expected %d and frames", path, actualCount, lastKind, expectedCount)
			}
		})
	}
}
