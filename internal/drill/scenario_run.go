package drill

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/engine/native/kernel"
	"kvrelay/kvstore"
)

const blockSize = 16

// A scenarioRun is the state of one running scenario.
type scenarioRun struct {
	Config
	ctx        context.Context
	rootHash   kvstore.BlockHash
	store      *hookedStore
	references referenceOutputs
	counters   engine.Counters
}

// referenceOutputs are the outputs of an engine without a store, indexed by getReferenceKey.
type referenceOutputs map[string][]engine.Token

// A stageOutput is the tokens and counters of one stage of a request.
type stageOutput struct {
	tokens   []engine.Token
	counters engine.Counters
}

func newScenarioRun(ctx context.Context, cfg Config, references referenceOutputs) *scenarioRun {
	return &scenarioRun{
		Config: cfg, ctx: ctx, rootHash: kvstore.ComputeRootHash("drill", rand.Text()), references: references,
		store: &hookedStore{Store: cfg.Store, writtenKeys: map[kvstore.Key]bool{}},
	}
}

// buildRequest returns a greedy request for maxNewTokens tokens. It requests top logprobs, because
// corrupt KV often changes them without changing the sampled tokens.
func (r *scenarioRun) buildRequest(prompt []int32, maxNewTokens int) engine.Request {
	return engine.Request{Prompt: prompt, MaxLen: len(prompt) + maxNewTokens, RootHash: r.rootHash, Logprobs: true, TopLogprobs: 3}
}

// generatePrompt returns the first tokenCount tokens of text followed by distinct sentences.
func (r *scenarioRun) generatePrompt(text string, tokenCount int) []int32 {
	for i := 1; i <= tokenCount; i++ {
		text += fmt.Sprintf(" Ledger %d shows %d sacks of grain.", i, i*i)
	}
	return r.Tokenizer.Encode(text, true)[:tokenCount]
}

// computeKeys returns the store keys of the full blocks of tokens.
func (r *scenarioRun) computeKeys(tokens []int32) (keys []kvstore.Key) {
	key := kvstore.Key{Namespace: native.ComputeNamespace(r.Executor.GetInfo(), blockSize), Hash: r.rootHash}
	for ; len(tokens) >= blockSize; tokens = tokens[blockSize:] {
		key.Hash = key.Hash.ComputeNext(tokens[:blockSize])
		keys = append(keys, key)
	}
	return keys
}

// buildEngineConfig returns the settings of an engine with enough pages to run all reqs
// concurrently.
func (r *scenarioRun) buildEngineConfig(reqs ...engine.Request) native.Config {
	cfg := native.Config{BlockSize: blockSize, MaxBatchTokens: 512, MaxSeqs: 16, Store: r.store, Log: zerolog.Nop()}
	for _, req := range reqs {
		cfg.ContextLen = max(cfg.ContextLen, req.MaxLen)
		cfg.CacheTokens += kernel.RoundUp(req.MaxLen, blockSize) + blockSize
	}
	return cfg
}

// withEngine calls callback with a new engine, and returns after the engine's saves have ended.
func (r *scenarioRun) withEngine(cfg native.Config, callback func(*native.Engine) error) error {
	if modelContextLen := r.Executor.GetInfo().Spec.ContextLen; cfg.ContextLen > modelContextLen {
		return fmt.Errorf("this scenario needs a context of %d tokens, and the model has %d", cfg.ContextLen, modelContextLen)
	}
	nativeEngine, err := native.New(r.Executor, cfg)
	if err != nil {
		return err
	}
	defer nativeEngine.Close()
	return callback(nativeEngine)
}

// runRequest runs req on target, and passes each event to onEvent unless that is nil.
func (r *scenarioRun) runRequest(target engine.Engine, req engine.Request, onEvent func(engine.Event)) (output stageOutput, _ error) {
	for event, err := range target.Continue(r.ctx, req) {
		if err != nil {
			return output, err
		}
		if onEvent != nil {
			onEvent(*event)
		}
		output.counters.Add(event.Counters)
		if event.Kind == engine.EventToken {
			output.tokens = append(output.tokens, event.Token)
		}
	}
	return output, nil
}

// runRequests runs reqs concurrently on a new engine.
func (r *scenarioRun) runRequests(cfg native.Config, reqs ...engine.Request) ([]stageOutput, error) {
	outputs, errs := make([]stageOutput, len(reqs)), make([]error, len(reqs))
	return outputs, r.withEngine(cfg, func(nativeEngine *native.Engine) error {
		var requestGroup sync.WaitGroup
		for i, req := range reqs {
			requestGroup.Go(func() { outputs[i], errs[i] = r.runRequest(nativeEngine, req, nil) })
		}
		requestGroup.Wait()
		return errors.Join(errs...)
	})
}

// runPrefill saves the blocks of the prompts to the store, and returns reqs with their first
// generated token.
func (r *scenarioRun) runPrefill(reqs ...engine.Request) ([]engine.Request, error) {
	reqs = slices.Clone(reqs)
	for i := range reqs {
		reqs[i].PauseAt = reqs[i].Len() + 1
	}
	outputs, err := r.runRequests(r.buildEngineConfig(reqs...), reqs...)
	if err != nil {
		return nil, err
	}
	if r.store.lastPutErr != nil {
		return nil, fmt.Errorf("the store rejected a block write: %w", r.store.lastPutErr)
	}
	for i, output := range outputs {
		reqs[i].Generated, reqs[i].PauseAt = []int32{output.tokens[0].ID}, 0
	}
	return reqs, nil
}

// runAndCompare runs reqs on a new engine, compares the outputs with the references, and returns
// the sum of their counters.
func (r *scenarioRun) runAndCompare(cfg native.Config, reqs ...engine.Request) (engine.Counters, error) {
	outputs, err := r.runRequests(cfg, reqs...)
	if err != nil {
		return engine.Counters{}, err
	}
	return r.compareOutputs(reqs, outputs)
}

// compareOutputs compares outputs with the reference outputs of reqs, and returns the sum of their
// counters.
func (r *scenarioRun) compareOutputs(reqs []engine.Request, outputs []stageOutput) (total engine.Counters, _ error) {
	for _, output := range outputs {
		total.Add(output.counters)
	}
	r.counters.Add(total)
	if err := r.computeReferences(reqs); err != nil {
		return total, err
	}
	for i, req := range reqs {
		if expected, actual := r.references[getReferenceKey(req)][len(req.Generated):], outputs[i].tokens; !slices.EqualFunc(expected, actual, isSameToken) {
			return total, fmt.Errorf("%w:\n%s", ErrAnswerChanged, r.formatDiff(expected, actual))
		}
	}
	return total, nil
}

// computeReferences computes the missing reference outputs of reqs, sequentially, on an engine
// with no store.
func (r *scenarioRun) computeReferences(reqs []engine.Request) error {
	cfg := r.buildEngineConfig(reqs...)
	cfg.Store = nil
	return r.withEngine(cfg, func(nativeEngine *native.Engine) error {
		for _, req := range reqs {
			if req.Generated = nil; r.references[getReferenceKey(req)] == nil {
				output, err := r.runRequest(nativeEngine, req, nil)
				if err != nil {
					return err
				}
				r.references[getReferenceKey(req)] = output.tokens
			}
		}
		return nil
	})
}

func getReferenceKey(req engine.Request) string { return fmt.Sprint(req.Prompt, req.MaxLen) }
