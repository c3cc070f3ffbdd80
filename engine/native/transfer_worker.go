package native

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/scheduler"
	"kvrelay/kvstore"
)

// A transferWorker copies blocks between pages and the store. It is safe for concurrent use, and
// accesses only the pages that a transfer has pinned.
type transferWorker struct {
	store             kvstore.Store
	namespace         kvstore.Namespace
	cache             *paged.Cache
	log               zerolog.Logger
	saveLog           zerolog.Logger // rate-limited, because a store that rejects one save usually rejects all
	metrics           *metrics
	slowStoreDetector slowStoreDetector
	isSaveFailing     atomic.Bool // see [engine.Status.IsSaveFailing]
}

func newTransferWorker(cfg Config, namespace kvstore.Namespace, cache *paged.Cache) *transferWorker {
	return &transferWorker{
		store: cfg.Store, namespace: namespace, cache: cache, metrics: newMetrics(cfg.Metrics),
		log: cfg.Log, saveLog: cfg.Log.Sample(&zerolog.BurstSampler{Burst: 1, Period: time.Minute}),
	}
}

// getTransferTimeout returns the timeout for transferring blockCount blocks. It exceeds the
// store's own timeout for one call, so that an unresponsive store opens its circuit breaker.
func (w *transferWorker) getTransferTimeout(blockCount int) time.Duration {
	const baseTimeout, bytesPerMillisecond = 3 * time.Second, 50_000
	return baseTimeout + time.Duration(blockCount*w.cache.Shape.Size()/bytesPerMillisecond)*time.Millisecond
}

// loadBlocks imports into its page each block of loads that the store has and that passes
// verification, and sets each block's Result.
func (w *transferWorker) loadBlocks(ctx context.Context, buffers *transferBuffers, loads ...*scheduler.Transfer) {
	blocks := collectBlocks(loads...)
	if !w.slowStoreDetector.shouldLoad() {
		w.metrics.blocksSkipped.Add(float64(len(blocks)))
		return
	}
	start, loadedTokenCount := time.Now(), 0
	defer func() { w.slowStoreDetector.recordLoad(loadedTokenCount, start) }()
	ctx, cancel := context.WithTimeout(ctx, w.getTransferTimeout(len(blocks)))
	defer cancel()
	sizes, err := w.lookupSizes(ctx, blocks)
	if err != nil {
		return // the lookup failed, so the blocks count as missing, not as bad
	}

	// The log is rate-limited, because a store failure during a load fails every block.
	log := w.log.Sample(&zerolog.BurstSampler{Burst: 4, Period: time.Second})
	rejectBlock := func(block *scheduler.Block, err error) {
		block.Result = engine.LookupBad
		w.metrics.BlocksBad.WithLabelValues(kvstore.ClassifyError(err)).Inc()
		log.Warn().Stringer("key", w.getKey(block)).Err(err).Msg("recomputing a bad block")
	}
	shape, foundBlocks := w.cache.Shape, blocks[:0]
	for i, block := range blocks {
		if sizes[i] == shape.Size() {
			foundBlocks = append(foundBlocks, block)
		} else if sizes[i] != kvstore.Absent {
			rejectBlock(block, kvstore.ErrSize)
		}
	}
	fetchBlocks := func(bufferIndex int, blocks []*scheduler.Block) {
		for batch := range slices.Chunk(blocks, w.countBlocksPerBatch(loadBatchBytes)) {
			entries := w.buildEntries(&buffers[bufferIndex], batch)
			for i, err := range w.store.Get(ctx, entries) {
				if err == nil {
					err = w.importBlock(entries[i], batch[i])
				}
				if err != nil {
					rejectBlock(batch[i], err)
				}
			}
		}
	}
	// A load of several batches uses two goroutines, so that one imports blocks while the other waits
	// for the store.
	var secondFetch sync.WaitGroup
	firstHalf := foundBlocks
	if len(foundBlocks) > w.countBlocksPerBatch(loadBatchBytes) {
		firstHalf = foundBlocks[:len(foundBlocks)/2]
		secondFetch.Go(func() { fetchBlocks(1, foundBlocks[len(firstHalf):]) })
	}
	fetchBlocks(0, firstHalf)
	secondFetch.Wait()
	for _, block := range foundBlocks {
		if block.Result == engine.LookupLoaded {
			loadedTokenCount += shape.Tokens
		}
	}
}

// importBlock verifies entry and copies its payload into block's page.
func (w *transferWorker) importBlock(entry kvstore.Entry, block *scheduler.Block) error {
	payload, err := w.cache.Shape.Decode(entry.Key, entry.Value)
	if err == nil {
		w.cache.Import(block.Page, payload)
		block.Result = engine.LookupLoaded
	}
	return err
}

