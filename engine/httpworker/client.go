package httpworker

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/http"
	"strings"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/socket"
)

// ErrAborted is the error of a request that a server has aborted.
var ErrAborted = fmt.Errorf("%w: the server aborts requests, as it does during shutdown", engine.ErrStopped)

// newLostError does not wrap err, which must not be mistaken for the caller's own cancellation.
func newLostError(err error) error { return fmt.Errorf("%w: %s", engine.ErrLost, err.Error()) }

// A Client sends HTTP requests to one server. It follows no redirect, and forwards no client's header.
type Client struct {
	baseURL   string
	apiKey    string
	transport *transport
}

// NewClient returns a client of the server at endpoint.
func NewClient(cfg Config, endpoint pool.Endpoint) *Client {
	if cfg.Dial == nil {
		cfg.Dial = socket.NewDialFunc(responseTimeout)
	}
	transport := &transport{dial: func(ctx context.Context) (net.Conn, error) { return cfg.Dial(ctx, "tcp", endpoint.Address) }}
	if endpoint.URL.Scheme == "https" {
		transport.tlsConfig = cmp.Or(cfg.TLS, &tls.Config{}).Clone()
		transport.tlsConfig.ServerName = cmp.Or(transport.tlsConfig.ServerName, endpoint.URL.Hostname())
	}
	return &Client{endpoint.URL.String(), cfg.APIKey, transport}
}

// CloseIdleConnections closes the connections that no request is using.
func (c *Client) CloseIdleConnections() { c.transport.CloseIdleConnections() }

// roundTrip sends a POST request with body, or a GET request if body is nil.
func (c *Client) roundTrip(ctx context.Context, path, requestID string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, c.baseURL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		req.Method = http.MethodPost
		req.Header.Set("Content-Type", "application/json")
	}
	if c.apiKey != "" {
		req.Header.Set("Authorization", "Bearer "+c.apiKey)
	}
	if requestID != "" {
		req.Header.Set("X-Request-Id", requestID)
	}
	return c.transport.RoundTrip(req)
}

// FetchEndpoint returns the response body of a probe request, which is a GET if body is nil.
// An error that a setting can correct is an [engine.ErrMisconfigured] that names the setting.
func (c *Client) FetchEndpoint(ctx context.Context, path string, body []byte) ([]byte, error) {
	return c.fetchEndpoint(ctx, path, body, false)
}

// FetchOptionalEndpoint is [Client.FetchEndpoint] for a GET request, but returns nil for status 404.
func (c *Client) FetchOptionalEndpoint(ctx context.Context, path string) ([]byte, error) {
	return c.fetchEndpoint(ctx, path, nil, true)
}

func (c *Client) fetchEndpoint(ctx context.Context, path string, body []byte, isOptional bool) ([]byte, error) {
	resp, err := c.roundTrip(ctx, path, "", body)
	if _, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err); isUntrusted {
		return nil, engine.NewConfigError("%v; set --worker-ca to its certificate authority", err)
	}
	switch {
	case errors.As(err, new(tls.RecordHeaderError)):
		return nil, engine.NewConfigError("the server does not use TLS; use an http:// URL")
	case err != nil:
		return nil, newLostError(err)
	}
	defer resp.Body.Close()
	responseBody, err := (&frameReader{resp: resp}).readBody()
	switch status := resp.StatusCode; {
	case status == http.StatusOK:
		return []byte(responseBody), err
	case status == http.StatusNotFound && isOptional:
		return nil, nil
	case status == http.StatusUnauthorized:
		return nil, engine.NewConfigError("the server returned 401; set --worker-api-key to its API key, or --worker-secret if it is vLLM and all models share the key")
	case status >= http.StatusInternalServerError, status == http.StatusTooManyRequests:
		return nil, fmt.Errorf("the server returned %d for %s", status, path)
	}
	return nil, engine.NewConfigError("the server returned %d for %s, so it is not of the kind that --engine names", resp.StatusCode, path)
}

// An upstreamRequest is a POST request to a server.
type upstreamRequest struct {
	path          string
	requestID     string // empty only for a canary
	body          []byte
	reserveMemory func(byteCount int) error // may be nil
}

// streamResponse sends req. It yields the parts of a complete, successful response, or ends with an error.
func (c *Client) streamResponse(ctx context.Context, dialect Dialect, req *upstreamRequest) iter.Seq2[*StageOutput, error] {
	return func(yield func(*StageOutput, error) bool) {
		resp, err := c.roundTrip(ctx, req.path, req.requestID, req.body)
		req.body = nil // A stream lasts much longer.
		if err != nil {
			yield(new(StageOutput), newLostError(err))
			return
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK || !strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream") {
			yieldBody(&frameReader{resp: resp, reserveMemory: req.reserveMemory}, dialect, yield)
			return
		}
		stream := newEventStream(resp, dialect, req.reserveMemory)
		for {
			if err := stream.readOutput(); err != nil {
				if !stream.isComplete {
					yield(new(StageOutput), err)
				}
				return
			}
			if !yield(&stream.output, nil) {
				return
			}
		}
	}
}

// yieldBody yields a response that is not a stream.
func yieldBody(reader *frameReader, dialect Dialect, yield func(*StageOutput, error) bool) {
	if data, err := reader.readBody(); err != nil {
		yield(new(StageOutput), err)
	} else {
		output, err := dialect.ParseResponse(Response{JSON: data, Status: reader.resp.StatusCode})
		yield(&output, err)
	}
}
