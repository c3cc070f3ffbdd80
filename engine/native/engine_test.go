package native

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"kvrelay/engine"
	"kvrelay/internal/testenv"
)

func TestOutputDoesNotDependOnCacheHitsBatchingOrChunking(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen2", "qwen3"} {
		fixture, rng := newModelFixtureFromDirectory(t, testenv.CreateTinyModel(t, architecture)), rand.New(rand.NewPCG(1, 2))
		var total engine.Counters
		for range 6 {
			fixture.MaxBatchTokens, fixture.BlockSize, fixture.SyncLoad = 1+rng.IntN(100), testBlockSize<<rng.IntN(2), rng.IntN(2) == 0
			var reqs []engine.Request
			for range 4 {
				req := buildRequest(generateTokens(rng.IntN(2), 1+rng.IntN(120)), 1+rng.IntN(20))
				req.Seed, req.Sampling = rng.Uint64(), engine.Sampling{Temperature: float32(rng.IntN(2)), TopP: 0.9, FrequencyPenalty: 0.5}
				req.PromptLogprobStart = rng.IntN(2) * rng.IntN(len(req.Prompt))
				reqs = append(reqs, req)
			}
			testEngine := fixture.startEngine()
			total.Add(fixture.runAllAndAssert(testEngine, reqs...))
			total.Add(fixture.runAllAndAssert(testEngine, reqs...))
		}
		if total.CachedTokens <= total.BlocksLoaded*testBlockSize || total.BlocksLoaded == 0 || total.BlocksBad != 0 {
			t.Errorf("%s: %+v; expected both prefix-cache hits and loads", architecture, total)
		}
	}
}

func TestOutputIsUnchangedByHandoffAfterEveryToken(t *testing.T) {
	fixture := newModelFixture(t)
	unpausedRequest := buildRequest(generateTokens(1, 30), 40)
	unpausedRequest.Seed, unpausedRequest.Choice = 7, 2
	unpausedRequest.Sampling = engine.Sampling{Temperature: 1, TopK: 50, RepetitionPenalty: 1.3, PresencePenalty: 1}
	engines := []*Engine{fixture.startEngine(), fixture.startEngine(), fixture.startEngine()}

	var joinedOutput stageOutput
	for req := unpausedRequest; joinedOutput.finishReason == ""; req.Generated = joinedOutput.getTokenIDs() {
		req.PauseAt = req.Len() + 1
		for event, err := range engines[req.Len()%3].Continue(t.Context(), req) {
			if err != nil {
				t.Fatal(err)
			}
			joinedOutput.addEvent(*event)
		}
	}

	// Each of the four blocks is computed by one engine and loaded by the other two.
	assertCounters(t, fixture.assertMatchesReference(unpausedRequest, joinedOutput).Counters, engine.Counters{BlocksLoaded: 8})
}

func TestSequenceFinishesAtStopTokenOrMaxLen(t *testing.T) {
	fixture := newModelFixture(t)
	testEngine, req := fixture.startEngine(), buildRequest(generateTokens(1, 20), 10)
	unconstrainedOutput := runRequest(t.Context(), testEngine, req)
	if len(unconstrainedOutput.tokens) != 10 || unconstrainedOutput.finishReason != engine.FinishLength || unconstrainedOutput.tokens[0].Position != 20 {
		t.Fatalf("%+v", unconstrainedOutput)
	}

	req.StopIDs = unconstrainedOutput.getTokenIDs()[:1]
	if output := runRequest(t.Context(), testEngine, req); len(output.tokens) != 1 || output.finishReason != engine.FinishStop {
		t.Errorf("with a stop token: %+v", output)
	}
	req.MinLen = req.MaxLen
	if output := runRequest(t.Context(), testEngine, req); len(output.tokens) != 10 || slices.Contains(output.getTokenIDs(), req.StopIDs[0]) {
		t.Errorf("with a minimum length: %+v", output)
	}
	req = buildRequest(generateTokens(1, 20), 0)
	req.PromptLogprobStart = 1
	if output := runRequest(t.Context(), testEngine, req); !slices.Equal(output.getTokenIDs(), req.Prompt[1:]) || output.finishReason != engine.FinishLength {
		t.Errorf("with prompt logprobs only: %+v", output)
	}
}

func TestInvalidRequestIsRejectedBeforeAnyToken(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(4)
	testEngine := fixture.startEngine()
	for name, invalidate := range map[string]func(*engine.Request){
		"MaxLen above ContextLen":             func(req *engine.Request) { req.MaxLen = 4*testBlockSize + 1 },
		"no prompt":                           func(req *engine.Request) { req.Prompt = nil },
		"an unknown token":                    func(req *engine.Request) { req.Prompt[3] = int32(fixture.runner.VocabSize) },
		"a negative stop id":                  func(req *engine.Request) { req.StopIDs = []int32{-1} },
		"a bias on an unknown token":          func(req *engine.Request) { req.Sampling.LogitBias = map[int32]float32{9999: 1} },
		"already finished":                    func(req *engine.Request) { req.Generated = generateTokens(2, 5) },
		"PauseAt within the prompt":           func(req *engine.Request) { req.PauseAt = 10 },
		"PromptLogprobStart after the prompt": func(req *engine.Request) { req.PromptLogprobStart = 11 },
		"TopLogprobs too large":               func(req *engine.Request) { req.TopLogprobs = 9999 },
	} {
		req := buildRequest(generateTokens(1, 10), 5)
		invalidate(&req)
		if output := runRequest(t.Context(), testEngine, req); !errors.Is(output.err, engine.ErrInvalid) || output.tokens != nil {
			t.Errorf("%s: %+v", name, output)
		}
	}
	fixture.runAndAssert(testEngine, buildRequest(generateTokens(1, 10), 4*testBlockSize-10))
}

