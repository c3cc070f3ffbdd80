// Package native is the built-in inference engine: paged KV with a prefix cache, continuous
// batching and chunked prefill, with blocks saved to and loaded from a store. An [Executor] runs
// its forward passes.
//
// One goroutine, the step loop, owns the scheduler and the sequences. It never blocks on a client,
// and blocks on the store only for a synchronous load. Callers, loaders and the saver push
// callbacks to its inbox, and it runs them between steps.
package native

import (
	"context"
	"fmt"
	"iter"
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/native/arena"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/sample"
	"kvrelay/engine/native/scheduler"
	"kvrelay/internal/grammar"
	"kvrelay/kvstore"
)

// An Executor runs the forward passes of one model.
type Executor interface {
	GetInfo() paged.ExecutorInfo
	// Forward computes chunks, writes their KV to cache and passes the requested
	// logits to sink. Engines that share the executor call it concurrently.
	Forward(cache *paged.Cache, chunks []paged.Chunk, sink paged.Sink) paged.PassStats
}

// Config holds the settings of an engine.
type Config struct {
	Limits
	Store    kvstore.Store // optional
	SyncLoad bool          // a load blocks the step that admits its sequence

	IsSpeculative bool     // steps verify proposed tokens, which never changes an answer
	Draft         Executor // optional; proposes tokens if IsSpeculative. It must have the model's tokenizer

	Tokenizer  string              // the tokenizer's digest, part of the fingerprint
	Vocabulary *grammar.Vocabulary // engines may share one; if nil, requests with a grammar are rejected
	Contention *ContentionDetector // optional; engines that share threads should share one
	Log        zerolog.Logger
	Metrics    prometheus.Registerer // optional
}

// An Engine is an [engine.Engine] that computes in this process.
type Engine struct {
	info          engine.Info
	vocabSize     int
	grammarWorker *grammarWorker
	loop          *stepLoop
	memory        *arena.Arena

	inbox        *queue[func()] // bounded by the number of Continue calls in progress and of pinned pages
	loads, saves *transferQueue

	cancel     context.CancelFunc
	goroutines sync.WaitGroup
}

// There is one more loader than a tenant may use, so that its loads cannot block another tenant's.
// There is a single saver, so a tenant's saves run in order.
const (
	maxLoadsPerTenant = 4
	loaderCount       = maxLoadsPerTenant + 1
)

// New starts an engine on executor, which other engines may share. The caller must close the
// engine.
func New(executor Executor, cfg Config) (*Engine, error) {
	modelInfo := executor.GetInfo()
	if err := cfg.validate(modelInfo.Spec.ContextLen); err != nil {
		return nil, err
	}
	shape, pageCount, layout := paged.GetBlockShape(modelInfo.Spec, cfg.BlockSize), cfg.getPageCount(), paged.NewPackedLayout(cfg.BlockSize)
	elementCount := paged.CountElements(shape, pageCount, layout)
	var draftShape kvstore.Shape
	if cfg.Draft != nil {
		draftShape = paged.GetBlockShape(cfg.Draft.GetInfo().Spec, cfg.BlockSize)
		elementCount += paged.CountElements(draftShape, pageCount, layout)
	}
	memory, err := arena.New(elementCount)
	if err != nil {
		return nil, fmt.Errorf("%w: lower --kv-cache-tokens", err)
	}
	namespace := ComputeNamespace(modelInfo, cfg.BlockSize)
	instance := &Engine{
		info: engine.Info{
			Fingerprint: engine.Fingerprint{
				Weights: modelInfo.Digest, Quantization: string(modelInfo.Quantization), Tokenizer: cfg.Tokenizer,
				Arithmetic: kernel.Version, Sampler: sample.Version,
			},
			Namespace: namespace.String(), BlockSize: cfg.BlockSize, ContextLen: cfg.ContextLen,
		},
		vocabSize: modelInfo.Spec.VocabSize, grammarWorker: newGrammarWorker(cfg.Vocabulary), memory: memory,
		inbox: newQueue[func()](), loads: newTransferQueue(), saves: newTransferQueue(),
	}
	worker := newTransferWorker(cfg, namespace, paged.New(shape, pageCount, layout, memory.Allocate))
	if cfg.Vocabulary != nil {
		instance.info.Fingerprint.Grammar = grammar.Version
	}
	instance.loop = newStepLoop(executor, worker, cfg, instance.dispatchTransfer)
	if cfg.IsSpeculative {
		var draftCache *paged.Cache
		if cfg.Draft != nil {
			draftCache = paged.New(draftShape, pageCount, layout, memory.Allocate)
		}
		instance.loop.speculator = newSpeculator(instance.loop.scheduler, modelInfo, cfg, draftCache)
	}

	var ctx context.Context
	ctx, instance.cancel = context.WithCancel(context.Background())
	instance.goroutines.Go(func() { instance.runLoop(ctx) })
	instance.goroutines.Go(func() { instance.runSaver(worker) })
	for range loaderCount {
		instance.goroutines.Go(func() { instance.runLoader(ctx, worker) })
	}
	return instance, nil
}

