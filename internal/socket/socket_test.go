package socket

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

func connectPair(t *testing.T) (client, server *net.TCPConn) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	client, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	if err != nil {
		t.Fatal(err)
	}
	server, err = listener.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func TestWrappedConnMeetsTheConnContract(t *testing.T) {
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := connectPair(t)
		return Wrap(client), Wrap(server), func() { _, _ = client.Close(), server.Close() }, nil
	})
}

func TestPartialWritesKeepTheByteOrder(t *testing.T) {
	client, server := connectPair(t)
	if err := client.SetWriteBuffer(4 << 10); err != nil {
		t.Fatal(err)
	}
	expected := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(expected)
	go func() {
		conn := Wrap(client)
		defer conn.Close()
		for chunk := range slices.Chunk(expected, 60_001) {
			if byteCount, err := conn.Write(chunk); byteCount != len(chunk) || err != nil {
				t.Errorf("Write returned %d, %v; expected %d", byteCount, err, len(chunk))
			}
		}
	}()
	if actual, err := io.ReadAll(Wrap(server)); err != nil || !bytes.Equal(actual, expected) {
		t.Errorf("read %d bytes that differ from the %d written, with error %v", len(actual), len(expected), err)
	}
}

func TestErrorsMatchThoseOfTCPConn(t *testing.T) {
	for name, causeFailure := range map[string]func(conn, peer *net.TCPConn){
		"deadline": func(conn, _ *net.TCPConn) { _ = conn.SetDeadline(time.Unix(1, 0)) },
		"closed":   func(conn, _ *net.TCPConn) { _ = conn.Close() },
		"reset":    func(_, peer *net.TCPConn) { _, _ = peer.SetLinger(0), peer.Close() },
	} {
		describeErrors := func(wrap func(*net.TCPConn) net.Conn) (descriptions []string) {
			conn, peer := connectPair(t)
			wrapped := wrap(conn)
			causeFailure(conn, peer)
			for _, transfer := range []func([]byte) (int, error){wrapped.Read, wrapped.Write} {
				byteCount, err := transfer(make([]byte, 8))
				opErr, ok := errors.AsType[*net.OpError](err)
				if !ok {
					t.Fatalf("%s: error %v is not a net.OpError", name, err)
				}
				descriptions = append(descriptions, fmt.Sprint(byteCount, opErr.Op, opErr.Net, opErr.Err, opErr.Timeout()))
			}
			return descriptions
		}
		expected := describeErrors(func(conn *net.TCPConn) net.Conn { return conn })
		if actual := describeErrors(Wrap); !slices.Equal(actual, expected) {
			t.Errorf("%s: errors are %q, expected %q", name, actual, expected)
		}
	}
}
