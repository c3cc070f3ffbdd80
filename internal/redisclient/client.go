// Package redisclient maintains a connection to a standalone Redis, a Sentinel deployment
// or a Cluster.
//
// A call timeout or a failed probe marks the client as down: calls then fail immediately
// while one goroutine reconnects. An error reply, such as -OOM, fails only its own command.
package redisclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

// BaseTimeout is the timeout of an operation with a small payload. It is far above a
// healthy server's latency, even for a CPU-starved client.
const BaseTimeout = 2 * time.Second

// ErrDown is returned by [Client.Attempt], without a request, while the client is down.
var ErrDown = errors.New("the store is down")

// A Client is safe for concurrent use.
type Client struct {
	breaker    breaker
	cancel     context.CancelFunc
	goroutines sync.WaitGroup
}

// Open connects to Redis; ctx applies only to the first attempt. If the server does not
// respond, the client logs a warning, is initially down, and retries in the background.
// Errors indicate invalid opts, and never contain a password.
func Open(ctx context.Context, opts Options) (*Client, error) {
	logging.Disable() // go-redis logs each failed dial; the breaker logs each outage
	target, err := newTarget(opts)
	if err != nil {
		return nil, err
	}
	client := &Client{breaker: breaker{
		target:       target,
		log:          opts.Log.With().Stringer("store", target).Logger(),
		downMessage:  cmp.Or(opts.DownMessage, ErrDown.Error()),
		probeTrigger: make(chan struct{}, 1),
	}}

	session, err := target.connect(ctx, nil)
	if _, isSetupError := errors.AsType[setupError](err); isSetupError {
		return nil, fmt.Errorf("cannot use the store %s: %w", target, err)
	}
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		client.breaker.logOutage(err)
	}
	initialState := &connectionState{session, err}
	client.breaker.state.Store(initialState)
	ctx, client.cancel = context.WithCancel(context.WithoutCancel(ctx))
	client.goroutines.Go(func() { client.breaker.runLoop(ctx, initialState) })
	return client, nil
}

// Close closes the connections, interrupts in-flight calls and marks the client as down.
func (c *Client) Close() {
	c.cancel()
	c.goroutines.Wait()
}

// IsUp reports whether calls are sent to the server.
func (c *Client) IsUp() bool {
	return c.Err() == nil
}

// Err returns the cause of the outage, or nil while the client is up.
func (c *Client) Err() error {
	return c.breaker.state.Load().cause
}

// String returns the URL without its credentials.
func (c *Client) String() string {
	return c.breaker.target.String()
}

// GetMasterName returns the Sentinel master name, or master's host:port without Sentinel.
func (c *Client) GetMasterName(master *goredis.Client) string {
	return cmp.Or(c.breaker.target.masterName, master.Options().Addr)
}

// GetSession returns the current session, or nil while the client is down. It is for
// background operations, whose failures must not trip the circuit breaker.
func (c *Client) GetSession() *Session {
	return c.breaker.state.Load().session
}

// Attempt runs operation once with timeout. It reports network errors and timeouts to the
// circuit breaker, unless ctx caused them.
func (c *Client) Attempt(ctx context.Context, timeout time.Duration, operation func(context.Context, *Session) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	currentState := c.breaker.state.Load()
	if currentState.session == nil {
		return ErrDown
	}
	timeoutCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := operation(timeoutCtx, currentState.session)

	// A socket can time out just before the context that set its deadline.
	callerDeadline, hasDeadline := ctx.Deadline()
	switch {
	case err == nil || IsReply(err):
	case ctx.Err() != nil:
		return ctx.Err()
	case hasDeadline && !time.Now().Before(callerDeadline):
		return context.DeadlineExceeded
	case isTimeout(err):
		c.breaker.handleTimeout(currentState, err)
	default:
		c.breaker.requestProbe()
	}
	return err
}

// isTimeout also covers context.DeadlineExceeded, which is a net.Error.
func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}
