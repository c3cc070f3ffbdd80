package remote

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
)

// A fakeEngine emits tokens whose id equals their position. If MaxLen is 0, it
// blocks until the context is done.
type fakeEngine struct {
	err                         error // yielded after the tokens
	openStreamCount, tokenCount atomic.Int64
}

func (*fakeEngine) GetInfo() engine.Info { return engine.Info{Namespace: "fake"} }
func (e *fakeEngine) Status() engine.Status {
	return engine.Status{Running: int(e.openStreamCount.Load())}
}

func (e *fakeEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		e.openStreamCount.Add(1)
		defer e.openStreamCount.Add(-1)
		for position := req.Len(); position < req.MaxLen; position++ {
			e.tokenCount.Add(1)
			if !yield(&engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: position, ID: int32(position)}}, nil) {
				return
			}
		}
		if req.MaxLen == 0 {
			<-ctx.Done()
		} else if e.err != nil {
			yield(new(engine.Event), e.err)
		}
	}
}

// A fakeNetwork is an in-memory listener and dialer with fault injection.
type fakeNetwork struct {
	accepted       chan net.Conn
	closed         chan struct{}
	dropsWrites    atomic.Bool // discard the worker's writes
	writeCount     atomic.Int64
	lastWorkerConn atomic.Value // the worker's end of the latest connection
}

type fakeConn struct {
	net.Conn
	*fakeNetwork
}

func (c fakeConn) Close() error { return c.Conn.Close() }

func (c fakeConn) Write(data []byte) (int, error) {
	if c.writeCount.Add(1); c.dropsWrites.Load() {
		return len(data), nil
	}
	return c.Conn.Write(data)
}

func (n *fakeNetwork) Accept() (net.Conn, error) {
	select {
	case conn := <-n.accepted:
		return conn, nil
	case <-n.closed:
		return nil, net.ErrClosed
	}
}

func (n *fakeNetwork) Close() error { close(n.closed); return nil }
func (*fakeNetwork) Addr() net.Addr { return &net.TCPAddr{} }

func (n *fakeNetwork) dial(context.Context, string, string) (net.Conn, error) {
	gatewayEnd, workerEnd := net.Pipe()
	n.lastWorkerConn.Store(workerEnd)
	n.accepted <- fakeConn{workerEnd, n}
	return gatewayEnd, nil
}

func startFakeNetwork(t *testing.T, handler http.Handler) *fakeNetwork {
	network := &fakeNetwork{accepted: make(chan net.Conn), closed: make(chan struct{})}
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(network) }()
	t.Cleanup(func() { server.Close() })
	return network
}

func (n *fakeNetwork) connectClient(t *testing.T) *Client {
	client := Connect(ClientConfig{URL: &url.URL{Scheme: "http", Host: "worker:9000"}, Secret: "s3cret", Dial: n.dial})
	t.Cleanup(client.Close)
	synctest.Wait()
	return client
}

func newTestServer(localEngine engine.LocalEngine) *Server {
	server := NewServer(zerolog.Nop())
	server.SetEngine(localEngine, func() engine.StoreState { return engine.StoreUp })
	return server
}

func getEngine(tb testing.TB, client *Client) engine.Engine {
	tb.Helper()
	workerSession, _, err := client.GetReport()
	if err != nil {
		tb.Fatal(err)
	}
	return workerSession.(engine.Engine)
}

// countTokens returns the number of tokens received before the first error or unexpected id.
func countTokens(ctx context.Context, remoteEngine engine.Engine, req engine.Request) (tokenCount int, _ error) {
	for event, err := range remoteEngine.Continue(ctx, req) {
		if err != nil {
			return tokenCount, err
		}
		if int(event.Token.ID) != req.Len()+tokenCount {
			return tokenCount, fmt.Errorf("actual token id %d, expected %d", event.Token.ID, req.Len()+tokenCount)
		}
		tokenCount++
	}
	return tokenCount, nil
}

// startIdleStream opens a stream that emits no token. The returned channel receives its final error.
func startIdleStream(ctx context.Context, remoteEngine engine.Engine) <-chan error {
	streamErr := make(chan error, 1)
	go func() {
		_, err := countTokens(ctx, remoteEngine, engine.Request{})
		streamErr <- err
	}()
	synctest.Wait()
	return streamErr
}

