package main

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
	"kvrelay/internal/testenv"
)

// A tokenFaultProxy sits between a gateway and its workers and acts at an exact token,
// so that a fault occurs during a stream regardless of timing.
// It always forwards report frames, so a worker whose events are held stays healthy.
type tokenFaultProxy struct {
	mu               sync.Mutex
	shouldDisconnect bool // close each connection after its first token

	heldWorkers         chan *testenv.Process // if not nil, hold the first event after remainingTokenCount tokens
	remainingTokenCount int
	heldConn            net.Conn
}

// holdAfterTokens forwards tokenCount tokens and then holds one worker's events. The channel receives that worker.
func (p *tokenFaultProxy) holdAfterTokens(tokenCount int) <-chan *testenv.Process {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.remainingTokenCount, p.heldWorkers = tokenCount, make(chan *testenv.Process, 1)
	return p.heldWorkers
}

func (p *tokenFaultProxy) releaseEvents() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.heldConn = nil
}

func (p *tokenFaultProxy) setDisconnectAfterToken(isEnabled bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shouldDisconnect = isEnabled
}

// startListener returns a URL that reaches worker through p.
func (p *tokenFaultProxy) startListener(t *testing.T, worker *testenv.Process) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	go func() {
		for gatewayConn, err := listener.Accept(); err == nil; gatewayConn, err = listener.Accept() {
			go p.forwardConn(gatewayConn, worker)
		}
	}()
	return "http://" + listener.Addr().String()
}

func (p *tokenFaultProxy) forwardConn(gatewayConn net.Conn, worker *testenv.Process) {
	defer gatewayConn.Close()
	workerConn, err := net.Dial("tcp", strings.TrimPrefix(worker.URL, "http://"))
	if err != nil {
		return
	}
	defer workerConn.Close()
	go func() {
		_, _ = io.Copy(workerConn, gatewayConn)
		workerConn.Close()
	}()

	reader := bufio.NewReader(workerConn)
	for line := ""; line != "\r\n"; { // the headers of the upgrade response
		if line, err = reader.ReadString('\n'); err != nil {
			return
		}
		_, _ = io.WriteString(gatewayConn, line)
	}
	const headerBytes, eventFrameType, reportFrameType = 9, 5, 7 // from docs/worker-protocol.md
	for heldFrames := []byte(nil); ; {
		header, err := reader.Peek(headerBytes)
		if err != nil || header[4] > reportFrameType {
			return
		}
		frame := make([]byte, headerBytes+binary.LittleEndian.Uint32(header))
		if _, err := io.ReadFull(reader, frame); err != nil {
			return
		}
		isEvent := frame[4] == eventFrameType
		shouldHold, shouldDisconnect := p.selectFault(gatewayConn, worker, isEvent, isEvent && parseEventKind(frame[headerBytes:]) == engine.EventToken)
		switch {
		case !shouldHold:
			_, _ = gatewayConn.Write(append(heldFrames, frame...))
			heldFrames = nil
		case frame[4] == reportFrameType:
			_, _ = gatewayConn.Write(frame)
		default:
			heldFrames = append(heldFrames, frame...)
		}
		if shouldDisconnect {
			// Closing with an unread ping would reset the connection, which could discard the token.
			_ = gatewayConn.(*net.TCPConn).CloseWrite()
			_, _ = io.Copy(io.Discard, reader)
			return
		}
	}
}

// parseEventKind reads the first field of an event's payload, which is its kind.
func parseEventKind(payload []byte) engine.EventKind {
	_, _, tagLength := protowire.ConsumeTag(payload)
	kind, _ := protowire.ConsumeVarint(payload[tagLength:])
	return engine.EventKind(kind)
}

func (p *tokenFaultProxy) selectFault(conn net.Conn, worker *testenv.Process, isEvent, isToken bool) (shouldHold, shouldDisconnect bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.heldWorkers != nil && isEvent && p.remainingTokenCount == 0 {
		p.heldWorkers <- worker
		p.heldWorkers, p.heldConn = nil, conn
	} else if isToken {
		p.remainingTokenCount--
	}
	return p.heldConn == conn, p.shouldDisconnect && isToken
}
