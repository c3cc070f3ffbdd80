package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
)

// A session is a gateway's end of a connection, as an [engine.Engine].
type session struct {
	conn *frameConn

	mu           sync.Mutex
	streams      map[uint32]*clientStream // open streams, by id
	lastStreamID uint32
	err          error // the cause, once the connection has closed
}

// Continue implements [engine.Engine].
func (s *session) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		req.RequestID = engine.GetRequestID(ctx)
		payload := encodeMessage((*codec).codeRequest, make([]byte, 0, 3*req.Len()+len(req.Grammar)+len(req.RequestID)+128), &req)
		if err := s.streamEvents(ctx, payload, yield); err != nil && !errors.Is(err, io.EOF) {
			yield(new(engine.Event), err)
		}
	}
}

func (s *session) streamEvents(ctx context.Context, requestPayload []byte, yield func(*engine.Event, error) bool) error {
	streamID, stream, err := s.openStream(requestPayload)
	if err != nil {
		return err
	}
	defer s.cancelStream(streamID)
	defer context.AfterFunc(ctx, func() { stream.close(ctx.Err()) })()

	event := new(engine.Event)
	for batch, consumedBytes := []byte(nil), 0; ; {
		if batch, err = stream.takeEvents(batch); err != nil {
			return err
		}
		for remaining := batch; len(remaining) > 0; {
			payload, byteCount := protowire.ConsumeBytes(remaining) // enqueueEvent wrote the length.
			remaining = remaining[byteCount:]
			decoder := newDecoder(payload) // decodeMessage would allocate it.
			*event = engine.Event{}
			isKnown := decoder.codeEvent(event)
			if err := decoder.finishMessage(); err != nil {
				return wrapWorkerMessageError("event", err)
			}
			if event.HasSuccessor = len(remaining) > 0; isKnown && !yield(event, nil) {
				return nil
			}
		}
		if consumedBytes += len(batch); consumedBytes >= windowBytes/2 {
			s.conn.sendFrame(frameCredit, streamID, encodeMessage((*codec).codeCredit, nil, new(consumedBytes)))
			consumedBytes = 0
		}
	}
}

func wrapWorkerMessageError(messageName string, err error) error {
	if errors.Is(err, engine.ErrUnsupported) {
		return fmt.Errorf("worker's %s: %w; upgrade the gateway", messageName, err)
	}
	return fmt.Errorf("worker's %s: %w", messageName, err)
}

func (s *session) openStream(requestPayload []byte) (uint32, *clientStream, error) {
	if len(requestPayload) > maxPayloadBytes {
		return 0, nil, fmt.Errorf("%w: encoded size %d exceeds the maximum of %d bytes", engine.ErrInvalid, len(requestPayload), maxPayloadBytes)
	}
	stream := &clientStream{}
	stream.cond.L = &stream.mu

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, nil, s.err
	}
	s.lastStreamID++
	for s.streams[s.lastStreamID] != nil { // The id has wrapped around.
		s.lastStreamID++
	}
	s.streams[s.lastStreamID] = stream
	s.conn.sendFrame(frameOpen, s.lastStreamID, requestPayload)
	return s.lastStreamID, stream, nil
}

func (s *session) cancelStream(streamID uint32) {
	if s.removeStream(streamID) != nil {
		s.conn.sendFrame(frameCancel, streamID, nil)
	}
}

func (s *session) removeStream(streamID uint32) *clientStream {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream := s.streams[streamID]
	delete(s.streams, streamID)
	return stream
}

// handleFrame drops the frames of a stream that has been cancelled.
func (s *session) handleFrame(received frame) error {
	switch received.kind {
	case frameEvent:
		s.mu.Lock()
		stream := s.streams[received.streamID]
		s.mu.Unlock()
		if stream != nil {
			return stream.enqueueEvent(received.payload)
		}
	case frameEnd:
		var end endFrame
		streamErr := io.EOF
		switch err := decodeMessage((*codec).codeEndFrame, received.payload, &end); {
		case errors.Is(err, engine.ErrUnsupported):
			streamErr = wrapWorkerMessageError("end frame", err)
		case err != nil:
			return err
		case end.code != endCodeSuccess:
			streamErr = end
		}
		if stream := s.removeStream(received.streamID); stream != nil {
			stream.close(streamErr)
		}
	default:
		if received.kind < firstOptionalNumber {
			return fmt.Errorf("%w: unexpected kind %d on stream %d", errMalformed, received.kind, received.streamID)
		}
	}
	return nil
}

func (s *session) closeStreams(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
	for _, stream := range s.streams {
		stream.close(err)
	}
	clear(s.streams)
}

// A clientStream buffers a stream's encoded events until its consumer reads them.
type clientStream struct {
	mu     sync.Mutex
	cond   sync.Cond
	events []byte // each prefixed by its varint length, which counts against the window
	err    error  // io.EOF after successful completion
}

func (s *clientStream) enqueueEvent(event []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.events) >= windowBytes {
		return fmt.Errorf("%w: worker exceeded the stream window of %d bytes", errMalformed, windowBytes)
	}
	s.events = protowire.AppendBytes(s.events, event)
	s.cond.Signal()
	return nil
}

func (s *clientStream) close(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.err = err
	}
	s.cond.Signal()
}

// takeEvents blocks until events are buffered, returns them, and reuses spareBuffer for
// later ones. It returns the stream's error only after all events.
func (s *clientStream) takeEvents(spareBuffer []byte) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.events) == 0 {
		if s.err != nil {
			return nil, s.err
		}
		s.cond.Wait()
	}
	events := s.events
	s.events = spareBuffer[:0]
	return events, nil
}
