package relay

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// ErrContextFull ends a stage that has reached its worker's context length before the request's MaxLen.
var ErrContextFull = errors.New("the sequence has reached the worker's context length")

// A StageFunc continues req on lease's worker. For a prefill stage, req.PauseAt is one past the prompt.
type StageFunc func(role engine.Role, lease *pool.Lease, req engine.Request) iter.Seq2[*engine.Event, error]

// A TokenJob is a [Job] that continues a token sequence. Every stage gets the same
// request, advanced by the events of the earlier stages.
type TokenJob struct {
	req               engine.Request
	prefixHashes      *pool.PrefixHashes
	runStage          StageFunc
	prefillEmitsToken bool
}

// NewTokenJob returns a job for r's workers that does not modify req's slices.
func (r *Relay) NewTokenJob(req engine.Request, runStage StageFunc) *TokenJob {
	req.Generated, req.Pin = slices.Clone(req.Generated), cmp.Or(req.Pin, new(engine.FingerprintPin))
	return &TokenJob{
		req: req, prefixHashes: pool.NewPrefixHashes(req.RootHash, req.Prompt),
		runStage: runStage, prefillEmitsToken: r.cfg.Capabilities.PrefillEmitsToken,
	}
}

// GetRoute implements [Job].
func (j *TokenJob) GetRoute() Route {
	req := &j.req
	j.prefixHashes.Extend(req.Generated[j.prefixHashes.Len()-len(req.Prompt):])
	return Route{
		PrefixHashes: j.prefixHashes, Pin: req.Pin, PromptLen: len(req.Prompt), Len: req.Len(), MaxLen: req.MaxLen, Choice: req.Choice,
		BypassesCache: req.PromptLogprobStart != 0, IsPaused: req.Len() == req.PauseAt, TenantID: req.Share.TenantID,
	}
}

// Advance implements [Job].
func (j *TokenJob) Advance(ev *engine.Event) { j.req.Advance(ev) }

// CanResume implements [Job].
func (j *TokenJob) CanResume() bool { return true }

// RunStage implements [Job].
func (j *TokenJob) RunStage(role engine.Role, lease *pool.Lease) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		stageReq := j.req
		stageReq.MinLen, stageReq.MaxLen = min(stageReq.MinLen, lease.ContextLen), min(stageReq.MaxLen, lease.ContextLen)
		if role == engine.Prefill {
			stageReq.PauseAt = stageReq.Len() + 1
		}
		// A failure after the pause loses only blocks, so it is not reported.
		if err := j.forwardEvents(role, lease, &stageReq, yield); err != nil && j.req.Len() != stageReq.PauseAt {
			yield(new(engine.Event), err)
		}
	}
}

func (j *TokenJob) forwardEvents(role engine.Role, lease *pool.Lease, stageReq *engine.Request, yield func(*engine.Event, error) bool) error {
	for ev, err := range j.runStage(role, lease, *stageReq) {
		if err == nil {
			err = j.validatePosition(ev, stageReq.PauseAt)
		}
		if err != nil {
			return err
		}
		// A worker's shorter context length must not truncate the completion.
		isContextFull := ev.FinishReason == engine.FinishLength && stageReq.MaxLen < j.req.MaxLen
		if isContextFull {
			ev.FinishReason = ""
		}
		if !yield(ev, nil) || ev.FinishReason != "" {
			return nil
		} else if isContextFull {
			return ErrContextFull
		}
	}
	if role == engine.Prefill && !j.prefillEmitsToken {
		return nil
	}
	return errors.New("worker ended the stream without a finish reason")
}

// validatePosition rejects a token at any position but the next, so that a faulty
// worker cannot make the caller miss or repeat one.
func (j *TokenJob) validatePosition(ev *engine.Event, pauseAt int) error {
	req, position := &j.req, ev.Token.Position
	expectedKind, expectedPosition := engine.EventToken, req.Len()
	if req.NeedsPromptLogprobs() {
		expectedKind, expectedPosition = engine.EventPromptLogprob, req.PromptLogprobStart
	}
	switch {
	case ev.Kind != engine.EventToken && ev.Kind != engine.EventPromptLogprob:
	case ev.Kind != expectedKind || position != expectedPosition:
		return fmt.Errorf("worker sent event kind %d at token position %d, expected kind %d at %d", ev.Kind, position, expectedKind, expectedPosition)
	case ev.Kind == engine.EventToken && (position >= req.MaxLen || position == pauseAt):
		return fmt.Errorf("worker sent token position %d, past MaxLen %d or PauseAt %d", position, req.MaxLen, pauseAt)
	}
	return nil
}
