package native

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"kvrelay/engine"
	"kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// These tests cover the interaction of faults with the scheduler. Package drill covers each kind
// of bad block, at each position and in both load modes, and failed transfers.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testBlockSize = 16

// A modelFixture is a real, tiny model and the Config of the next engine that it starts.
type modelFixture struct {
	Config
	t      *testing.T
	runner *cpu.Runner
}

func newModelFixture(t *testing.T) *modelFixture {
	return newModelFixtureFromDirectory(t, testenv.CreateTinyModel(t, "llama"))
}

// loadRunner returns a runner, on one thread, of the model in dir.
func loadRunner(t *testing.T, dir string, quantization kernel.Quantization) *cpu.Runner {
	t.Helper()
	model, err := cpu.Load(t.Context(), dir, 1, quantization)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(model.Close)
	pool := cpu.NewThreadPool(1)
	t.Cleanup(pool.Close)
	return cpu.NewRunner(model, kernel.ListAvailable()[0], pool)
}

func newModelFixtureFromDirectory(t *testing.T, dir string) *modelFixture {
	return &modelFixture{
		t: t, runner: loadRunner(t, dir, kernel.None),
		ContextLen: 32 * testBlockSize, CacheTokens: 64 * testBlockSize, BlockSize: testBlockSize, MaxBatchTokens: 512, MaxSeqs: 16,
		Store: kvstore.NewMemory(256 << 20), Log: zerolog.Nop(),
	}
}

// forEachLoadMode runs scenario with asynchronous and with synchronous loads.
func forEachLoadMode(t *testing.T, scenario func(*testing.T, *modelFixture)) {
	for name, isSyncLoad := range map[string]bool{"async": false, "sync": true} {
		t.Run(name, func(t *testing.T) {
			fixture := newModelFixture(t)
			fixture.SyncLoad = isSyncLoad
			scenario(t, fixture)
		})
	}
}

// withPageCount returns a copy of f whose page pool and context length are pageCount pages.
func (f modelFixture) withPageCount(pageCount int) *modelFixture {
	f.ContextLen, f.CacheTokens = pageCount*f.BlockSize, pageCount*f.BlockSize
	return &f
}

// startEngine starts an engine, and asserts at the end of the test that all its pages are free.
func (f *modelFixture) startEngine() *Engine {
	testEngine, err := New(f.runner, f.Config)
	if err != nil {
		f.t.Fatal(err)
	}
	f.t.Cleanup(func() {
		defer testEngine.Close()
		f.waitUntilIdle(testEngine)
	})
	return testEngine
}

func (f *modelFixture) waitUntilIdle(testEngine *Engine) {
	waitUntil(f.t, "the engine is idle and every page is free", func() bool {
		status := testEngine.Status()
		return status.Running+status.Waiting+status.PagesInUse == 0
	})
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}

// generateTokens returns tokenCount tokens that depend only on seed, so a shorter result is a
// prefix of a longer one.
func generateTokens(seed, tokenCount int) []int32 {
	rng, ids := rand.New(rand.NewPCG(uint64(seed), 0)), make([]int32, tokenCount)
	for i := range ids {
		ids[i] = rng.Int32N(256)
	}
	return ids
}

func buildRequest(prompt []int32, maxNewTokens int) engine.Request {
	return engine.Request{Prompt: prompt, MaxLen: len(prompt) + maxNewTokens, Logprobs: true, TopLogprobs: 3}
}

// A stageOutput accumulates the events of one stage.
type stageOutput struct {
	engine.Counters
	tokens       []engine.Token
	blockRanges  []engine.BlockRange
	finishReason engine.FinishReason
	err          error
}

func (o *stageOutput) addEvent(event engine.Event) {
	o.Add(event.Counters)
	o.finishReason += event.FinishReason
	switch event.Kind {
	case engine.EventPromptLogprob, engine.EventToken:
		o.tokens = append(o.tokens, event.Token)
	case engine.EventBlockLookup:
		o.blockRanges = append(o.blockRanges, event.BlockRange)
	default:
	}
}

func (o *stageOutput) getTokenIDs() (ids []int32) {
	for _, token := range o.tokens {
		ids = append(ids, token.ID)
	}
	return ids
}

func runRequest(ctx context.Context, testEngine engine.Engine, req engine.Request) (output stageOutput) {
	for event, err := range testEngine.Continue(ctx, req) {
		output.addEvent(*event)
		output.err = err
	}
	return output
}

