package native_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/internal/grammar"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

var targetModelFlag = flag.String("target-model", "", "directory of a larger SmolLM2 model to decode with the 135M as draft, which takes minutes")

// A timedExecutor reports a duration that depends only on the row count, so that a test
// speculates in the same way on every machine.
type timedExecutor struct {
	native.Executor
	passDuration, rowDuration time.Duration
	// sizeDivisor shrinks the reported model, so that a model can be a cheap draft of itself.
	sizeDivisor int
	passCount   atomic.Int64
}

func (e *timedExecutor) GetInfo() paged.ExecutorInfo {
	info := e.Executor.GetInfo()
	info.Spec.HiddenSize /= max(1, e.sizeDivisor)
	return info
}

func (e *timedExecutor) Forward(cache *paged.Cache, chunks []paged.Chunk, sink paged.Sink) paged.PassStats {
	e.Executor.Forward(cache, chunks, sink)
	e.passCount.Add(1)
	rowCount := 0
	for _, chunk := range chunks {
		rowCount += len(chunk.Tokens)
	}
	return paged.PassStats{Duration: max(e.passDuration, time.Duration(rowCount)*e.rowDuration)}
}

func newCheapDraft(executor native.Executor) *timedExecutor {
	return &timedExecutor{Executor: executor, passDuration: time.Microsecond, sizeDivisor: 32}
}

func (f *grammarFixture) startConfiguredEngine(executor native.Executor, cfg native.Config) *native.Engine {
	f.tb.Helper()
	cfg.BlockSize, cfg.MaxBatchTokens, cfg.MaxSeqs, cfg.Vocabulary = 16, 256, 8, grammar.NewVocabulary(f.Tokenizer)
	nativeEngine, err := native.New(executor, cfg)
	if err != nil {
		f.tb.Fatal(err)
	}
	f.tb.Cleanup(nativeEngine.Close)
	return nativeEngine
}

// An answer is the part of a stream that speculation must not change.
type answer struct {
	Tokens       []engine.Token
	FinishReason engine.FinishReason
	Error        string
}

func (a answer) getGeneratedIDs(req engine.Request) (ids []int32) {
	for _, token := range a.Tokens {
		if token.Position >= len(req.Prompt) {
			ids = append(ids, token.ID)
		}
	}
	return ids
}

// runStages runs req to its end. selectStage returns the engine and PauseAt of each stage.
func (f *grammarFixture) runStages(req engine.Request, selectStage func(length int) (*native.Engine, int)) (result answer, counters engine.Counters) {
	for result.FinishReason == "" && result.Error == "" {
		var worker *native.Engine
		worker, req.PauseAt = selectStage(req.Len())
		for event, err := range worker.Continue(f.tb.Context(), req) {
			if err != nil {
				result.Error = err.Error()
			}
			if event.Kind == engine.EventToken || event.Kind == engine.EventPromptLogprob {
				result.Tokens = append(result.Tokens, event.Token)
			}
			req.Advance(event)
			counters.Add(event.Counters)
			result.FinishReason += event.FinishReason
		}
	}
	return result, counters
}

func (f *grammarFixture) runOnEngine(worker *native.Engine, req engine.Request) (answer, engine.Counters) {
	return f.runStages(req, func(int) (*native.Engine, int) { return worker, 0 })
}

