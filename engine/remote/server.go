package remote

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
)

const (
	// gatewayTimeout is the time without data from a gateway after which its connection is closed.
	gatewayTimeout = 30 * time.Second
	maxStreamCount = 1 << 16 // per connection
)

// A Server exposes an engine to gateways, as the [http.Handler] of [Path]. It does
// not authenticate them. Its methods are safe for concurrent use.
type Server struct {
	log                zerolog.Logger
	instanceID         uint64
	streamCount        atomic.Int64 // summed over all connections
	activeGatewayCount atomic.Int64 // connections with at least one open stream

	mu            sync.Mutex
	engine        engine.LocalEngine // nil while loading
	getStoreState func() engine.StoreState
	connections   sync.WaitGroup

	drainCtx, abortCtx context.Context
	startDrain, abort  context.CancelFunc
}

// NewServer returns a Server that rejects connections until [Server.SetEngine] is called.
func NewServer(log zerolog.Logger) *Server {
	s := &Server{log: log, instanceID: rand.Uint64()}
	s.abortCtx, s.abort = context.WithCancel(context.Background())
	s.drainCtx, s.startDrain = context.WithCancel(s.abortCtx)
	return s
}

// SetEngine makes s accept connections. Call it once.
func (s *Server) SetEngine(localEngine engine.LocalEngine, getStoreState func() engine.StoreState) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.engine, s.getStoreState = localEngine, getStoreState
}

// IsReady reports whether s has an engine and is not draining.
func (s *Server) IsReady() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.engine != nil && s.drainCtx.Err() == nil
}

// Drain rejects new connections, and signals connected gateways to fail over their
// sequences and disconnect. Existing connections are still served, because some
// sequences may have no compatible replacement worker.
func (s *Server) Drain() { s.startDrain() }

// Abort starts draining and closes every connection.
func (s *Server) Abort() { s.abort() }

// Wait blocks until a draining s has no connections, and therefore no longer uses its engine.
func (s *Server) Wait() {
	s.IsReady() // Acquiring mu ensures that a concurrent admitGateway has added its connection.
	s.connections.Wait()
}

func (s *Server) admitGateway() engine.LocalEngine {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.engine == nil || s.drainCtx.Err() != nil {
		return nil
	}
	s.connections.Add(1)
	return s.engine
}

// ServeHTTP upgrades a gateway's connection and serves it until it closes.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") != protocolName {
		w.Header().Set("Upgrade", protocolName)
		http.Error(w, "This worker requires the protocol "+protocolName+".", http.StatusUpgradeRequired)
		return
	}
	localEngine := s.admitGateway()
	if localEngine == nil {
		http.Error(w, "This worker is loading or draining.", http.StatusServiceUnavailable)
		return
	}
	defer s.connections.Done()
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		http.Error(w, "The upgrade needs HTTP/1.1.", http.StatusHTTPVersionNotSupported)
		return
	}
	_ = conn.SetDeadline(time.Time{})
	gatewayConn := &serverConn{server: s, engine: localEngine, conn: newFrameConn(conn, buffered.Reader), streams: map[uint32]*serverStream{}}
	gatewayConn.conn.pendingOutput = []byte("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + protocolName + "\r\n\r\n")
	notifyChannel(gatewayConn.conn.flushSignal)

	s.log.Info().Str("gateway", r.RemoteAddr).Msg("a gateway has connected")
	s.log.Info().Str("gateway", r.RemoteAddr).AnErr("cause", gatewayConn.serve()).Msg("a gateway has left")
}

// A serverConn is a worker's end of a connection.
type serverConn struct {
	server *Server
	engine engine.LocalEngine
	conn   *frameConn

	mu               sync.Mutex
	streams          map[uint32]*serverStream
	streamGoroutines sync.WaitGroup
}

// A serverStream is a worker's end of a stream.
type serverStream struct {
	cancel       context.CancelFunc
	unreadBytes  atomic.Int64 // sent, and not yet credited by the gateway
	creditSignal chan struct{}
}

func (c *serverConn) serve() error {
	ctx, cancel := context.WithCancel(c.server.abortCtx)
	defer c.streamGoroutines.Wait()
	defer cancel()
	defer context.AfterFunc(c.server.drainCtx, c.sendReport)()
	return c.conn.run(ctx, gatewayTimeout, c.sendReport, func(received frame) error { return c.handleFrame(ctx, received) })
}

func (c *serverConn) sendReport() {
	c.mu.Lock()
	defer c.mu.Unlock()
	report := engine.Report{
		Instance: c.server.instanceID, Info: c.engine.GetInfo(), Status: c.engine.Status(),
		PeerSequenceCount: int(c.server.streamCount.Load()) - len(c.streams), PeerGatewayCount: int(c.server.activeGatewayCount.Load()) - min(len(c.streams), 1),
		Store: c.server.getStoreState(), IsDraining: c.server.drainCtx.Err() != nil,
	}
	c.conn.sendFrame(frameReport, 0, encodeMessage((*codec).codeReport, nil, &report))
}

