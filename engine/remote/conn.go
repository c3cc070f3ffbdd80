// Package remote is the protocol between a gateway and a worker.
//
// A gateway keeps one upgraded HTTP connection to each worker, and multiplexes
// its sequences over it as streams of small binary frames. Pending frames are
// batched in one write, so a step that samples a token for each of 64 sequences
// costs a few system calls instead of 64. Each stream has its own flow-control
// window, so a client that stops reading blocks no other stream.
package remote

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Path is the URL path of the protocol upgrade.
	Path = "/kvrelay/streams"
	// protocolName changes only if an existing byte changes its meaning; see firstOptionalNumber for additions.
	protocolName = "kvrelay/2"

	frameHeaderBytes = 9 // the payload's length (4), the frame's kind (1) and its stream (4)
	maxPayloadBytes  = 32 << 20
	// windowBytes limits a stream's unread events. The event that fills the window may exceed it.
	windowBytes = 16 << 10
	// bufferBytes is the size of a connection's read buffer, and the largest write buffer that it retains.
	bufferBytes = 64 << 10

	heartbeatInterval = 250 * time.Millisecond
	writeTimeout      = 30 * time.Second
)

type frameKind uint8

const (
	// From the gateway.
	frameOpen   frameKind = iota + 1 // an engine.Request
	frameCancel                      // no fields
	frameCredit                      // the number of event bytes consumed
	framePing                        // no fields; stream id 0

	// From the worker.
	frameEvent
	frameEnd
	frameReport // stream id 0

	lastFrameKind = frameReport
)

// A frame's payload is valid until the next frame is read.
type frame struct {
	kind     frameKind
	streamID uint32
	payload  []byte
}

// readFrame returns a payload that fits reader's buffer without copying it. Memory for
// a larger payload grows with the bytes received, not with the length in the header.
func readFrame(reader *bufio.Reader) (frame, error) {
	header, err := reader.Peek(frameHeaderBytes)
	if err != nil {
		return frame{}, err
	}
	payloadBytes := int64(binary.LittleEndian.Uint32(header))
	parsed := frame{kind: frameKind(header[4]), streamID: binary.LittleEndian.Uint32(header[5:])}
	_, _ = reader.Discard(frameHeaderBytes) // These bytes, and those below, have been peeked.
	switch {
	case payloadBytes > maxPayloadBytes:
		err = fmt.Errorf("%w: payload length %d exceeds the maximum of %d bytes", errMalformed, payloadBytes, maxPayloadBytes)
	case payloadBytes <= int64(reader.Size()):
		parsed.payload, err = reader.Peek(int(payloadBytes))
		_, _ = reader.Discard(len(parsed.payload))
	default:
		if parsed.payload, err = io.ReadAll(io.LimitReader(reader, payloadBytes)); err == nil && int64(len(parsed.payload)) < payloadBytes {
			err = io.ErrUnexpectedEOF
		}
	}
	return parsed, err
}

// A frameConn is one end of a connection.
type frameConn struct {
	conn        net.Conn
	reader      io.Reader // the bytes buffered during the upgrade, then conn
	hasReceived atomic.Bool

	mu sync.Mutex
	// pendingOutput is bounded by the streams' windows and requests, and by writeTimeout.
	pendingOutput []byte
	flushSignal   chan struct{}
}

func newFrameConn(conn net.Conn, reader io.Reader) *frameConn {
	return &frameConn{conn: conn, reader: reader, flushSignal: make(chan struct{}, 1)}
}

// sendFrame never blocks. A write error ends [frameConn.run].
func (c *frameConn) sendFrame(kind frameKind, streamID uint32, payload []byte) {
	c.mu.Lock()
	wasEmpty := len(c.pendingOutput) == 0
	c.pendingOutput = binary.LittleEndian.AppendUint32(c.pendingOutput, uint32(len(payload)))
	c.pendingOutput = append(c.pendingOutput, byte(kind))
	c.pendingOutput = binary.LittleEndian.AppendUint32(c.pendingOutput, streamID)
	c.pendingOutput = append(c.pendingOutput, payload...)
	c.mu.Unlock()
	if wasEmpty {
		notifyChannel(c.flushSignal)
	}
}

func notifyChannel(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}

// run calls handleFrame for each frame and onHeartbeat every heartbeatInterval, until ctx
// is done, an error occurs, or no data arrives for idleTimeout. It then closes the
// connection and returns the cause.
func (c *frameConn) run(ctx context.Context, idleTimeout time.Duration, onHeartbeat func(), handleFrame func(frame) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var loops sync.WaitGroup
	loops.Go(func() { cancel(c.runReadLoop(handleFrame)) })
	loops.Go(func() { cancel(c.runWriteLoop(ctx)) })
	cancel(c.runHeartbeatLoop(ctx, idleTimeout, onHeartbeat))
	_ = c.conn.Close()
	loops.Wait()
	return context.Cause(ctx)
}

// Read sets hasReceived, so that a large frame in transit does not trigger the idle timeout.
func (c *frameConn) Read(buf []byte) (int, error) {
	byteCount, err := c.reader.Read(buf)
	c.hasReceived.Store(true)
	return byteCount, err
}

func (c *frameConn) runReadLoop(handleFrame func(frame) error) error {
	for reader := bufio.NewReaderSize(c, bufferBytes); ; {
		received, err := readFrame(reader)
		if err == nil {
			err = handleFrame(received)
		}
		if err != nil {
			return err
		}
	}
}

func (c *frameConn) runWriteLoop(ctx context.Context) error {
	for batch := []byte(nil); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-c.flushSignal:
		}
		runtime.Gosched() // Let the other streams of the same engine step add their frames.
		if cap(batch) > bufferBytes {
			batch = nil
		}
		c.mu.Lock()
		batch, c.pendingOutput = c.pendingOutput, batch[:0]
		c.mu.Unlock()
		_ = c.conn.SetWriteDeadline(time.Now().Add(writeTimeout))
		if _, err := c.conn.Write(batch); err != nil {
			return err
		}
	}
}

// runHeartbeatLoop measures idleTime in ticks instead of wall-clock time, so that a
// process that was suspended does not time out its peers when it resumes.
func (c *frameConn) runHeartbeatLoop(ctx context.Context, idleTimeout time.Duration, onHeartbeat func()) error {
	ticker := time.NewTicker(heartbeatInterval)
	defer ticker.Stop()
	for idleTime := time.Duration(0); idleTime < idleTimeout; {
		onHeartbeat()
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		if idleTime += heartbeatInterval; c.hasReceived.Swap(false) {
			idleTime = 0
		}
	}
	return fmt.Errorf("no data received for %v", idleTimeout)
}
