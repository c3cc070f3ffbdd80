//go:build !race

package socket

import (
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxDirectBytes bounds the time of a call that the runtime does not know of. Larger buffers use the standard calls.
const maxDirectBytes = 64 << 10

// Wrap returns a connection that behaves as conn does, including its deadlines and errors.
func Wrap(conn *net.TCPConn) net.Conn {
	rawConn, _ := conn.SyscallConn() // It fails only for the zero value.
	wrapped := &directConn{TCPConn: conn, rawConn: rawConn}
	wrapped.read.attempt, wrapped.write.attempt = wrapped.read.receive, wrapped.write.send
	return wrapped
}

// EnablePreemption wakes the runtime's monitor with an ordinary system call. It stays awake until the process is idle.
func EnablePreemption() { _, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) }

type directConn struct {
	*net.TCPConn
	rawConn     syscall.RawConn
	read, write operation
}

// An operation is the state of one direction. It is reused, so that a call allocates nothing.
type operation struct {
	mu        sync.Mutex
	attempt   func(fd uintptr) (isDone bool)
	buffer    []byte
	byteCount int
	errno     syscall.Errno
}

// transfer makes one system call on the rest of the buffer, and reports false if it would block.
func (o *operation) transfer(number, fd, flags uintptr) bool {
	for rest := o.buffer[o.byteCount:]; ; {
		byteCount, _, errno := unix.RawSyscall6(number, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)), flags, 0, 0)
		switch errno {
		case unix.EINTR:
			continue
		case unix.EAGAIN:
			return false
		case 0:
			o.byteCount += int(byteCount)
		default:
			o.errno = errno
		}
		return true
	}
}

func (o *operation) receive(fd uintptr) bool { return o.transfer(unix.SYS_RECVFROM, fd, 0) }

func (o *operation) send(fd uintptr) bool {
	for o.byteCount < len(o.buffer) && o.errno == 0 {
		if !o.transfer(unix.SYS_SENDTO, fd, unix.MSG_NOSIGNAL) {
			return false
		}
	}
	return true
}

func (c *directConn) Read(buffer []byte) (int, error) {
	o := &c.read
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(buffer) == 0 || len(buffer) > maxDirectBytes {
		return c.TCPConn.Read(buffer)
	}
	o.buffer, o.byteCount, o.errno = buffer, 0, 0
	err := c.rawConn.Read(o.attempt)
	if o.buffer = nil; err != nil || o.errno != 0 {
		return 0, c.convertError("read", o.errno, err)
	} else if o.byteCount == 0 {
		return 0, io.EOF
	}
	return o.byteCount, nil
}

func (c *directConn) Write(data []byte) (int, error) {
	o := &c.write
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(data) > maxDirectBytes {
		return c.TCPConn.Write(data)
	}
	o.buffer, o.byteCount, o.errno = data, 0, 0
	err := c.rawConn.Write(o.attempt)
	if o.buffer = nil; err != nil || o.errno != 0 {
		return o.byteCount, c.convertError("write", o.errno, err)
	}
	return o.byteCount, nil
}

// convertError returns the error of [net.TCPConn], whose operation name net/http depends on.
func (c *directConn) convertError(name string, errno syscall.Errno, waitErr error) error {
	if opErr, ok := waitErr.(*net.OpError); ok { //nolint:errorlint // RawConn returns it unwrapped.
		opErr.Op = name
		return opErr
	}
	return &net.OpError{Op: name, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(name, errno)}
}
