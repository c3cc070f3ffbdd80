package native

import (
	"cmp"
	"context"
	"slices"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/sample"
	"kvrelay/engine/native/scheduler"
)

// maxWaitingCount is the length of the waiting queue at which new requests are rejected, if their
// tenant has its share of them. Continuations are still accepted.
const maxWaitingCount = 4096

// A stepLoop is the state and logic of an engine, without its goroutines. It is not safe for
// concurrent use.
type stepLoop struct {
	scheduler      *scheduler.Scheduler
	sequences      map[*scheduler.Sequence]*sequence // the sequences whose streams are open
	executor       Executor
	transferWorker *transferWorker
	speculator     *speculator // nil if speculation is off
	blockSize      int
	// dispatchTransfer starts a transfer asynchronously. A load ends with handleLoadDone; a save or
	// flush with handleCopyDone and then handleSaveDone.
	dispatchTransfer func(*scheduler.Transfer)
	isSyncLoad       bool
	transferBuffers  transferBuffers // for synchronous loads

	costModel scheduler.CostModel
	stepTimer stepTimer
	// computeBudget returns the next step's budget. The simulation replaces it, because it reads the clock.
	computeBudget func() scheduler.Budget

	// State of the current step. work[i] becomes chunks[i], and results[i] has one event per row of
	// logits of that chunk.
	work       []scheduler.Work
	chunks     []paged.Chunk
	results    [][]engine.Event
	workspaces []*sample.Workspace // indexed by thread
	sink       paged.Sink
}

func newStepLoop(executor Executor, worker *transferWorker, cfg Config, dispatchTransfer func(*scheduler.Transfer)) *stepLoop {
	info := executor.GetInfo()
	costModel, contention := newCostModel(info.Spec), cmp.Or(cfg.Contention, new(ContentionDetector))
	l := &stepLoop{
		scheduler: scheduler.New(scheduler.Config{
			PageCount: cfg.getPageCount(), BlockSize: cfg.BlockSize, MaxBatchTokens: cfg.MaxBatchTokens, MaxSeqs: cfg.MaxSeqs,
			HasStore: cfg.Store != nil, CostModel: costModel,
		}),
		sequences: map[*scheduler.Sequence]*sequence{}, executor: executor, transferWorker: worker, blockSize: cfg.BlockSize,
		dispatchTransfer: dispatchTransfer, isSyncLoad: cfg.SyncLoad, costModel: costModel,
	}
	var tenantIDs []uint64
	l.computeBudget = func() scheduler.Budget {
		tenantIDs = l.scheduler.AppendTenantIDs(tenantIDs[:0])
		return l.stepTimer.computeBudget(contention.observeTenants(tenantIDs))
	}
	for range info.ThreadCount {
		l.workspaces = append(l.workspaces, sample.NewWorkspace(info.Kernels))
	}
	l.sink = func(threadIndex, chunkIndex, position int, logits []float32) {
		work := &l.work[chunkIndex]
		seq, results, row := l.sequences[work.Sequence], l.results[chunkIndex], position-(work.End-work.LogitCount)
		if results[row] = (engine.Event{}); position < work.End || seq.canSampleAfter(position-work.End, &results[row-1]) {
			results[row] = seq.processLogits(l.workspaces[threadIndex], logits, position+1)
		}
	}
	return l
}

func (l *stepLoop) addSequence(seq *sequence) {
	if !seq.req.IsContinuation() && l.scheduler.IsQueueFull(seq.req.Share, maxWaitingCount) {
		seq.isDone, seq.err = true, engine.ErrBusy
		seq.events.close()
		return
	}
	seq.Sequence = l.scheduler.Add(seq.req, func(event engine.Event) { l.emitStatistics(seq, event) })
	l.sequences[seq.Sequence] = seq
}

func (l *stepLoop) emitStatistics(seq *sequence, event engine.Event) {
	l.transferWorker.metrics.addCounters(event.Counters)
	seq.events.push(event)
}

// runStep schedules and computes one batch, and emits its events. It returns false if no progress
// is possible until a sequence is added or cancelled, or a transfer ends.
func (l *stepLoop) runStep(ctx context.Context) bool {
	l.scheduler.Admit()
	hasLoaded := l.startTransfers(ctx)
	l.transferWorker.metrics.recordStatus(l.scheduler.GetStatus())
	budget := l.computeBudget()
	if l.work = l.scheduler.Schedule(budget); len(l.work) == 0 {
		return hasLoaded
	}
	if l.speculator != nil {
		l.speculator.proposeTokens(l.work, l.sequences, budget.IsContended)
	}

	l.chunks, l.results = l.chunks[:0], slices.Grow(l.results[:0], len(l.work))[:len(l.work)]
	start, tokenCount := time.Now(), 0
	for i, work := range l.work {
		tokens, logitCount := work.Sequence.Tokens[work.Start:work.End], work.LogitCount+work.ProposalCount
		if work.ProposalCount > 0 {
			tokens = l.sequences[work.Sequence].stepTokens
		}
		tokenCount += len(tokens)
		l.chunks = append(l.chunks, paged.Chunk{
			Tokens: tokens, Start: work.Start, Pages: work.Sequence.Pages, IsCached: work.IsCached, LogitCount: logitCount, ProposalCount: work.ProposalCount,
		})
		l.results[i] = slices.Grow(l.results[i][:0], logitCount)[:logitCount]
	}
	stats := l.executor.Forward(l.transferWorker.cache, l.chunks, l.sink)
	elapsed := time.Since(start)
	l.transferWorker.slowStoreDetector.recordCompute(tokenCount, elapsed)
	l.stepTimer.recordStep(l.costModel.ComputeCost(l.work), elapsed)

	for i, work := range l.work {
		l.completeWork(work, l.results[i])
	}
	if l.speculator != nil {
		l.speculator.finishStep(l.work, stats)
	}
	l.startTransfers(ctx)
	return true
}

