package web

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"sync"
	"time"

	"kvrelay/engine"
)

// A Recorder keeps a gateway's recent requests and totals, in bounded memory. It is safe for concurrent use.
type Recorder struct {
	startTime time.Time

	mu           sync.Mutex
	history      history
	requests     requestIndex
	tenants      tenantTable
	workerLosses workerLossList
	// runningTraces may have token counts that are not yet in history.
	runningTraces map[*liveTrace]struct{}
}

// NewRecorder returns an empty recorder.
func NewRecorder() *Recorder {
	return &Recorder{
		startTime: time.Now(), runningTraces: map[*liveTrace]struct{}{},
		tenants: tenantTable{usageByLabel: map[string]*window[tenantCounts]{}},
	}
}

// getElapsedTime must be called with mu held if its result is for [history.getBucket], so that the bucket has not expired.
func (r *Recorder) getElapsedTime() milliseconds { return toMilliseconds(time.Since(r.startTime)) }

// WrapBackend returns backend with its sequences recorded. The time before a sequence's first
// [engine.EventStageStarted] counts as queue time.
func (r *Recorder) WrapBackend(model Model, backend engine.Backend) engine.Backend {
	instrumented := &instrumentedBackend{r, model, backend}
	backend.Engine = instrumented
	if backend.Forwarder != nil {
		backend.Forwarder = instrumented
	}
	return backend
}

type instrumentedBackend struct {
	*Recorder
	model   Model
	backend engine.Backend
}

// An outputKind is what the events of a sequence carry.
type outputKind int

const (
	outputTokens outputKind = iota
	outputGeneratedFrames
	outputOtherFrames // Vectors, scores and token counts are not completion tokens.
)

// Continue implements [engine.Engine].
func (b *instrumentedBackend) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return b.recordEvents(ctx, req.Len(), req.Choice, outputTokens, b.backend.Engine.Continue(ctx, req))
}

// Forward implements [engine.Forwarder].
func (b *instrumentedBackend) Forward(ctx context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	output := outputOtherFrames
	if req.IsGeneration() {
		output = outputGeneratedFrames
	}
	return b.recordEvents(ctx, req.EstimatePromptTokens(), 0, output, b.backend.Forwarder.Forward(ctx, req))
}

func (b *instrumentedBackend) recordEvents(ctx context.Context, promptLen, choice int, output outputKind, events iter.Seq2[*engine.Event, error]) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		sequenceTrace := b.startSequence(ctx, promptLen, choice, output)
		var lastErr error
		defer func() { b.endSequence(sequenceTrace, cmp.Or(ctx.Err(), lastErr)) }()
		for ev, err := range events {
			if lastErr = err; err == nil {
				recordedEvent := ev
				if output == outputOtherFrames && ev.Kind == engine.EventFrames {
					recordedEvent = new(*ev)
					recordedEvent.Kind = engine.EventFinished
				}
				b.recordEvent(sequenceTrace, recordedEvent)
			}
			if !yield(ev, err) {
				return
			}
		}
	}
}

func (b *instrumentedBackend) startSequence(ctx context.Context, promptLen, choice int, output outputKind) *liveTrace {
	sequenceTrace := &liveTrace{LacksBlockLookups: !b.backend.ReportsBlockLookups, PromptTokens: promptLen, Choice: choice}
	parent, _ := ctx.Value(requestKey{}).(*liveRequest)
	b.mu.Lock()
	defer b.mu.Unlock()
	request := b.getRunningRequest(parent)
	request.Model, request.isForwarded = b.model.Name, output == outputGeneratedFrames
	request.SequenceCount++
	request.runningSequenceCount++
	request.retainTrace(sequenceTrace, minTraceCount)
	sequenceTrace.request, sequenceTrace.LacksTokenTimes = request, request.isForwarded && request.isSingleResponse
	b.runningTraces[sequenceTrace] = struct{}{}
	return sequenceTrace
}

