package gateway

import (
	"net"
	"strings"
	"testing"

	"kvrelay/internal/httpserver"
)

// A fakeRemoteListener reports a non-loopback address without binding it.
type fakeRemoteListener struct{ net.Listener }

func (fakeRemoteListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 1)} }

func TestReloadRequiresKeyForNonLoopbackListener(t *testing.T) {
	listener := &httpserver.Listener{Listener: fakeRemoteListener{}}
	server := &Server{apiListener: listener, adminListener: listener}
	for expected, access := range map[string]AccessConfig{
		"set --api-key":   {AdminKey: "s3cret"},
		"set --admin-key": {APIKeys: []string{"s3cret"}},
	} {
		err := server.Reload(t.Context(), access, nil)
		if err == nil || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("actual error %v, expected one line with %q and no key", err, expected)
		}
	}
}