// completeWork records work and its accepted proposed tokens as computed, and emits its results.
func (l *stepLoop) completeWork(work scheduler.Work, results []engine.Event) {
	seq := l.sequences[work.Sequence]
	isLastWork := work.End == len(seq.Tokens) // of seq in this step
	l.scheduler.CompleteWork(work)
	if work.ProposalCount > 0 {
		l.emitVerifiedTokens(seq, results)
	} else {
		for _, event := range results {
			l.emitEvent(seq, event)
		}
	}
	switch {
	case !isLastWork || seq.isDone:
	case seq.err != nil:
		l.cancelSequence(seq)
	case seq.needsMask():
		seq.IsBlocked = true
		seq.constraint.dispatchMask()
	}
}

// emitVerifiedTokens emits the results of a step that computed seq.stepTokens. Each accepted token is
// counted just before its event, so a caller that ends at a stop string counts none after it.
func (l *stepLoop) emitVerifiedTokens(seq *sequence, results []engine.Event) {
	acceptedCount := seq.countAcceptedTokens(results)
	if rejectedCount := len(results) - 1 - acceptedCount; rejectedCount > 0 {
		l.emitStatistics(seq, engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{RejectedProposals: rejectedCount}})
	}
	for i, event := range results {
		if event.Kind == 0 {
			break
		}
		if i > 0 {
			l.scheduler.AcceptProposedToken(seq.Sequence, i < seq.proposer.CountDraftTokens()) // the draft model does not compute its last token
		}
		if i < acceptedCount {
			l.emitStatistics(seq, engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{AcceptedProposals: 1}})
		}
		l.emitEvent(seq, event)
	}
}

// startTransfers starts the scheduler's queued transfers, and reports whether it also completed a
// synchronous load. The synchronous loads of one call share one deadline.
func (l *stepLoop) startTransfers(ctx context.Context) (hasLoaded bool) {
	var loads []*scheduler.Transfer
	for _, transfer := range l.scheduler.TakeTransfers() {
		if transfer.Kind == scheduler.Load && l.isSyncLoad {
			loads = append(loads, transfer)
		} else {
			l.dispatchTransfer(transfer)
		}
	}
	if len(loads) > 0 {
		l.transferWorker.loadBlocks(ctx, &l.transferBuffers, loads...)
	}
	for _, transfer := range loads {
		l.handleLoadDone(transfer)
	}
	return len(loads) > 0
}

func (l *stepLoop) emitEvent(seq *sequence, event engine.Event) {
	if event.Kind == 0 {
		return
	}
	seq.events.push(event)
	if event.Kind == engine.EventToken {
		l.scheduler.AppendToken(seq.Sequence, event.Token.ID)
	}
	if event.FinishReason == "" && len(seq.Tokens) != seq.req.PauseAt {
		return
	}
	seq.isDone = true
	if seq.req.PauseAt != 0 {
		l.scheduler.Flush(seq.Sequence)
	}
	l.scheduler.Remove(seq.Sequence)
	if seq.req.PauseAt == 0 || !seq.HasPendingTransfers() {
		l.closeStream(seq)
	}
}

// cancelSequence releases the pages of seq, if it has any, and closes its stream.
func (l *stepLoop) cancelSequence(seq *sequence) {
	if !seq.isDone {
		seq.isDone = true
		l.scheduler.Remove(seq.Sequence)
	}
	l.closeStream(seq)
}

func (l *stepLoop) closeStream(seq *sequence) {
	delete(l.sequences, seq.Sequence)
	seq.events.close()
}

func (l *stepLoop) handleLoadDone(transfer *scheduler.Transfer) { l.scheduler.CompleteLoad(transfer) }

func (l *stepLoop) handleCopyDone(transfer *scheduler.Transfer) { l.scheduler.CompleteCopy(transfer) }

func (l *stepLoop) handleSaveDone(transfer *scheduler.Transfer) {
	l.scheduler.CompleteSave(transfer)
	if seq := l.sequences[transfer.Sequence]; seq != nil && seq.isDone && !seq.HasPendingTransfers() {
		l.closeStream(seq)
	}
}

// stopAllSequences ends every open stream with [engine.ErrStopped].
func (l *stepLoop) stopAllSequences() {
	for _, seq := range l.sequences {
		seq.err = engine.ErrStopped
		l.cancelSequence(seq)
	}
}
