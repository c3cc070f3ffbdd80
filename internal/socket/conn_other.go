//go:build !linux || race

package socket

import "net"

// Wrap returns conn. The race detector needs the standard calls, which tell it that a read follows a write.
func Wrap(conn *net.TCPConn) net.Conn { return conn }

// EnablePreemption does nothing, because each standard call wakes the runtime's monitor.
func EnablePreemption() {}
