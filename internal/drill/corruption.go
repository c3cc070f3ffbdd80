package drill

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"kvrelay/engine/native/paged"
	"kvrelay/kvstore"
)

// A corruption is one way to make a stored block invalid.
type corruption struct {
	name       string
	blockCount int // the number of blocks that apply invalidates
	// apply corrupts target in the store, and also neighbor if blockCount is 2.
	apply func(r *scenarioRun, target, neighbor kvstore.Entry) error
}

// Offsets in a block's header.
const (
	versionOffset  = 4
	layersOffset   = 8
	checksumOffset = 48
)

func listCorruptionScenarios(cfg Config) (scenarios []scenario) {
	corruptions := []corruption{
		newValueCorruption("a bit flipped in the header", func(value []byte) []byte { value[layersOffset] ^= 1; return value }),
		newValueCorruption("a bit flipped in the payload", func(value []byte) []byte { value[len(value)/2] ^= 1; return value }),
		newValueCorruption("a bit flipped in the checksum", func(value []byte) []byte { value[checksumOffset] ^= 1; return value }),
		newValueCorruption("a future format version", func(value []byte) []byte { value[versionOffset]++; return value }),
		newValueCorruption("a truncated value", func(value []byte) []byte { return value[:len(value)-1] }),
		newValueCorruption("an empty value", func(value []byte) []byte { return value[:0] }),
		newValueCorruption("an oversized value", func(value []byte) []byte { return append(value, value...) }),
		{"two values swapped", 2, func(r *scenarioRun, target, neighbor kvstore.Entry) error {
			return r.Store.Put(r.ctx, []kvstore.Entry{{Key: target.Key, Value: neighbor.Value}, {Key: neighbor.Key, Value: target.Value}})
		}},
		{"gone between lookup and read", 1, func(r *scenarioRun, target, _ kvstore.Entry) error {
			// A failed Delete is detected later, by the check of the bad block count.
			r.store.afterLookup = func([]kvstore.Key) { _ = r.Store.Delete(r.ctx, []kvstore.Key{target.Key}) }
			return nil
		}},
	}
	if cfg.WriteWrongType != nil {
		corruptions = append(corruptions, corruption{"a key of another type", 1, func(r *scenarioRun, target, _ kvstore.Entry) error {
			return r.WriteWrongType(r.ctx, target.Key)
		}})
	}
	for _, kind := range corruptions {
		scenarios = append(scenarios, scenario{kind.name, kind.runScenario})
	}
	return scenarios
}

func newValueCorruption(name string, transform func(value []byte) []byte) corruption {
	return corruption{name, 1, func(r *scenarioRun, target, _ kvstore.Entry) error {
		return r.Store.Put(r.ctx, []kvstore.Entry{{Key: target.Key, Value: transform(target.Value)}})
	}}
}

// runScenario applies c to the first, a middle and the last block of a prompt, in both load modes. Each
// time, only the corrupt blocks may be recomputed, and the store must end with their original
// bytes.
func (c corruption) runScenario(run *scenarioRun) error {
	const blockCount = 6
	reqs, err := run.runPrefill(run.buildRequest(run.generatePrompt("A block of this goes bad.", blockCount*blockSize+3), 4))
	if err != nil {
		return err
	}
	keys, cfg := run.computeKeys(reqs[0].Prompt), run.buildEngineConfig(reqs...)
	corruptAndCheck := func(blockIndex int) error {
		keyPair := []kvstore.Key{keys[blockIndex], keys[(blockIndex+1)%blockCount]}
		originalEntries, err := run.readEntries(keyPair)
		if err != nil {
			return err
		}
		target := kvstore.Entry{Key: originalEntries[0].Key, Value: slices.Clone(originalEntries[0].Value)}
		if err := c.apply(run, target, originalEntries[1]); err != nil {
			return fmt.Errorf("corrupting the block: %w", err)
		}
		counters, err := run.runAndCompare(cfg, reqs...)
		run.store.afterLookup = nil
		return cmp.Or(err, checkCount("bad blocks", counters.BlocksBad, c.blockCount), checkCount("blocks loaded", counters.BlocksLoaded, blockCount-c.blockCount),
			checkCount("tokens recomputed", counters.TokensRecomputed, c.blockCount*blockSize), run.checkRepaired(keyPair, originalEntries))
	}
	for _, cfg.SyncLoad = range []bool{true, false} {
		for _, blockIndex := range []int{0, blockCount / 2, blockCount - 1} {
			if err := corruptAndCheck(blockIndex); err != nil {
				return fmt.Errorf("block %d, %s: %w", blockIndex, formatLoadMode(cfg.SyncLoad), err)
			}
		}
	}
	return nil
}

func (r *scenarioRun) checkRepaired(keys []kvstore.Key, originalEntries []kvstore.Entry) error {
	currentEntries, err := r.readEntries(keys)
	if err != nil || !slices.EqualFunc(currentEntries, originalEntries, func(a, b kvstore.Entry) bool { return slices.Equal(a.Value, b.Value) }) {
		return errors.Join(fmt.Errorf("%w: the block was not repaired", ErrFaultNotTriggered), err)
	}
	return nil
}

// readEntries reads the values of keys, which must have the model's block size, without verifying
// them.
func (r *scenarioRun) readEntries(keys []kvstore.Key) ([]kvstore.Entry, error) {
	sizeInBytes := paged.GetBlockShape(r.Executor.GetInfo().Spec, blockSize).Size()
	entries := make([]kvstore.Entry, len(keys))
	for i, key := range keys {
		entries[i] = kvstore.Entry{Key: key, Value: make([]byte, sizeInBytes, sizeInBytes+kvstore.ReadPadding)}
	}
	if err := cmp.Or(r.Store.Get(r.ctx, entries)...); err != nil {
		return nil, fmt.Errorf("reading a block back: %w", err)
	}
	return entries, nil
}
