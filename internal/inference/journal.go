package inference

import (
	"context"
	"iter"
	"slices"

	"kvrelay/engine"
	"kvrelay/internal/membudget"
)

var errOtherFingerprint = &engine.NoWorkerError{Reason: "no worker has the fingerprint that it started on"}

// A Journal records what the workers contribute to a request's output. With the request's [Snapshot], it
// determines the deltas so far. [Service.Generate] updates it before each call of the encoder, on the same goroutine.
type Journal struct {
	// TokenIDs are the sampled tokens, except one that has a finish reason. Tokens that the
	// gateway inserts, as for a thinking budget, are derived again. A forwarded request has none.
	TokenIDs []int32
	State    JournalState

	isResumed           bool
	replayedCount       int // of TokenIDs
	inheritedTokenCount int // completion tokens that former gateways have charged
}

// A JournalState is the part of a [Journal] that rarely changes. It is stored data, as a [Snapshot] is.
type JournalState struct {
	// The fingerprint is set with the first output.
	Fingerprint   engine.Fingerprint
	FingerprintID string
	PrefillWorker string
	Counters      engine.Counters
	// ForwardedEventCount is the number of events with frames, each of which was charged as one token.
	ForwardedEventCount int
}

// StartJournal makes r record its progress, so that [Service.Resume] can continue it. It must precede [Service.Generate].
func (r *Request) StartJournal() *Journal {
	r.journal = new(Journal)
	return r.journal
}

// IsForwarded reports whether r is in passthrough mode, where a resumed request is generated again from its start.
func (r *Request) IsForwarded() bool { return r.forwardRequest != nil }

// NewReservation returns an empty part of the memory budget, for memory of tenant that outlives a request.
func (s *Service) NewReservation(tenant string) *membudget.Reservation {
	return s.memory.NewReservation(tenant)
}

// A journalEngine yields the tokens that its generation's journal already has, and records those that follow.
// It is the outermost engine, so that replayed tokens are neither queued, timed nor charged.
type journalEngine struct {
	generation *generation
	inner      engine.Engine
}

func (e journalEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		if !e.replayTokens(&req, yield) {
			return
		}
		journal, stageFingerprintID := e.generation.journal, ""
		for event, err := range e.inner.Continue(ctx, req) {
			switch event.Kind {
			case engine.EventStageStarted:
				stageFingerprintID = event.Stage.FingerprintID
				if event.Stage.Role == engine.Prefill {
					journal.State.PrefillWorker = event.Stage.Worker
				}
			case engine.EventCounters:
				if req.IsContinuation() || len(req.Prompt) > e.generation.promptTokenCount {
					event.Counters.CachedTokens = 0 // This request has computed them.
				}
				journal.State.Counters.Add(event.Counters)
			case engine.EventToken:
				if err = journal.recordFingerprint(stageFingerprintID, req.Pin); err == nil && event.FinishReason == "" {
					journal.TokenIDs = append(journal.TokenIDs, event.Token.ID)
					journal.replayedCount++
				}
			default:
			}
			if !yield(event, err) || err != nil {
				return
			}
		}
	}
}

// replayTokens advances req by the tokens that it yields. The consumer stops it where it stopped the original stream.
func (e journalEngine) replayTokens(req *engine.Request, yield func(*engine.Event, error) bool) (shouldContinue bool) {
	journal := e.generation.journal
	if state := &journal.State; journal.replayedCount == 0 && len(journal.TokenIDs) > 0 {
		state.Counters.Failovers++
		stage := engine.Stage{Role: engine.Prefill, Worker: state.PrefillWorker, FingerprintID: state.FingerprintID}
		if !yield(&engine.Event{Kind: engine.EventStageStarted, Stage: stage}, nil) || !yield(&engine.Event{Kind: engine.EventCounters, Counters: state.Counters}, nil) {
			return false
		}
	}
	req.Generated = slices.Clip(req.Generated)
	event := new(engine.Event)
	for shouldContinue = true; shouldContinue && journal.replayedCount < len(journal.TokenIDs); {
		*event = engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: req.Len(), ID: journal.TokenIDs[journal.replayedCount]}}
		journal.replayedCount++
		req.Advance(event)
		shouldContinue = yield(event, nil)
		journal.inheritedTokenCount = e.generation.choiceResults[0].CompletionTokens
	}
	return shouldContinue
}

// recordFingerprint returns an error if earlier output has another fingerprint. pin may be nil.
func (j *Journal) recordFingerprint(fingerprintID string, pin *engine.FingerprintPin) error {
	switch j.State.FingerprintID {
	case fingerprintID:
	case "":
		if j.State.FingerprintID = fingerprintID; pin != nil && pin.Load() != nil {
			j.State.Fingerprint = *pin.Load()
		}
	default:
		return errOtherFingerprint
	}
	return nil
}

// recordForwardedEvents returns events, and records them unless j is nil.
func (j *Journal) recordForwardedEvents(events iter.Seq2[*engine.Event, error]) iter.Seq2[*engine.Event, error] {
	if j == nil {
		return events
	}
	return func(yield func(*engine.Event, error) bool) {
		j.inheritedTokenCount = j.State.ForwardedEventCount
		eventCount, stageFingerprintID := 0, ""
		for event, err := range events {
			switch event.Kind {
			case engine.EventStageStarted:
				stageFingerprintID = event.Stage.FingerprintID
			case engine.EventFrames:
				err = j.recordFingerprint(stageFingerprintID, nil)
				eventCount++
				j.State.ForwardedEventCount = max(j.State.ForwardedEventCount, eventCount)
			default:
			}
			if !yield(event, err) || err != nil {
				return
			}
		}
	}
}

// getChargedUsage returns the part of usage that no former gateway has charged.
// The first gateway charges the prompt, even if the request reaches no worker there.
func (j *Journal) getChargedUsage(usage Result) Result {
	if j.isResumed {
		usage = Result{CompletionTokens: max(0, usage.CompletionTokens-j.inheritedTokenCount)}
	}
	return usage
}
