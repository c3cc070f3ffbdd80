package testenv

import (
	"context"
	"fmt"
	"io"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"time"
)

// A FaultProxy is a TCP proxy that injects faults into a Redis server's replies. A fault
// also applies to open connections, and replaces the previous fault.
type FaultProxy struct {
	URL string // redis://host:port

	fault atomic.Pointer[replyFault]
}

type replyFault struct {
	shouldDropReplies    bool
	bytesPerSecond       int
	disconnectAfterBytes int
	hostBytes            int
}

// DropReplies discards every reply: connections are accepted, but commands get no reply.
func (p *FaultProxy) DropReplies() { p.fault.Store(&replyFault{shouldDropReplies: true}) }

// LimitRate limits the rate of replies on each connection.
func (p *FaultProxy) LimitRate(bytesPerSecond int) {
	p.fault.Store(&replyFault{bytesPerSecond: bytesPerSecond})
}

// DisconnectAfter closes each connection after it forwards byteCount more reply bytes.
// byteCount must be positive.
func (p *FaultProxy) DisconnectAfter(byteCount int) {
	p.fault.Store(&replyFault{disconnectAfterBytes: byteCount})
}

// SetHostMemory rewrites total_system_memory in INFO replies to hostBytes, which must be
// less than the actual value.
func (p *FaultProxy) SetHostMemory(hostBytes int) { p.fault.Store(&replyFault{hostBytes: hostBytes}) }

var hostMemoryPattern = regexp.MustCompile(`total_system_memory:(\d+)`)

// ClearFault restores normal forwarding.
func (p *FaultProxy) ClearFault() { p.fault.Store(&replyFault{}) }

// StartProxy starts a proxy to s with no active fault. It is stopped at test cleanup.
func (s *RedisServer) StartProxy() *FaultProxy {
	tb := s.tb
	tb.Helper()
	listener, err := net.Listen("tcp", formatLoopbackAddress(0))
	s.assertNoError(err)
	proxy := &FaultProxy{URL: "redis://" + listener.Addr().String()}
	proxy.ClearFault()
	ctx, cancel := context.WithCancel(context.WithoutCancel(tb.Context()))
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			goroutines.Go(func() { proxy.serveConnection(ctx, client, s.Addr) })
		}
	})
	tb.Cleanup(func() {
		cancel()
		_ = listener.Close()
		goroutines.Wait()
	})
	return proxy
}

func (p *FaultProxy) serveConnection(ctx context.Context, client net.Conn, addr string) {
	defer client.Close()
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, disconnect := context.WithCancel(ctx)
	defer disconnect()
	go func() {
		_, _ = io.Copy(server, client)
		disconnect()
	}()
	go func() {
		p.relayReplies(ctx, client, server)
		disconnect()
	}()
	<-ctx.Done()
}

func (p *FaultProxy) relayReplies(ctx context.Context, client, server net.Conn) {
	var fault *replyFault
	forwardedBytes := 0 // since fault was set
	buffer := make([]byte, 16<<10)
	for {
		readByteCount, err := server.Read(buffer)
		if err != nil {
			return
		}
		if currentFault := p.fault.Load(); currentFault != fault {
			fault, forwardedBytes = currentFault, 0
		}
		switch {
		case fault.shouldDropReplies:
			continue
		case fault.disconnectAfterBytes > 0 && forwardedBytes+readByteCount >= fault.disconnectAfterBytes:
			_, _ = client.Write(buffer[:fault.disconnectAfterBytes-forwardedBytes])
			return
		case fault.hostBytes > 0:
			if match := hostMemoryPattern.FindSubmatch(buffer[:readByteCount]); match != nil {
				copy(match[1], fmt.Sprintf("%0*d", len(match[1]), fault.hostBytes)) // keeps the reply's length
			}
		case fault.bytesPerSecond > 0:
			select {
			case <-time.After(time.Duration(readByteCount) * time.Second / time.Duration(fault.bytesPerSecond)):
			case <-ctx.Done():
				return
			}
		}
		if _, err := client.Write(buffer[:readByteCount]); err != nil {
			return
		}
		forwardedBytes += readByteCount
	}
}
