package testenv

import (
	"math/rand/v2"
	"net"
	"strconv"
	"testing"
)

// FindFreePort returns an unused loopback port. It is below the ephemeral port range, so
// that the kernel does not assign a stopped server's port to another socket.
func FindFreePort(tb testing.TB) int {
	tb.Helper()
	for range 100 {
		port := 12000 + rand.IntN(20000)
		if listener, err := net.Listen("tcp", formatLoopbackAddress(port)); err == nil {
			_ = listener.Close()
			return port
		}
	}
	tb.Fatal("found no free port on loopback")
	return 0
}

func formatLoopbackAddress(port int) string {
	return "127.0.0.1:" + strconv.Itoa(port)
}
