package remote

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/socket"
)

const (
	// workerTimeout limits the upgrade, and then the time without data from the
	// worker. A worker sends heartbeats independently of its engine's steps.
	workerTimeout = 3 * time.Second

	minReconnectDelay, maxReconnectDelay = 50 * time.Millisecond, 500 * time.Millisecond
)

// ClientConfig holds the connection settings for one worker.
type ClientConfig struct {
	URL     *url.URL // http or https
	Address string   // the host:port to dial
	Secret  string
	TLS     *tls.Config // nil uses the system's root certificates
	// Dial defaults to [socket.NewDialFunc].
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// A Client keeps one connection to a worker, and reconnects when it fails.
type Client struct {
	cfg    ClientConfig
	state  atomic.Pointer[clientState]
	cancel context.CancelFunc
	done   chan struct{}
}

// A clientState holds either err, or a session and its latest report.
type clientState struct {
	session *session
	report  engine.Report
	err     error
}

// Connect returns a Client that connects in the background. The caller must close it.
func Connect(cfg ClientConfig) *Client {
	if cfg.Dial == nil {
		cfg.Dial = socket.NewDialFunc(0)
	}
	ctx, cancel := context.WithCancel(context.Background())
	c := &Client{cfg: cfg, cancel: cancel, done: make(chan struct{})}
	c.state.Store(&clientState{err: engine.ErrNotYetConnected})
	go c.runReconnectLoop(ctx)
	return c
}

// GetReport implements [pool.Worker]. The session is an [engine.Engine] that is bound to
// one connection, so it keeps the report's fingerprint even if another worker later
// listens at the same address.
func (c *Client) GetReport() (pool.Session, engine.Report, error) {
	state := c.state.Load()
	if state.err != nil {
		return nil, engine.Report{}, state.err
	}
	return state.session, state.report, nil
}

// Close closes the connection. Open streams end with an error.
func (c *Client) Close() {
	c.cancel()
	<-c.done
}

func (c *Client) runReconnectLoop(ctx context.Context) {
	defer close(c.done)
	for delay := minReconnectDelay; ctx.Err() == nil; delay = min(2*delay, maxReconnectDelay) {
		if framedConn, err := c.dialWorker(ctx); err != nil {
			c.state.Store(&clientState{err: err})
		} else {
			c.runSession(ctx, framedConn)
			delay = minReconnectDelay
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
	}
}

// runSession serves framedConn until it fails or ctx is done.
func (c *Client) runSession(ctx context.Context, framedConn *frameConn) {
	workerSession := &session{conn: framedConn, streams: map[uint32]*clientStream{}}
	var isDraining bool
	err := framedConn.run(ctx, workerTimeout, func() { framedConn.sendFrame(framePing, 0, nil) }, func(received frame) error {
		if received.kind != frameReport {
			return workerSession.handleFrame(received)
		}
		state := &clientState{session: workerSession}
		switch err := decodeMessage((*codec).codeReport, received.payload, &state.report); {
		case errors.Is(err, engine.ErrUnsupported): // The connection stays open, so that the worker's state is stable.
			state = &clientState{err: engine.NewConfigError("%v", wrapWorkerMessageError("report", err))}
		case err != nil:
			return err
		}
		isDraining = state.report.IsDraining
		c.state.Store(state)
		return nil
	})

	errorKind := engine.ErrLost
	if isDraining {
		errorKind = engine.ErrStopped
	}
	// The cause is not wrapped, because a stream treats io.EOF as successful completion.
	err = fmt.Errorf("%w: %s", errorKind, err.Error())
	// The state is stored first, so that no stream that fails over selects this worker again.
	c.state.Store(&clientState{err: err})
	workerSession.closeStreams(err)
}

func (c *Client) dialWorker(ctx context.Context) (*frameConn, error) {
	ctx, cancel := context.WithTimeout(ctx, workerTimeout)
	defer cancel()
	conn, err := c.cfg.Dial(ctx, "tcp", c.cfg.Address)
	if err != nil {
		return nil, err
	}
	stopClosing := context.AfterFunc(ctx, func() { _ = conn.Close() }) // The deferred cancel closes conn unless the upgrade succeeds.
	framedConn, err := c.upgradeConn(conn)
	if ctx.Err() != nil || err == nil && !stopClosing() {
		return nil, fmt.Errorf("protocol upgrade timed out after %v", workerTimeout)
	}
	if _, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err); isUntrusted {
		return nil, engine.NewConfigError("%v; pass the CA certificate with --worker-ca", err)
	}
	if errors.As(err, new(tls.RecordHeaderError)) {
		return nil, engine.NewConfigError("worker does not use TLS; use an http:// URL, or start the worker with --tls-cert")
	}
	return framedConn, err
}

func (c *Client) upgradeConn(conn net.Conn) (*frameConn, error) {
	if c.cfg.URL.Scheme == "https" {
		tlsConfig := cmp.Or(c.cfg.TLS, &tls.Config{}).Clone()
		tlsConfig.ServerName = c.cfg.URL.Hostname()
		conn = tls.Client(conn, tlsConfig)
	}
	req := &http.Request{
		URL: &url.URL{Host: c.cfg.URL.Host, Path: Path}, Header: http.Header{"Connection": {"Upgrade"}, "Upgrade": {protocolName}},
	}
	if c.cfg.Secret != "" {
		req.Header.Set("Authorization", "Bearer "+c.cfg.Secret)
	}
	if err := req.Write(conn); err != nil {
		return nil, err
	}
	headerReader := bufio.NewReader(io.LimitReader(conn, bufferBytes))
	resp, err := http.ReadResponse(headerReader, req) //nolint:bodyclose // The body is the connection.
	if err != nil {
		return nil, err
	}
	switch workerProtocol := resp.Header.Get("Upgrade"); {
	case resp.StatusCode == http.StatusSwitchingProtocols && workerProtocol == protocolName:
		return newFrameConn(conn, io.MultiReader(io.LimitReader(headerReader, int64(headerReader.Buffered())), conn)), nil
	case resp.StatusCode == http.StatusUnauthorized:
		return nil, engine.NewConfigError("worker returned HTTP 401; set the same --worker-secret on the gateway and the worker")
	case resp.StatusCode == http.StatusServiceUnavailable:
		return nil, errors.New("worker is loading or draining")
	case resp.StatusCode >= http.StatusInternalServerError, resp.StatusCode == http.StatusTooManyRequests:
		return nil, fmt.Errorf("worker returned HTTP %d", resp.StatusCode)
	case workerProtocol != "":
		return nil, engine.NewConfigError("worker uses protocol %.40q, but this gateway uses %q; run releases with the same protocol", workerProtocol, protocolName)
	case resp.StatusCode == http.StatusBadRequest && c.cfg.URL.Scheme == "http":
		return nil, engine.NewConfigError("worker returned HTTP 400; if it runs with --tls-cert, use an https:// URL")
	}
	return nil, engine.NewConfigError("server returned HTTP %d, so it is not a kvrelay worker; for another server set --engine vllm or --engine openai, or else use the address of a worker's --listen", resp.StatusCode)
}
