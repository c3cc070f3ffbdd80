// Package socket reads and writes TCP connections without the Go runtime's bookkeeping for blocking system calls.
//
// Each such call wakes the runtime's monitor thread, which then polls every 20 µs. A gateway makes a few
// short calls for each token and is idle in between, so that thread used up to 30% of its CPU time.
// A call on a non-blocking socket does not need it. The monitor, which also preempts goroutines, still
// wakes for any other system call and for every timer, such as a pool's health check. Until then,
// goroutines that occupy every P delay all others, so long work must start with [EnablePreemption].
package socket

import (
	"context"
	"net"
	"time"
)

// NewDialFunc returns [net.Dialer.DialContext] for TCP networks, with [Wrap] applied. A timeout of 0 means none.
func NewDialFunc(timeout time.Duration) func(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: timeout}
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return Wrap(conn.(*net.TCPConn)), nil
	}
}