// ComputeNamespace returns a digest of every input, other than the tokens, that determines the
// bytes of model's blocks.
func ComputeNamespace(model paged.ExecutorInfo, blockSize int) kvstore.Namespace {
	return kvstore.NewNamespace("native", strconv.Itoa(kernel.Version), model.Digest, string(model.Quantization), kvstore.BF16.String(), strconv.Itoa(blockSize))
}

// GetInfo implements [engine.Local].
func (e *Engine) GetInfo() engine.Info { return e.info }

// Status returns the scheduler's status at the start of the latest step.
func (e *Engine) Status() engine.Status {
	status := e.loop.transferWorker.metrics.getStatus()
	status.IsSaveFailing = e.loop.transferWorker.isSaveFailing.Load()
	return status
}

// Continue implements [engine.Engine].
func (e *Engine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		yieldedEvent := new(engine.Event)
		yieldCopy := func(event engine.Event) bool {
			*yieldedEvent = event
			return yield(yieldedEvent, nil)
		}
		if err := e.streamEvents(ctx, &req, yieldCopy); err != nil {
			yield(new(engine.Event), err)
		}
	}
}

func (e *Engine) streamEvents(ctx context.Context, req *engine.Request, yield func(engine.Event) bool) error {
	if err := req.Validate(e.vocabSize, e.info.ContextLen); err != nil {
		return err
	}
	seq := newSequence(req)
	releaseConstraint, err := e.initConstraint(ctx, seq)
	defer releaseConstraint()
	if err != nil {
		return err
	}
	if !e.inbox.push(func() { e.loop.addSequence(seq) }) {
		return engine.ErrStopped
	}
	defer e.inbox.push(func() { e.loop.cancelSequence(seq) })

	for ctx.Err() == nil {
		event, ok := seq.events.pop(ctx.Done())
		switch {
		case !ok && ctx.Err() == nil:
			return seq.err
		case ok && !yield(event):
			return nil
		case event.FinishReason != "" || event.Kind == engine.EventToken && event.Token.Position+1 == req.PauseAt:
			// The event queue closes when the saves have ended. The timeout keeps a slow store from delaying
			// the next stage.
			saveCtx, cancel := context.WithTimeout(ctx, e.loop.transferWorker.getTransferTimeout(req.Len()/e.loop.blockSize))
			seq.events.pop(saveCtx.Done())
			cancel()
			return nil
		}
	}
	return ctx.Err()
}

// Close ends the open streams, completes the queued saves, and frees the pages.
func (e *Engine) Close() {
	e.cancel()
	e.goroutines.Wait()
	e.memory.Close()
}

func (e *Engine) runLoop(ctx context.Context) {
	for ctx.Err() == nil {
		e.drainInbox()
		if e.loop.runStep(ctx) {
			continue
		}
		if callback, ok := e.inbox.pop(ctx.Done()); ok {
			callback()
		}
	}
	e.inbox.close()
	e.drainInbox()
	e.loop.stopAllSequences()
	e.loads.close()
	e.saves.close()
}

func (e *Engine) drainInbox() {
	for callback, ok, _ := e.inbox.poll(); ok; callback, ok, _ = e.inbox.poll() {
		callback()
	}
}

// dispatchTransfer sets a deadline that includes the time in the queue, so that with a slow store
// loads and saves are dropped and their pages unpinned.
func (e *Engine) dispatchTransfer(transfer *scheduler.Transfer) {
	transfers := e.saves
	if transfer.Kind == scheduler.Load {
		transfers = e.loads
	}
	transfers.push(transfer, time.Now().Add(e.loop.transferWorker.getTransferTimeout(len(transfer.Blocks))))
}

func (e *Engine) runLoader(ctx context.Context, worker *transferWorker) {
	var buffers transferBuffers
	e.loads.runTransfers(func(queued queuedTransfer) {
		// A load that starts gets its full timeout, so that a long queue does not count as a store failure.
		if time.Now().Before(queued.deadline) {
			worker.loadBlocks(ctx, &buffers, queued.Transfer)
		} else {
			worker.metrics.blocksSkipped.Add(float64(len(queued.Blocks)))
		}
		e.inbox.push(func() { e.loop.handleLoadDone(queued.Transfer) })
	})
}

func (e *Engine) runSaver(worker *transferWorker) {
	var buffers transferBuffers
	e.saves.runTransfers(func(queued queuedTransfer) {
		ctx, cancel := context.WithDeadline(context.Background(), queued.deadline)
		defer cancel()
		worker.saveBlocks(ctx, &buffers, queued.Transfer, func() { e.inbox.push(func() { e.loop.handleCopyDone(queued.Transfer) }) })
		e.inbox.push(func() { e.loop.handleSaveDone(queued.Transfer) })
	})
}