func TestNewRejectsCacheTokensOutOfRange(t *testing.T) {
	fixture := newModelFixture(t)
	for _, fixture.CacheTokens = range []int{fixture.ContextLen - 1, 1 << 56, math.MaxInt} {
		if _, err := New(fixture.runner, fixture.Config); err == nil || !strings.Contains(err.Error(), "--kv-cache-tokens") {
			t.Errorf("%d tokens: error %v", fixture.CacheTokens, err)
		}
	}
}

func TestCancellingStreamFreesItsPages(t *testing.T) {
	fixture := newModelFixture(t).withPageCount(256)
	testEngine, longRequest := fixture.startEngine(), buildRequest(generateTokens(1, 40), 256*testBlockSize-40)
	for event, err := range testEngine.Continue(t.Context(), longRequest) {
		if err != nil {
			t.Fatal(err)
		}
		if event.Kind == engine.EventToken {
			break
		}
	}
	fixture.waitUntilIdle(testEngine)

	ctx, cancel := context.WithCancel(t.Context())
	var lastErr error
	for _, lastErr = range testEngine.Continue(ctx, longRequest) {
		cancel()
	}
	cancel()
	fixture.waitUntilIdle(testEngine)
	if stepCount := testEngine.Status().Progress; !errors.Is(lastErr, context.Canceled) || stepCount >= uint64(longRequest.MaxLen-40) {
		t.Errorf("error %v after %d steps", lastErr, stepCount)
	}
}

func TestCloseEndsOpenStreams(t *testing.T) {
	fixture := newModelFixture(t)
	lookupStarted := make(chan struct{})
	fixture.Store = hookedStore{Store: fixture.Store, beforeLookup: func(ctx context.Context) { close(lookupStarted); <-ctx.Done() }}
	testEngine, err := New(fixture.runner, fixture.Config)
	if err != nil {
		t.Fatal(err)
	}
	outputs := make(chan stageOutput)
	go func() { outputs <- runRequest(t.Context(), testEngine, buildRequest(generateTokens(1, 40), 400)) }()
	<-lookupStarted
	testEngine.Close()
	for _, output := range []stageOutput{<-outputs, runRequest(t.Context(), testEngine, buildRequest(generateTokens(1, 4), 4))} {
		if !errors.Is(output.err, engine.ErrStopped) {
			t.Errorf("error %v", output.err)
		}
	}
}

func TestEventsAndMetricsReportEachBlockLookupResult(t *testing.T) {
	fixture := newModelFixture(t)
	req := fixture.runPrefillStage(fixture.startEngine(), buildRequest(generateTokens(1, 6*testBlockSize+3), 4))
	fixture.corruptBlocks(req.Prompt, 3)
	registry := prometheus.NewRegistry()
	fixture.Metrics = registry
	testEngine := fixture.startEngine()
	fixture.runAndAssert(testEngine, buildRequest(generateTokens(1, 2*testBlockSize+1), 1))

	output := fixture.runAndAssert(testEngine, req)

	expected := []engine.BlockRange{
		{FirstIndex: 0, BlockCount: 2, Result: engine.LookupCached},
		{FirstIndex: 2, BlockCount: 1, Result: engine.LookupLoaded},
		{FirstIndex: 3, BlockCount: 1, Result: engine.LookupBad},
		{FirstIndex: 4, BlockCount: 2, Result: engine.LookupLoaded},
	}
	if !slices.Equal(output.blockRanges, expected) {
		t.Errorf("block ranges: actual %+v, expected %+v", output.blockRanges, expected)
	}
	engineMetrics := testEngine.loop.transferWorker.metrics
	waitUntil(t, "the recomputed block is counted as saved", func() bool { return testutil.ToFloat64(engineMetrics.blocksSaved) == 1 })
	actual := []float64{
		testutil.ToFloat64(engineMetrics.BlocksLoaded),
		testutil.ToFloat64(engineMetrics.BlocksBad.WithLabelValues("checksum")),
		testutil.ToFloat64(engineMetrics.TokensRecomputed),
	}
	if !slices.Equal(actual, []float64{5, 1, testBlockSize}) {
		t.Errorf("loaded, bad and recomputed are %v", actual)
	}
	if problems, err := testutil.GatherAndLint(registry); err != nil || len(problems) > 0 {
		t.Errorf("%v %v", problems, err)
	}
}

// The test avoids full blocks and top logprobs, which allocate a transfer and a candidate list.
func TestDecodeStepDoesNotAllocate(t *testing.T) {
	fixture := newModelFixture(t)
	fixture.BlockSize = 8 * testBlockSize
	stepper := fixture.newStepFixture()
	defer stepper.runWithLateTransfers()
	var streams []*testStream
	for seed := range 4 {
		req := buildRequest(generateTokens(seed, 3), 100)
		req.TopLogprobs, req.Sampling = 0, engine.Sampling{Temperature: 1, TopP: 0.9}
		streams = append(streams, stepper.startStream(req))
	}
	allocationCount := testing.AllocsPerRun(80, func() {
		stepper.runStep(t.Context())
		for _, stream := range streams {
			stream.events.poll()
		}
	})
	if generatedCount := len(streams[0].Tokens) - 3; allocationCount != 0 || generatedCount < 80 {
		t.Errorf("actual %v allocations per step over %d tokens, expected 0 over at least 80", allocationCount, generatedCount)
	}
}
