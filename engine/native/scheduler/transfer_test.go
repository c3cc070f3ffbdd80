package scheduler

import (
	"testing"

	"kvrelay/engine"
)

func TestOnlyBadAndMissingBlocksAreComputedAndSaved(t *testing.T) {
	tokens := newTokenRange(100, 17)
	for name, testCase := range map[string]struct {
		req              engine.Request
		expectedCounters engine.Counters
	}{
		"new request": {engine.Request{Prompt: tokens}, engine.Counters{CachedTokens: 8, BlocksLoaded: 2, BlocksBad: 1, TokensRecomputed: 4}},
		// An earlier stage computed the missing block, so it also counts as recomputed.
		"continuation": {engine.Request{Prompt: tokens[:16], Generated: tokens[16:]}, engine.Counters{BlocksLoaded: 2, BlocksBad: 1, TokensRecomputed: 8}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, Config{HasStore: true})
			seq := f.addRequest("seq", testCase.req)
			f.assertStep()
			f.assertTransfers("load seq [0 1 2 3]")

			f.completeLoad(engine.LookupLoaded, engine.LookupBad, engine.LookupLoaded, engine.LookupMissing)

			f.assertStep("seq 4-8", "seq 12-17 logits=1")
			f.assertTransfers("save seq [1]", "save seq [3]")
			f.assertEvents(seq, testCase.expectedCounters,
				newBlockRange(0, 1, engine.LookupLoaded), newBlockRange(1, 1, engine.LookupBad), newBlockRange(2, 1, engine.LookupLoaded))
		})
	}
}

func TestLoadExcludesCachedBlocksAndPromptLogprobPositions(t *testing.T) {
	f := newFixture(t, Config{HasStore: true})
	f.addPrompt("first", newTokenRange(100, 5))
	f.admitWithEmptyStore()
	f.assertStep("first 0-5 logits=1")
	f.completeTransfers()

	f.addRequest("second", engine.Request{Prompt: newTokenRange(100, 17), PromptLogprobStart: 13})
	f.assertStep()
	f.assertTransfers("load second [1 2]")
}

func TestSequenceWaitsForLoadOfSharedPrefixWithoutBlockingOthers(t *testing.T) {
	f := newFixture(t, Config{HasStore: true})
	f.addPrompt("loading", newTokenRange(100, 9))
	f.addPrompt("sharing", newTokenRange(100, 10))
	f.addPrompt("unrelated", newTokenRange(200, 3))
	f.assertStep("unrelated 0-3 logits=1")
	f.assertTransfers("load loading [0 1]")

	f.completeLoad(engine.LookupLoaded, engine.LookupBad)

	f.assertStep("loading 4-9 logits=1")
	f.assertTransfers("load sharing [1]", "save loading [1]") // the bad block's page was not published
	f.completeLoad(engine.LookupBad)
	f.assertStep("sharing 8-10 logits=1")
}

func TestFlushIncludesCachedLoadedAndComputedBlocks(t *testing.T) {
	f := newFixture(t, Config{HasStore: true})
	f.addPrompt("first", newTokenRange(100, 5))
	f.admitWithEmptyStore()
	f.assertStep("first 0-5 logits=1")
	f.completeTransfers()
	second := f.addPrompt("second", newTokenRange(100, 13))
	f.assertStep()
	f.completeLoad(engine.LookupLoaded)
	f.assertStep("second 8-13 logits=1")

	f.Flush(second.Sequence)
	f.assertTransfers("save second [2]", "flush second [0 1 2]")
}

func TestNoTransferIsQueuedWithoutStore(t *testing.T) {
	f := newFixture(t, Config{})
	seq := f.addPrompt("seq", newTokenRange(100, 9))
	f.assertStep("seq 0-9 logits=1")
	f.Preempt(seq.Sequence)
	f.assertTransfers()
}

func TestSavePinsPagesUntilCopyIsDone(t *testing.T) {
	f := newFixture(t, Config{PageCount: 3, HasStore: true})
	removed := f.addPrompt("removed", newTokenRange(100, 9))
	f.admitWithEmptyStore()
	f.assertStep("removed 0-9 logits=1")
	f.Remove(removed.Sequence)

	f.addPrompt("waiting", newTokenRange(200, 5))
	f.assertStep()
	f.assertStatus(engine.Status{Waiting: 1, PagesInUse: 2})

	f.completeCopy(f.transfers[0])
	f.Admit()
	f.assertStatus(engine.Status{Running: 1, PagesInUse: 2})
	if !removed.HasPendingTransfers() {
		t.Error("HasPendingTransfers is false between CompleteCopy and CompleteSave")
	}
}

func TestLoadOfRemovedSequencePinsPagesAndPublishesValidBlocks(t *testing.T) {
	f := newFixture(t, Config{PageCount: 3, HasStore: true})
	removed := f.addPrompt("removed", newTokenRange(100, 9))
	f.assertStep()
	f.Remove(removed.Sequence)
	f.assertStatus(engine.Status{PagesInUse: 2})

	f.completeLoad(engine.LookupLoaded, engine.LookupBad)
	f.assertStatus(engine.Status{})

	f.addPrompt("retried", newTokenRange(100, 9))
	f.assertStep()
	f.assertTransfers("load retried [1]")
}

func TestSequencePreemptedDuringLoadDoesNotUseEvictedBlocks(t *testing.T) {
	f := newFixture(t, Config{PageCount: 4, HasStore: true})
	older, preempted := f.addPrompt("older", newTokenRange(200, 3)), f.addPrompt("preempted", newTokenRange(100, 5))
	f.assertStep("older 0-3 logits=1")
	f.Preempt(preempted.Sequence)
	for range 9 { // older grows to 3 pages, so preempted does not fit
		f.appendTokens(older)
		f.runStep()
	}
	f.completeLoad(engine.LookupLoaded)
	f.appendTokens(older)
	f.assertStep("older 12-13 logits=1") // its fourth page evicts the loaded block
	f.Remove(older.Sequence)
	f.completeTransfers()

	f.assertStep()
	f.assertTransfers("load preempted [0]")
}