func pickRandom[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// generateRequest returns a request with a random combination of the features that affect sampling.
func (f *grammarFixture) generateRequest(rng *rand.Rand, grammars [][]byte) engine.Request {
	generateIDs := func(count int) (ids []int32) {
		for range count {
			ids = append(ids, 'a'+rng.Int32N(8))
		}
		return ids
	}
	prompt := generateIDs(1 + rng.IntN(40))
	req := engine.Request{
		Prompt: prompt, MaxLen: len(prompt) + 1 + rng.IntN(70), MinLen: len(prompt) + rng.IntN(20), Seed: rng.Uint64(), Choice: rng.IntN(3),
		Logprobs: true, TopLogprobs: 2, PromptLogprobStart: pickRandom(rng, 0, 0, 1), StopIDs: pickRandom(rng, f.EOS(), generateIDs(1)),
		Grammar: pickRandom(rng, nil, nil, pickRandom(rng, grammars...)), Share: engine.Share{TenantID: rng.Uint64N(2)},
		Sampling: engine.Sampling{
			Temperature: pickRandom[float32](rng, 0, 0.7, 1.5), TopK: pickRandom(rng, 0, 0, 5), TopP: pickRandom[float32](rng, 0, 0.8), MinP: pickRandom[float32](rng, 0, 0, 0.1),
			RepetitionPenalty: pickRandom[float32](rng, 0, 1.3), FrequencyPenalty: pickRandom[float32](rng, 0, 0.3), PresencePenalty: pickRandom[float32](rng, 0, 0.5),
			LogitBias: pickRandom(rng, nil, map[int32]float32{'a': 3}),
		},
	}
	if req.Grammar == nil && rng.IntN(2) == 0 {
		req.AllowedIDs, req.BadWords = generateIDs(4), []engine.BadWord{generateIDs(2), generateIDs(2), generateIDs(3)}
	}
	return req
}

// Each stage of a request runs on a random one of four engines that share a store, and whose
// pools are small enough to cause preemption.
func TestSpeculationChangesNoAnswer(t *testing.T) {
	const requestCount, concurrency = 60, 6
	for architecture, draftArchitecture := range map[string]string{"llama": "qwen2", "qwen3": "llama"} {
		fixture, rng := newGrammarFixture(t, testenv.CreateTinyModel(t, architecture)), rand.New(rand.NewPCG(1, 2))
		var grammars [][]byte
		for _, task := range readSchemaTasks(t)[:5] {
			grammars = append(grammars, fixture.buildRequest("", fixture.compileSchema(task.Schema), 1).Grammar)
		}
		cfg := native.Config{ContextLen: 112, CacheTokens: 144}
		reference, target := fixture.startConfiguredEngine(fixture.runner, cfg), &timedExecutor{Executor: fixture.runner, passDuration: time.Second}
		cfg.Store = kvstore.NewMemory(64 << 20)
		workers := []*native.Engine{fixture.startConfiguredEngine(target, cfg)}
		for _, draft := range []native.Executor{nil, newCheapDraft(fixture.runner), newCheapDraft(newGrammarFixture(t, testenv.CreateTinyModel(t, draftArchitecture)).runner)} {
			cfg.IsSpeculative, cfg.Draft = true, draft
			workers = append(workers, fixture.startConfiguredEngine(target, cfg))
		}

		var total engine.Counters
		for range requestCount / concurrency {
			var group sync.WaitGroup
			var counters [concurrency]engine.Counters
			start := make(chan struct{})
			usualWorker := pickRandom(rng, workers[1:]...)
			for i := range concurrency {
				req, stageRNG := fixture.generateRequest(rng, grammars), rand.New(rand.NewPCG(rng.Uint64(), 0))
				expected, _ := fixture.runOnEngine(reference, req)
				if rng.IntN(2) == 0 {
					req.Prediction = slices.DeleteFunc(expected.getGeneratedIDs(req), func(int32) bool { return rng.IntN(10) == 0 })
				}
				group.Go(func() {
					<-start
					var actual answer
					actual, counters[i] = fixture.runStages(req, func(length int) (*native.Engine, int) {
						return pickRandom(stageRNG, usualWorker, pickRandom(stageRNG, workers...)), pickRandom(stageRNG, 0, length+1+stageRNG.IntN(30))
					})
					if diff := cmp.Diff(expected, actual); diff != "" {
						t.Errorf("%s, %+v (-expected +actual):\n%.2000s", architecture, req, diff)
					}
				})
			}
			close(start)
			group.Wait()
			for _, delta := range counters {
				total.Add(delta)
			}
		}
		if t.Logf("%s: %+v", architecture, total); min(total.AcceptedProposals, total.RejectedProposals, total.BlocksLoaded) == 0 {
			t.Errorf("%s: expected accepted tokens, rejected tokens and loaded blocks", architecture)
		}
	}
}

// A model that is its own draft agrees on every token only if the draft has the same random
// numbers, sampling state and KV. The frequency penalty keeps the lookup from matching.
func TestSpeculationAcceptsEveryTokenOfAnExactDraft(t *testing.T) {
	fixture := newGrammarFixture(t, testenv.CreateTinyModel(t, "llama"))
	target, draft := &timedExecutor{Executor: fixture.runner, passDuration: time.Second}, newCheapDraft(fixture.runner)
	worker := fixture.startConfiguredEngine(target, native.Config{ContextLen: 256, CacheTokens: 1024, IsSpeculative: true, Draft: draft})
	req := engine.Request{Seed: 5, Choice: 1, MaxLen: 230, Sampling: engine.Sampling{Temperature: 0.7, TopP: 0.9, RepetitionPenalty: 1.2, FrequencyPenalty: 100}}
	for id := range int32(150) {
		req.Prompt = append(req.Prompt, id)
	}
	for id := range int32(100) {
		req.AllowedIDs = append(req.AllowedIDs, 150+id)
	}
	req.PauseAt = len(req.Prompt) + 1
	for _, err := range worker.Continue(t.Context(), req) {
		if err != nil || draft.passCount.Load() != 0 {
			t.Fatalf("error %v and %d draft passes before the first token, expected none", err, draft.passCount.Load())
		}
	}
	if _, counters := fixture.runOnEngine(worker, req); counters.AcceptedProposals < 50 || counters.RejectedProposals != 0 {
		t.Errorf("actual %+v, expected at least 50 of 80 tokens accepted and none rejected", counters)
	}
}

// A gateway stops reading at a stop string, which may be in the middle of a step's tokens.
func TestSpeculationCountsOnlyAcceptedTokensThatWereRead(t *testing.T) {
	fixture := newGrammarFixture(t, testenv.CreateTinyModel(t, "llama"))
	target := &timedExecutor{Executor: fixture.runner, passDuration: time.Second}
	worker := fixture.startConfiguredEngine(target, native.Config{ContextLen: 64, CacheTokens: 256, IsSpeculative: true})
	req := engine.Request{Prompt: []int32{'a'}, MaxLen: 12, Sampling: engine.Sampling{FrequencyPenalty: 100}}
	reference, _ := fixture.runOnEngine(worker, req)
	req.Prediction = reference.getGeneratedIDs(req)

	var counters engine.Counters
	var actual []int // the accepted count at each token
	for event, err := range worker.Continue(t.Context(), req) {
		if counters.Add(event.Counters); err != nil {
			t.Fatal(err)
		} else if event.Kind == engine.EventToken {
			actual = append(actual, counters.AcceptedProposals)
		}
	}
	// The prefill samples the first token. One step then accepts nine, and samples the last.
	if expected := []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9}; !slices.Equal(actual, expected) {
		t.Errorf("actual %v, expected %v", actual, expected)
	}
}

