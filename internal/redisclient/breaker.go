package redisclient

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
)

const (
	probeInterval     = time.Second
	reconnectInterval = 250 * time.Millisecond

	// A server that is too slow for block transfers may still respond to probes, so
	// reconnection is delayed after a call times out. The delay doubles for each timeout that
	// occurs within backoffResetInterval of the previous one.
	minBackoff           = time.Second
	maxBackoff           = 30 * time.Second
	backoffResetInterval = 2 * maxBackoff
)

// A breaker is a circuit breaker: it has a session only while the server is healthy. A
// background goroutine probes and reconnects; caller requests are never used as probes.
type breaker struct {
	target      *target
	log         zerolog.Logger
	downMessage string

	state        atomic.Pointer[connectionState]
	probeTrigger chan struct{} // requests an immediate probe
}

// A connectionState has either a session or the cause of the outage.
type connectionState struct {
	session *Session
	cause   error
}

var errClosed = errors.New("the store is closed")

// handleTimeout marks the client as down immediately, if upState is still the current
// state.
func (b *breaker) handleTimeout(upState *connectionState, cause error) {
	b.state.CompareAndSwap(upState, &connectionState{cause: cause})
	b.requestProbe()
}

// requestProbe triggers a probe, because a single connection error does not imply an
// outage.
func (b *breaker) requestProbe() {
	select {
	case b.probeTrigger <- struct{}{}:
	default:
	}
}

// runLoop monitors and reconnects, starting from initialState, until ctx is cancelled.
func (b *breaker) runLoop(ctx context.Context, initialState *connectionState) {
	defer b.state.Store(&connectionState{cause: errClosed})
	var (
		peerAddrs []string
		backoff   backoff
	)
	for currentState := initialState; ctx.Err() == nil || currentState.session != nil; {
		if currentState.session == nil {
			currentState = b.reconnect(ctx, peerAddrs, currentState)
			continue
		}
		peerAddrs = currentState.session.getPeerAddrs()
		hasProbeFailed := b.monitorSession(ctx, currentState)
		currentState = b.state.Load()
		if ctx.Err() != nil {
			return
		}
		b.logOutage(currentState.cause)
		if !hasProbeFailed {
			sleepContext(ctx, backoff.computeNextDelay(time.Now()))
		}
	}
}

// monitorSession blocks until a failed probe or a call's timeout replaces upState. It
// closes the session before returning.
func (b *breaker) monitorSession(ctx context.Context, upState *connectionState) (hasProbeFailed bool) {
	defer upState.session.close()
	defer context.AfterFunc(ctx, upState.session.close)()
	for {
		select {
		case <-time.After(probeInterval):
		case <-b.probeTrigger:
		case <-ctx.Done():
		}
		if b.state.Load() != upState {
			return false
		}
		if err := upState.session.probeMasters(ctx); err != nil {
			return b.state.CompareAndSwap(upState, &connectionState{cause: b.target.toSetupError(err)})
		}
	}
}

// reconnect makes one connection attempt and returns the state that replaces downState.
func (b *breaker) reconnect(ctx context.Context, peerAddrs []string, downState *connectionState) *connectionState {
	session, err := b.target.connect(ctx, peerAddrs)
	nextState := &connectionState{session, err}
	if err == nil {
		b.log.Info().Msg("the store is up")
		b.state.Store(nextState)
		return nextState
	}
	// Log a setup error, such as a changed password, only if it differs from the previous
	// cause.
	if setupErr, ok := errors.AsType[setupError](err); ok && !errors.Is(downState.cause, setupErr) {
		b.log.Error().Err(err).Msg("the store is reachable but misconfigured; still retrying")
	}
	b.state.Store(nextState)
	sleepContext(ctx, reconnectInterval)
	return nextState
}

func (b *breaker) logOutage(cause error) {
	b.log.Warn().Err(cause).Msg(b.downMessage)
}

// A backoff computes the exponential reconnect delay after a timeout.
type backoff struct {
	lastTimeoutAt time.Time
	delay         time.Duration
}

func (b *backoff) computeNextDelay(now time.Time) time.Duration {
	if now.Sub(b.lastTimeoutAt) > backoffResetInterval {
		b.delay = 0
	}
	b.lastTimeoutAt, b.delay = now, min(max(2*b.delay, minBackoff), maxBackoff)
	return b.delay
}

func sleepContext(ctx context.Context, duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-ctx.Done():
	}
}