func TestStalledStreamBlocksNoOtherStreamAndLosesNoEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const sequenceLen = 20_000
		worker := &fakeEngine{}
		remoteEngine := getEngine(t, startFakeNetwork(t, newTestServer(worker)).connectClient(t))
		nextEvent, stop := iter.Pull2(remoteEngine.Continue(t.Context(), engine.Request{MaxLen: sequenceLen}))
		defer stop()
		_, _, _ = nextEvent()
		time.Sleep(time.Hour)
		if producedCount := worker.tokenCount.Load(); producedCount > windowBytes/4 {
			t.Errorf("worker produced %d unread tokens, expected at most %d", producedCount, windowBytes/4)
		}

		var otherStreams sync.WaitGroup
		for i := range 8 {
			otherStreams.Go(func() {
				// The encoded prompt exceeds bufferBytes.
				req := engine.Request{Prompt: make([]int32, 100_000+i), MaxLen: 105_000}
				if tokenCount, err := countTokens(t.Context(), remoteEngine, req); tokenCount != 5000-i || err != nil {
					t.Errorf("actual %d tokens and error %v, expected %d tokens", tokenCount, err, 5000-i)
				}
			})
		}
		otherStreams.Wait()
		for position := 1; position < sequenceLen; position++ {
			if event, err, _ := nextEvent(); event.Token.Position != position || err != nil {
				t.Fatalf("actual event %+v and error %v, expected position %d", event, err, position)
			}
		}
	})
}

func TestPendingFramesAreBatchedInOneWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gatewayEnd, workerEnd := net.Pipe()
		defer workerEnd.Close()
		network := &fakeNetwork{}
		conn := newFrameConn(fakeConn{gatewayEnd, network}, gatewayEnd)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() { _ = conn.runWriteLoop(ctx) }()
		for streamID := range uint32(65) { // The first frame blocks the write loop, so the other 64 are batched.
			conn.sendFrame(frameEvent, streamID, []byte("token"))
			synctest.Wait()
		}
		go func() { _ = newFrameConn(workerEnd, workerEnd).runReadLoop(func(frame) error { return nil }) }()
		if synctest.Wait(); network.writeCount.Load() != 2 {
			t.Errorf("actual %d writes, expected 2", network.writeCount.Load())
		}
	})
}

func TestBreakCancelAndDisconnectStopTheWorkerStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		worker := &fakeEngine{}
		client := startFakeNetwork(t, newTestServer(worker)).connectClient(t)
		remoteEngine := getEngine(t, client)
		assertIdle := func(action string) {
			if synctest.Wait(); worker.openStreamCount.Load() != 0 {
				t.Errorf("worker stream is still open after %s", action)
			}
		}
		for _, err := range remoteEngine.Continue(t.Context(), engine.Request{MaxLen: 1 << 30}) {
			if err != nil {
				t.Fatal(err)
			}
			break
		}
		assertIdle("a break from the loop")

		ctx, cancel := context.WithCancel(t.Context())
		streamErr := startIdleStream(ctx, remoteEngine)
		if cancel(); !errors.Is(<-streamErr, context.Canceled) {
			t.Error("cancelled stream did not return context.Canceled")
		}
		assertIdle("context cancellation")

		startIdleStream(t.Context(), remoteEngine)
		client.Close()
		assertIdle("Client.Close")
	})
}

func TestErrorsKeepKindAndMessage(t *testing.T) {
	kinds := []error{engine.ErrInvalid, engine.ErrBusy, engine.ErrStopped, engine.ErrUnsupported, engine.ErrLost}
	for _, kind := range append(kinds[:4:4], errors.New("other")) {
		synctest.Test(t, func(t *testing.T) {
			expected := fmt.Errorf("%w: details", kind)
			remoteEngine := getEngine(t, startFakeNetwork(t, newTestServer(&fakeEngine{err: expected})).connectClient(t))
			tokenCount, err := countTokens(t.Context(), remoteEngine, engine.Request{MaxLen: 3})
			if tokenCount != 3 || err == nil || err.Error() != expected.Error() {
				t.Fatalf("actual %d tokens and error %v, expected 3 and %v", tokenCount, err, expected)
			}
			for _, candidateKind := range kinds {
				if errors.Is(err, candidateKind) != errors.Is(kind, candidateKind) {
					t.Errorf("errors.Is(%q, %q) is %t, expected the opposite", err, candidateKind, errors.Is(err, candidateKind))
				}
			}
		})
	}
}