func (b *instrumentedBackend) recordEvent(sequenceTrace *liveTrace, ev *engine.Event) {
	isToken := ev.Kind == engine.EventToken || ev.Kind == engine.EventFrames
	isHandOff := ev.Kind == engine.EventToken && sequenceTrace.isHandOffPending()
	if isToken && !isHandOff && sequenceTrace.CompletionTokens > 0 && ev.FinishReason == "" {
		sequenceTrace.accumulateToken(b.getElapsedTime())
		return
	}
	// isHandOffEmpty and isFailoverPlanned may lock the pool, so Recorder.mu must not be held.
	isWorkerLost := ev.Kind == engine.EventCounters && ev.Counters.Failovers > 0 && len(sequenceTrace.Stages) > 0 && !sequenceTrace.isFailoverPlanned(b.model)
	isEmptyHandOff := isHandOff && sequenceTrace.isHandOffEmpty(b.model)

	b.mu.Lock()
	defer b.mu.Unlock()
	now := b.getElapsedTime()
	currentBucket := b.history.getBucket(getBucketIndex(now))
	switch ev.Kind {
	case engine.EventStageStarted:
		sequenceTrace.startStage(ev.Stage, now)
		sequenceTrace.request.hasStage = true
	case engine.EventBlockLookup:
		sequenceTrace.recordLookup(ev.BlockRange)
	case engine.EventCounters:
		sequenceTrace.addCounters(ev.Counters)
		currentBucket.BlocksLoaded += ev.Counters.BlocksLoaded
		currentBucket.BlocksBad += ev.Counters.BlocksBad
		currentBucket.TokensRecomputed += ev.Counters.TokensRecomputed
		if ev.Counters.BlocksBad+ev.Counters.TokensRecomputed+ev.Counters.Failovers > 0 {
			b.markFaulty(sequenceTrace)
		}
	case engine.EventToken, engine.EventFrames:
		if request := sequenceTrace.request; sequenceTrace.CompletionTokens == 0 && !sequenceTrace.LacksTokenTimes {
			currentBucket.recordFirstToken(now - request.StartTime)
			request.TTFT = max(request.TTFT, now-request.StartTime)
		}
		sequenceTrace.recordToken(now)
		currentBucket.CompletionTokens++
	case engine.EventPromptLogprob, engine.EventFinished:
	}
	if isWorkerLost {
		b.workerLosses.add(b.model.Name, sequenceTrace.getCurrentStage().Worker, now)
	}
	if isHandOff {
		currentBucket.HandOffCount++
	}
	if isEmptyHandOff {
		currentBucket.EmptyHandOffCount++
		sequenceTrace.HasEmptyHandOff = true
		b.markFaulty(sequenceTrace)
	}
	if ev.FinishReason != "" {
		sequenceTrace.EndTime, sequenceTrace.HasEnded = now, true
	}
}

func (b *instrumentedBackend) endSequence(sequenceTrace *liveTrace, err error) {
	if sequenceTrace.HasEnded {
		err = nil // The context may be cancelled after the last token.
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	sequenceTrace.flushTokenCounts(&b.history)
	sequenceTrace.pendingCounts = nil
	delete(b.runningTraces, sequenceTrace)
	now, request := b.getElapsedTime(), sequenceTrace.request
	if !sequenceTrace.HasEnded {
		sequenceTrace.EndTime, sequenceTrace.HasEnded = now, true
	}
	if lastStage := sequenceTrace.getCurrentStage(); lastStage != nil && errors.Is(err, engine.ErrLost) {
		sequenceTrace.HasLostWorker = true
		b.workerLosses.add(b.model.Name, lastStage.Worker, now)
		b.markFaulty(sequenceTrace)
	}
	request.addUsage(sequenceTrace.getUsage())
	if request.runningSequenceCount--; request.runningSequenceCount == 0 && !request.isResponseOpen {
		b.finishRequest(request, describeSequenceError(err), now)
	}
}

func (r *Recorder) markFaulty(sequenceTrace *liveTrace) {
	sequenceTrace.request.retainTrace(sequenceTrace, maxTraceCount)
	r.requests.markFaulty(sequenceTrace.request)
}