// assertMatchesReference asserts that actual equals the output of req, run alone on an engine with
// no store. It returns actual.
func (f *modelFixture) assertMatchesReference(req engine.Request, actual stageOutput) stageOutput {
	f.t.Helper()
	cfg := f.Config
	cfg.Store, cfg.Metrics, cfg.MaxBatchTokens = nil, nil, 512
	testEngine, err := New(f.runner, cfg)
	if err != nil {
		f.t.Fatal(err)
	}
	defer testEngine.Close()
	generatedCount := len(req.Generated)
	req.Generated = nil
	expected := runRequest(f.t.Context(), testEngine, req)
	if diff := cmp.Diff(expected.tokens[generatedCount:], actual.tokens); diff != "" || actual.finishReason != expected.finishReason || actual.err != nil {
		f.t.Errorf("finish %q, error %v, and (-expected +actual):\n%.2000s", actual.finishReason, actual.err, diff)
	}
	return actual
}

// runAndAssert runs req on testEngine, and asserts that the output matches the reference.
func (f *modelFixture) runAndAssert(testEngine *Engine, req engine.Request) stageOutput {
	f.t.Helper()
	return f.assertMatchesReference(req, runRequest(f.t.Context(), testEngine, req))
}

// runAllAndAssert is like runAndAssert for concurrent requests, and returns the sum of their
// counters.
func (f *modelFixture) runAllAndAssert(testEngine *Engine, reqs ...engine.Request) (total engine.Counters) {
	f.t.Helper()
	outputs := make([]stageOutput, len(reqs))
	var requestGroup sync.WaitGroup
	for i, req := range reqs {
		requestGroup.Go(func() { outputs[i] = runRequest(f.t.Context(), testEngine, req) })
	}
	requestGroup.Wait()
	for i, req := range reqs {
		total.Add(f.assertMatchesReference(req, outputs[i]).Counters)
	}
	return total
}

// runPrefillStage runs the prefill stage of req on testEngine, and returns the request for its
// decode stage.
func (f *modelFixture) runPrefillStage(testEngine *Engine, req engine.Request) engine.Request {
	f.t.Helper()
	req.PauseAt = req.Len() + 1
	output := runRequest(f.t.Context(), testEngine, req)
	if output.err != nil || len(output.tokens) != 1 {
		f.t.Fatalf("the prefill stage returned %+v", output)
	}
	req.Generated, req.PauseAt = output.getTokenIDs(), 0
	return req
}

// computeKeys returns the store keys of the full blocks of tokens, with the zero root hash.
func (f *modelFixture) computeKeys(tokens []int32) (keys []kvstore.Key) {
	key := kvstore.Key{Namespace: ComputeNamespace(f.runner.GetInfo(), f.BlockSize)}
	for blockTokens := range slices.Chunk(tokens[:len(tokens)/f.BlockSize*f.BlockSize], f.BlockSize) {
		key.Hash = key.Hash.ComputeNext(blockTokens)
		keys = append(keys, key)
	}
	return keys
}

func (f *modelFixture) readEntry(key kvstore.Key) (kvstore.Entry, error) {
	sizeInBytes := paged.GetBlockShape(f.runner.Config, f.BlockSize).Size()
	entry := kvstore.Entry{Key: key, Value: make([]byte, sizeInBytes, sizeInBytes+kvstore.ReadPadding)}
	return entry, f.Store.Get(f.t.Context(), []kvstore.Entry{entry})[0]
}

// countValidBlocks returns the number of blocks of tokens that are in the store and pass
// verification.
func (f *modelFixture) countValidBlocks(tokens []int32) (validCount int) {
	for _, key := range f.computeKeys(tokens) {
		if entry, err := f.readEntry(key); err == nil {
			if _, err := kvstore.Verify(key, entry.Value); err == nil {
				validCount++
			}
		}
	}
	return validCount
}

// corruptBlocks flips the sign bit of the first key element in the stored blocks of tokens at
// blockIndices.
func (f *modelFixture) corruptBlocks(tokens []int32, blockIndices ...int) {
	f.t.Helper()
	for _, blockIndex := range blockIndices {
		entry, err := f.readEntry(f.computeKeys(tokens)[blockIndex])
		entry.Value[kvstore.HeaderSize+1] ^= 0x80
		if err != nil || f.Store.Put(f.t.Context(), []kvstore.Entry{entry}) != nil {
			f.t.Fatalf("cannot corrupt block %d: %v", blockIndex, err)
		}
	}
}

// assertCounters asserts that actual equals expected, ignoring actual.CachedTokens.
func assertCounters(t *testing.T, actual, expected engine.Counters) {
	t.Helper()
	if actual.CachedTokens = 0; actual != expected {
		t.Errorf("counters: actual %+v, expected %+v", actual, expected)
	}
}
