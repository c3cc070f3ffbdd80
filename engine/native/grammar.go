package native

import (
	"context"
	"fmt"
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/native/sample"
	"kvrelay/internal/grammar"
)

// A constraint is the grammar state of a sequence. While mask is nil, the sequence is not scheduled and
// [grammarWorker.prepareMask] owns the state.
type constraint struct {
	matcher       *grammar.Matcher
	pendingTokens []int32      // generated, but not yet consumed by matcher
	endPosition   int          // the position after pendingTokens
	mask          grammar.Mask // the tokens that may come next; nil if not yet computed
	err           error        // set if one of pendingTokens does not follow the grammar

	// dispatchMask starts prepareMask asynchronously, and unblocks the sequence afterwards.
	dispatchMask func()
}

// needsMask reports whether s cannot sample before [grammarWorker.prepareMask] has run.
func (s *sequence) needsMask() bool { return s.constraint != nil && s.constraint.mask == nil }

// sampleConstrained samples among the tokens that the grammar allows. If there is none, the
// sequence finishes, even below MinLen or without stop ids. If the grammar is then not in an
// accepting state, it sets s.err and returns the zero event.
//
// It runs in the step, so it leaves any grammar work that takes long to [grammarWorker.prepareMask].
func (s *sequence) sampleConstrained(workspace *sample.Workspace, logits []float32, position int) engine.Event {
	state := s.constraint
	if s.err = state.err; s.err != nil {
		return engine.Event{}
	}
	isAccepting := state.matcher.IsAccepting()
	token, ok := s.sampler.SampleMasked(workspace, logits, position, state.mask, isAccepting)
	switch {
	case !ok && isAccepting:
		return engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishStop}
	case !ok && s.req.HasTokenRestriction():
		s.err = engine.ErrNoTokenAllowed
		return engine.Event{}
	case !ok:
		s.err = fmt.Errorf("%w: at position %d the grammar needs text that only a stop token has, or none", engine.ErrInvalid, position)
		return engine.Event{}
	case slices.Contains(s.req.StopIDs, token.ID):
		return s.newTokenEvent(token)
	}
	event := s.newTokenEvent(token)
	switch {
	case !state.matcher.TryAcceptToken(token.ID):
		state.pendingTokens, state.endPosition, state.mask = []int32{token.ID}, position+1, nil
	case state.matcher.IsDone():
		event.FinishReason = engine.FinishStop
	case event.FinishReason == "":
		state.mask = state.matcher.TryGetAllowedTokens()
	}
	return event
}

// initConstraint creates seq.constraint if the request has a grammar, and advances it over the tokens
// that earlier stages generated. It runs before seq is added to the step loop. The caller must call
// release when seq ends, also after an error.
func (e *Engine) initConstraint(ctx context.Context, seq *sequence) (release func(), err error) {
	worker, req := e.grammarWorker, seq.req
	if len(req.Grammar) == 0 {
		return func() {}, nil
	}
	if worker.vocabulary == nil {
		return func() {}, fmt.Errorf("%w: the request has a grammar, but this engine has no Vocabulary", engine.ErrInvalid)
	}
	releaseMemory, err := worker.reserveMemory(ctx, req.Grammar)
	if err != nil {
		return releaseMemory, err
	}
	ctx, cancel := context.WithCancel(ctx)
	release = func() { cancel(); releaseMemory() }

	state := &constraint{pendingTokens: req.Generated, endPosition: req.Len()}
	if ctxErr := worker.runTask(ctx, req, func() { state.matcher, err = worker.vocabulary.NewMatcher(req.Grammar) }); ctxErr != nil {
		return release, ctxErr
	}
	if err != nil {
		return release, fmt.Errorf("%w: %w", engine.ErrInvalid, err)
	}
	seq.constraint, state.matcher.CacheScope = state, req.Share.TenantID
	state.dispatchMask = func() {
		e.goroutines.Go(func() {
			if worker.prepareMask(ctx, seq) == nil {
				e.inbox.push(func() { seq.IsBlocked = false })
			}
		})
	}
	if err := worker.prepareMask(ctx, seq); err != nil {
		return release, err
	}
	return release, state.err
}