func TestOversizedRequestFailsOnlyItsOwnStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		remoteEngine := getEngine(t, startFakeNetwork(t, newTestServer(&fakeEngine{})).connectClient(t))
		if _, err := countTokens(t.Context(), remoteEngine, engine.Request{Grammar: make([]byte, maxPayloadBytes)}); !errors.Is(err, engine.ErrInvalid) {
			t.Errorf("actual error %v, expected ErrInvalid", err)
		}
		if tokenCount, err := countTokens(t.Context(), remoteEngine, engine.Request{MaxLen: 3}); tokenCount != 3 {
			t.Errorf("subsequent request: actual %d tokens and error %v, expected 3 tokens", tokenCount, err)
		}
	})
}

func TestUnresponsiveWorkerTimesOutButBusyWorkerDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := startFakeNetwork(t, newTestServer(&fakeEngine{}))
		client := network.connectClient(t)
		oldEngine := getEngine(t, client)
		streamErr := startIdleStream(t.Context(), oldEngine)
		if time.Sleep(time.Minute); len(streamErr) > 0 {
			t.Fatalf("stream failed although the worker sent heartbeats: %v", <-streamErr)
		}

		start := time.Now()
		network.dropsWrites.Store(true)
		if err := <-streamErr; !errors.Is(err, engine.ErrLost) || time.Since(start) > 4*time.Second {
			t.Errorf("actual error %v after %v, expected ErrLost within 4s", err, time.Since(start))
		}
		if _, _, err := client.GetReport(); err == nil {
			t.Error("GetReport succeeded for an unresponsive worker")
		}

		network.dropsWrites.Store(false)
		time.Sleep(5 * time.Second)
		if _, err := countTokens(t.Context(), getEngine(t, client), engine.Request{MaxLen: 3}); err != nil {
			t.Errorf("request failed after the network recovered: %v", err)
		}
		if _, err := countTokens(t.Context(), oldEngine, engine.Request{MaxLen: 3}); !errors.Is(err, engine.ErrLost) {
			t.Errorf("session of the closed connection: actual error %v, expected ErrLost", err)
		}
	})
}

func TestClosedConnectionEndsStreamsWithErrLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := startFakeNetwork(t, newTestServer(&fakeEngine{}))
		streamErr := startIdleStream(t.Context(), getEngine(t, network.connectClient(t)))
		network.lastWorkerConn.Load().(net.Conn).Close()
		if err := <-streamErr; !errors.Is(err, engine.ErrLost) {
			t.Errorf("actual error %v, expected ErrLost", err)
		}
	})
}

func TestReportsIncludePeerLoadAndDrainState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newTestServer(&fakeEngine{})
		network := startFakeNetwork(t, server)
		firstClient, secondClient := network.connectClient(t), network.connectClient(t)
		startIdleStream(t.Context(), getEngine(t, firstClient))
		startIdleStream(t.Context(), getEngine(t, secondClient))
		streamErr := startIdleStream(t.Context(), getEngine(t, secondClient))
		time.Sleep(time.Second + heartbeatInterval/2)
		if _, report, _ := firstClient.GetReport(); report.PeerSequenceCount != 2 || report.PeerGatewayCount != 1 || report.Status.Running != 3 || report.Store != engine.StoreUp || report.Namespace != "fake" || report.IsDraining {
			t.Errorf("actual report %+v, expected 3 running sequences, 2 of them from 1 peer gateway", report)
		}

		server.Drain()
		synctest.Wait()
		if _, report, _ := firstClient.GetReport(); !report.IsDraining || server.IsReady() {
			t.Error("Drain did not immediately update the report and IsReady")
		}
		if _, _, err := network.connectClient(t).GetReport(); err == nil || errors.Is(err, engine.ErrMisconfigured) {
			t.Errorf("new connection during drain: actual error %v, expected a transient error", err)
		}
		if _, err := countTokens(t.Context(), getEngine(t, firstClient), engine.Request{MaxLen: 3}); err != nil {
			t.Errorf("request on an existing connection failed during drain: %v", err)
		}

		time.AfterFunc(time.Minute, server.Abort)
		start := time.Now()
		if server.Wait(); time.Since(start) != time.Minute {
			t.Errorf("Wait returned after %v, expected it to block until Abort at 1m", time.Since(start))
		}
		if err := <-streamErr; !errors.Is(err, engine.ErrStopped) {
			t.Errorf("after Abort: actual error %v, expected ErrStopped", err)
		}
	})
}

