package httpserver

import (
	"fmt"
	"net"
	"slices"
)

// An ExposurePolicy decides whether a listener may accept connections from other hosts.
type ExposurePolicy struct {
	ListenerName string   // the listener's value of --no-auth
	KeyFlagName  string   // the flag that sets the listener's key
	HasKey       bool     // whether the listener requires a key
	NoAuth       []string // the values of --no-auth
}

// CheckAddress rejects a non-loopback addr, unless the listener has a key or is named in NoAuth.
func (p ExposurePolicy) CheckAddress(addr *net.TCPAddr) error {
	if addr.IP.IsLoopback() || p.HasKey || slices.Contains(p.NoAuth, p.ListenerName) {
		return nil
	}
	return fmt.Errorf("the address is not loopback, so other hosts can connect; set %s, or --no-auth %s if a proxy authenticates callers", p.KeyFlagName, p.ListenerName)
}