func (c *serverConn) handleFrame(ctx context.Context, received frame) error {
	c.mu.Lock()
	stream := c.streams[received.streamID] // nil also if it has just ended
	c.mu.Unlock()

	switch kind := received.kind; {
	case kind == frameOpen && stream == nil:
		var req engine.Request
		switch err := decodeMessage((*codec).codeRequest, received.payload, &req); {
		case err == nil:
			c.openStream(ctx, received.streamID, req)
		case errors.Is(err, engine.ErrUnsupported):
			c.sendEndFrame(received.streamID, fmt.Errorf("request: %w; upgrade the worker", err))
		default:
			return err
		}
	case kind == frameCredit:
		var consumedBytes int
		if err := decodeMessage((*codec).codeCredit, received.payload, &consumedBytes); err != nil || stream == nil {
			return err
		}
		stream.unreadBytes.Add(-int64(consumedBytes))
		notifyChannel(stream.creditSignal)
	case kind == frameCancel || kind == framePing:
		if kind == frameCancel && stream != nil {
			stream.cancel()
		}
		decoder := newDecoder(received.payload)
		return decoder.finishMessage()
	case kind >= firstOptionalNumber:
	case kind > lastFrameKind && stream == nil: // A later release may open streams with another kind of request.
		c.sendEndFrame(received.streamID, fmt.Errorf("%w; upgrade the worker", newUnsupportedError("frame kind", int(kind))))
	default:
		return fmt.Errorf("%w: unexpected kind %d on stream %d", errMalformed, kind, received.streamID)
	}
	return nil
}

func (c *serverConn) openStream(ctx context.Context, streamID uint32, req engine.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.streams) >= maxStreamCount {
		c.sendEndFrame(streamID, engine.ErrBusy)
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	stream := &serverStream{cancel: cancel, creditSignal: make(chan struct{}, 1)}
	if c.streams[streamID] = stream; len(c.streams) == 1 {
		c.server.activeGatewayCount.Add(1)
	}
	c.server.streamCount.Add(1)
	c.streamGoroutines.Go(func() {
		defer cancel()
		startTime := time.Now()
		err := c.sendEvents(ctx, streamID, stream, req)
		c.server.logStage(&req, time.Since(startTime), err)
		c.mu.Lock()
		defer c.mu.Unlock()
		if delete(c.streams, streamID); len(c.streams) == 0 {
			c.server.activeGatewayCount.Add(-1)
		}
		c.server.streamCount.Add(-1)
		if ctx.Err() != nil {
			err = engine.ErrStopped // If the gateway cancelled the stream, it ignores this frame.
		}
		c.sendEndFrame(streamID, err)
	})
}

// logStage writes the log line of a stream that has ended. A gateway also cancels a stream after a stop string.
func (s *Server) logStage(req *engine.Request, elapsed time.Duration, err error) {
	line := s.log.Info()
	if engine.IsValidRequestID(req.RequestID) {
		line.Str("id", req.RequestID)
	}
	line.Int("choice", req.Choice).Int("position", req.Len()).Int64("ms", elapsed.Milliseconds())
	if errors.Is(err, context.Canceled) {
		line.Bool("cancelled", true)
	} else {
		line.Err(err)
	}
	line.Msg("stage")
}

// sendEvents runs req and sends its events. It blocks while the stream's window is full.
func (c *serverConn) sendEvents(ctx context.Context, streamID uint32, stream *serverStream, req engine.Request) error {
	var encoder codec
	for event, err := range c.engine.Continue(ctx, req) {
		if err != nil {
			return err
		}
		encoder.buf = encoder.buf[:0]
		if encoder.codeEvent(event); encoder.err != nil || len(encoder.buf) > maxPayloadBytes {
			return fmt.Errorf("event of kind %d has no encoding of at most %d bytes", event.Kind, maxPayloadBytes)
		}
		for stream.unreadBytes.Load() >= windowBytes {
			select {
			case <-stream.creditSignal:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		stream.unreadBytes.Add(int64(protowire.SizeBytes(len(encoder.buf)))) // as clientStream buffers it
		c.conn.sendFrame(frameEvent, streamID, encoder.buf)
	}
	return nil
}

func (c *serverConn) sendEndFrame(streamID uint32, err error) {
	c.conn.sendFrame(frameEnd, streamID, encodeMessage((*codec).codeEndFrame, nil, new(newEndFrame(err))))
}