func TestFailedUpgradeReportsItsCause(t *testing.T) {
	for _, testCase := range []struct {
		status                  int
		upgradeHeader, expected string
		isConfigError           bool
	}{
		{http.StatusUnauthorized, "", "--worker-secret", true},
		{http.StatusUpgradeRequired, "kvrelay/0", `worker uses protocol "kvrelay/0"`, true},
		{http.StatusNotFound, "", "not a kvrelay worker", true},
		{http.StatusServiceUnavailable, "", "loading", false},
		{http.StatusTooManyRequests, "", "429", false},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, _, err := startFakeNetwork(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Upgrade", testCase.upgradeHeader)
				w.WriteHeader(testCase.status)
			})).connectClient(t).GetReport()
			if message := fmt.Sprint(err); errors.Is(err, engine.ErrMisconfigured) != testCase.isConfigError || !strings.Contains(message, testCase.expected) || strings.Contains(message, "s3cret") {
				t.Errorf("actual error %v, expected %+v and no secret", err, testCase)
			}
		})
	}
	recorder := httptest.NewRecorder()
	newTestServer(&fakeEngine{}).ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, Path, nil))
	if recorder.Code != http.StatusUpgradeRequired || recorder.Header().Get("Upgrade") != protocolName {
		t.Errorf("actual status %d and header %v, expected 426 and Upgrade: %s", recorder.Code, recorder.Header(), protocolName)
	}
}

func TestMalformedFrameClosesOnlyItsConnection(t *testing.T) {
	for _, kind := range []frameKind{0, frameOpen, frameCancel, frameCredit, framePing, frameEvent} {
		synctest.Test(t, func(t *testing.T) {
			network := startFakeNetwork(t, newTestServer(&fakeEngine{}))
			healthyStreamErr, faultyEngine := startIdleStream(t.Context(), getEngine(t, network.connectClient(t))), getEngine(t, network.connectClient(t))
			streamErr := startIdleStream(t.Context(), faultyEngine)
			faultyEngine.(*session).conn.sendFrame(kind, 77, []byte{0xff})
			if err := <-streamErr; !errors.Is(err, engine.ErrLost) || len(healthyStreamErr) > 0 {
				t.Errorf("frame kind %d: actual error %v and %d other streams ended, expected ErrLost and 0", kind, err, len(healthyStreamErr))
			}
		})
	}
}

// BenchmarkToken measures the cost per token at both ends of a loopback connection with 256 streams.
func BenchmarkToken(b *testing.B) {
	const streamCount = 256
	server := httptest.NewServer(newTestServer(&fakeEngine{}))
	defer server.Close()
	address, _ := url.Parse(server.URL)
	client := Connect(ClientConfig{URL: address, Address: address.Host})
	defer client.Close()
	for _, _, err := client.GetReport(); err != nil; _, _, err = client.GetReport() {
		time.Sleep(time.Millisecond)
	}
	remoteEngine := getEngine(b, client)
	b.ReportAllocs()
	b.ResetTimer()
	var streamGoroutines sync.WaitGroup
	for range streamCount {
		streamGoroutines.Go(func() {
			if _, err := countTokens(b.Context(), remoteEngine, engine.Request{MaxLen: b.N/streamCount + 1}); err != nil {
				b.Error(err)
			}
		})
	}
	streamGoroutines.Wait()
}