func TestSpeculationChangesNoAnswerOfRealModel(t *testing.T) {
	if testing.Short() {
		t.Skip("needs the default model")
	}
	const code = "def total(items):\n    result = 0\n    for item in items:\n        result += item.price * item.count\n    return result\n"
	draftDirectory := testenv.DownloadDefaultModel(t)
	directory, maxNewTokens, prompts := draftDirectory, 24, []string{"Repeat this code with a docstring:\n" + code}
	if *targetModelFlag != "" {
		directory, maxNewTokens, prompts = *targetModelFlag, 64, append(prompts, "Why is the sky blue?")
	}
	fixture := newGrammarFixture(t, directory)
	draftModel, err := cpu.Load(t.Context(), draftDirectory, 1, kernel.Int8)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(draftModel.Close)
	pool := cpu.NewThreadPool(1)
	t.Cleanup(pool.Close)
	draft := &timedExecutor{Executor: cpu.NewRunner(draftModel, kernel.ListAvailable()[0], pool), passDuration: 8 * time.Millisecond, rowDuration: 2 * time.Millisecond, sizeDivisor: 4}
	target := &timedExecutor{Executor: fixture.runner, passDuration: 100 * time.Millisecond, rowDuration: 25 * time.Millisecond}

	cfg := native.Config{ContextLen: 256, CacheTokens: 1024, Store: kvstore.NewMemory(256 << 20)}
	workers := []*native.Engine{fixture.startConfiguredEngine(target, cfg)}
	for _, cfg.Draft = range []native.Executor{nil, draft} {
		cfg.IsSpeculative = true
		workers = append(workers, fixture.startConfiguredEngine(target, cfg))
	}
	for promptIndex, prompt := range prompts {
		for _, temperature := range []float32{0, 0.7} {
			req := fixture.buildRequest(prompt, grammar.Literal("a"), maxNewTokens)
			req.Grammar, req.Sampling.Temperature, req.Logprobs, req.TopLogprobs = nil, temperature, true, 2
			expected, _ := fixture.runOnEngine(workers[0], req)
			for i, name := range []string{"lookup", "draft"} {
				actual, counters := fixture.runOnEngine(workers[1+i], req)
				summary := fmt.Sprintf("prompt %d, temperature %v, %s: %d tokens, %d accepted, %d rejected",
					promptIndex, temperature, name, len(actual.Tokens), counters.AcceptedProposals, counters.RejectedProposals)
				if diff := cmp.Diff(expected, actual); diff != "" || expected.Error != "" || name == "draft" && counters.AcceptedProposals == 0 {
					t.Errorf("%s (-expected +actual):\n%.2000s", summary, diff)
				}
				t.Log(summary)
			}
		}
	}
}