// saveBlocks writes the blocks of a save or a flush. It calls onCopied exactly once, as soon as it
// no longer reads their pages.
func (w *transferWorker) saveBlocks(ctx context.Context, buffers *transferBuffers, transfer *scheduler.Transfer, onCopied func()) {
	blocks, shape := collectBlocks(transfer), w.cache.Shape
	err := ctx.Err()
	if transfer.Kind == scheduler.Flush && err == nil {
		blocks, err = w.findMissingBlocks(ctx, blocks)
	}
	isCopyDone := false
	for len(blocks) > 0 && err == nil {
		batch := blocks[:min(len(blocks), w.countBlocksPerBatch(saveBatchBytes))]
		entries := w.buildEntries(&buffers[0], batch)
		for i, entry := range entries {
			w.cache.Export(batch[i].Page, shape.Payload(entry.Value))
			shape.WriteHeader(entry.Key, entry.Value)
		}
		if isCopyDone = len(batch) == len(blocks); isCopyDone {
			onCopied()
		}
		err = w.store.Put(ctx, entries)
		w.isSaveFailing.Store(err != nil && ctx.Err() == nil && !errors.Is(err, kvstore.ErrDown))
		if err == nil {
			w.metrics.blocksSaved.Add(float64(len(batch)))
			blocks = blocks[len(batch):]
		}
	}
	if !isCopyDone {
		onCopied()
	}
	if err != nil {
		w.metrics.blocksDropped.Add(float64(len(blocks)))
		if !errors.Is(err, kvstore.ErrDown) && !errors.Is(err, kvstore.ErrSavesPaused) { // the store logs these errors itself
			w.saveLog.Warn().Err(err).Msg("saving blocks failed; workers that need them recompute them")
		}
	}
}

// findMissingBlocks returns the blocks that are absent from the store or have the wrong size. On
// error, it returns all blocks.
func (w *transferWorker) findMissingBlocks(ctx context.Context, blocks []*scheduler.Block) ([]*scheduler.Block, error) {
	sizes, err := w.lookupSizes(ctx, blocks)
	if err != nil {
		return blocks, err
	}
	missingBlocks := blocks[:0]
	for i, block := range blocks {
		if sizes[i] != w.cache.Shape.Size() {
			missingBlocks = append(missingBlocks, block)
		}
	}
	return missingBlocks, nil
}

func (w *transferWorker) lookupSizes(ctx context.Context, blocks []*scheduler.Block) ([]int, error) {
	keys := make([]kvstore.Key, len(blocks))
	for i, block := range blocks {
		keys[i] = w.getKey(block)
	}
	return w.store.Lookup(ctx, keys)
}

func (w *transferWorker) getKey(block *scheduler.Block) kvstore.Key {
	return kvstore.Key{Namespace: w.namespace, Hash: block.Hash}
}

func collectBlocks(transfers ...*scheduler.Transfer) (blocks []*scheduler.Block) {
	for _, transfer := range transfers {
		for i := range transfer.Blocks {
			blocks = append(blocks, &transfer.Blocks[i])
		}
	}
	return blocks
}

// transferBuffers hold the encoded blocks of a loader or of the saver: one batch for each of a
// load's two goroutines.
type transferBuffers [2][]byte

// A load batch is small enough to stay in the CPU cache until it is verified and imported. A save
// batch is larger, so that its pages are unpinned sooner.
const loadBatchBytes, saveBatchBytes = 1 << 20, 4 << 20

// countBlocksPerBatch returns the number of blocks that fit in batchBytes, and at least 1.
func (w *transferWorker) countBlocksPerBatch(batchBytes int) int {
	return max(1, batchBytes/w.cache.Shape.Size())
}

// buildEntries returns one entry per block. Their values are slices of buffer, which it grows as
// needed.
func (w *transferWorker) buildEntries(buffer *[]byte, blocks []*scheduler.Block) []kvstore.Entry {
	blockBytes := w.cache.Shape.Size()
	stride := blockBytes + max(kvstore.ReadPadding, 64) // keeps each value aligned
	*buffer = slices.Grow((*buffer)[:0], len(blocks)*stride)
	entries := make([]kvstore.Entry, len(blocks))
	for i, block := range blocks {
		entries[i] = kvstore.Entry{Key: w.getKey(block), Value: (*buffer)[i*stride : i*stride+blockBytes : (i+1)*stride]}
	}
	return entries
}
