package scheduler

import (
	"testing"

	"kvrelay/engine"
)

func TestRemoveInEveryStateLeavesOnlyPinnedPagesInUse(t *testing.T) {
	runChunks := func(f *fixture, chunkCount int) {
		f.admitWithEmptyStore()
		for range chunkCount {
			f.runStep()
		}
	}
	for state, testCase := range map[string]struct {
		enterState          func(*fixture, *testSequence)
		expectedPinnedPages int
	}{
		"waiting":                {func(*fixture, *testSequence) {}, 0},
		"load queued":            {func(f *fixture, _ *testSequence) { f.Admit() }, 2},
		"loading":                {func(f *fixture, _ *testSequence) { f.runStep() }, 2},
		"loaded":                 {func(f *fixture, _ *testSequence) { f.runStep(); f.completeLoad(engine.LookupLoaded) }, 0},
		"prefilling":             {func(f *fixture, _ *testSequence) { runChunks(f, 1); f.completeTransfers() }, 0},
		"prefilling, saving":     {func(f *fixture, _ *testSequence) { runChunks(f, 1) }, 1},
		"decoding":               {func(f *fixture, seq *testSequence) { runChunks(f, 2); f.completeTransfers(); f.appendTokens(seq) }, 0},
		"flushing":               {func(f *fixture, seq *testSequence) { runChunks(f, 2); f.Flush(seq.Sequence) }, 2},
		"preempted, loading":     {func(f *fixture, seq *testSequence) { f.runStep(); f.Preempt(seq.Sequence) }, 2},
		"preempted, flushing":    {func(f *fixture, seq *testSequence) { runChunks(f, 1); f.Preempt(seq.Sequence) }, 1},
		"preempted, flush ended": {func(f *fixture, seq *testSequence) { runChunks(f, 1); f.Preempt(seq.Sequence); f.completeTransfers() }, 0},
		"removed":                {func(f *fixture, seq *testSequence) { runChunks(f, 1); f.Remove(seq.Sequence) }, 1},
	} {
		t.Run(state, func(t *testing.T) {
			f := newFixture(t, Config{MaxBatchTokens: 6, HasStore: true})
			seq := f.addPrompt("seq", newTokenRange(100, 10))
			testCase.enterState(f, seq)

			f.Remove(seq.Sequence)

			f.assertStep()
			f.assertStatus(engine.Status{PagesInUse: testCase.expectedPinnedPages})
			f.completeTransfers()
			f.assertStep()
			f.assertStatus(engine.Status{})
		})
	}
}

func TestRemoveKeepsPagesThatAnotherSequenceReferences(t *testing.T) {
	f := newFixture(t, Config{PageCount: 6})
	removed, remaining := f.addPrompt("removed", newTokenRange(100, 9)), f.addPrompt("remaining", newTokenRange(100, 10))
	f.assertStep("removed 0-9 logits=1")
	f.assertStep("remaining 8-10 logits=1")

	f.Remove(removed.Sequence)

	f.assertStatus(engine.Status{Running: 1, PagesInUse: 3})
	f.addPrompt("unrelated", newTokenRange(200, 8))
	f.assertStep("unrelated 0-8 logits=1")
	f.appendTokens(remaining)
	f.assertStep("remaining 10-11 logits=1")
}
