// Package drill verifies, on an operator's own model and store, that cache faults do not change
// the output. Each scenario injects a fault between new engines, checks that it was triggered, and
// compares every token and logprob with those of an engine that has no store.
//
// Every scenario derives its root hash from a random salt, so its keys collide with no other
// block, and deletes the keys that it wrote.
package drill

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/internal/tokenizer"
	"kvrelay/kvstore"
)

// A Store is a [kvstore.Store] that can also delete keys.
type Store interface {
	kvstore.Store
	Delete(ctx context.Context, keys []kvstore.Key) error
}

// Config holds the model and the store of a drill.
type Config struct {
	Executor  native.Executor
	Tokenizer *tokenizer.Tokenizer
	Store     Store
	// WriteWrongType replaces a key's value with one of another Redis type than string. It is nil for
	// a store without types.
	WriteWrongType func(context.Context, kvstore.Key) error
}

// A Result is the outcome of one scenario.
type Result struct {
	Name     string
	Counters engine.Counters // summed over the outputs that were compared
	Elapsed  time.Duration
	Err      error // nil if it passed
}

// The errors of a failed scenario, other than those of the engine and the store.
var (
	ErrAnswerChanged = errors.New("the answer differs")
	// ErrFaultNotTriggered means that a counter or a stored block differs from what the scenario
	// expects: the fault was not triggered, or caused too much recomputation.
	ErrFaultNotTriggered = errors.New("the fault did not have the expected effect")
)

type scenario struct {
	name string
	run  func(*scenarioRun) error
}

// Run runs the scenarios sequentially, until ctx is done.
func Run(ctx context.Context, cfg Config) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		references := referenceOutputs{}
		for _, scenario := range slices.Concat(listTransferScenarios(), listCorruptionScenarios(cfg)) {
			start := time.Now()
			run := newScenarioRun(ctx, cfg, references)
			err := scenario.run(run)
			if cleanupErr := run.store.deleteWrittenKeys(); err == nil && cleanupErr != nil {
				err = fmt.Errorf("deleting the drill's blocks: %w", cleanupErr)
			}
			if ctx.Err() != nil || !yield(Result{scenario.name, run.counters, time.Since(start), err}) {
				return
			}
		}
	}
}

// checkCount returns an [ErrFaultNotTriggered] unless actual equals expected.
func checkCount(counterName string, actual, expected int) error {
	if actual != expected {
		return fmt.Errorf("%w: %s: actual %d, expected %d", ErrFaultNotTriggered, counterName, actual, expected)
	}
	return nil
}

func checkMinCount(counterName string, actual, expected int) error {
	return checkCount(counterName, min(actual, expected), expected)
}
