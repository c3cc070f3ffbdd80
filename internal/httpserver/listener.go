package httpserver

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"syscall"

	"kvrelay/internal/socket"
)

const loopbackHost = "127.0.0.1"

// DefaultAddress is the default address of the API.
const DefaultAddress = loopbackHost + ":8000"

// A Listener is a bound TCP port.
type Listener struct {
	net.Listener
	IsLoopback bool
	URL        string // for clients on this host; no trailing slash
}

// Listen binds address if policy allows it. Its errors name flagName as the source of address.
func Listen(flagName, address string, policy ExposurePolicy) (*Listener, error) {
	addr, err := ResolveAddress(address)
	if err == nil {
		err = policy.CheckAddress(addr)
	}
	if err != nil {
		return nil, fmt.Errorf("%s %q: %w", flagName, address, err)
	}
	listener, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%s %q: %w", flagName, address, describeBindError(err))
	}
	return &Listener{Listener: tcpListener{listener}, IsLoopback: addr.IP.IsLoopback(), URL: FormatLocalURL(listener.Addr().(*net.TCPAddr))}, nil
}

// A tcpListener sets the options of each connection.
type tcpListener struct{ *net.TCPListener }

func (l tcpListener) Accept() (net.Conn, error) {
	conn, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	limitUnsentBytes(conn)
	return socket.Wrap(conn), nil
}

func describeBindError(err error) error {
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return errors.New("the port is already in use; stop the process that is bound to it, or choose another port")
	case errors.Is(err, syscall.EACCES):
		return errors.New("permission to bind the port is denied; choose a port of 1024 or higher")
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return errors.New("no interface of this host has the address; give a local address, or 0.0.0.0 for all interfaces")
	}
	return err
}

// ResolveAddress parses HOST:PORT, also in the form of an http URL. "PORT" means
// loopback, and ":PORT" means every interface.
func ResolveAddress(address string) (*net.TCPAddr, error) {
	host, port, err := splitAddress(address)
	if err != nil {
		return nil, err
	}
	addr, err := net.ResolveTCPAddr("tcp", net.JoinHostPort(host, port))
	if err != nil {
		return nil, fmt.Errorf("cannot resolve the host %q; give an IP address, such as %s", host, loopbackHost)
	}
	return addr, nil
}

// ValidateAddress returns the errors of [Listen] that need no bind and no DNS query.
// So it does not apply policy to a host name.
func ValidateAddress(flagName, address string, policy ExposurePolicy) error {
	host, _, err := splitAddress(address)
	if ip, parseErr := netip.ParseAddr(host); err == nil && (host == "" || parseErr == nil) {
		err = policy.CheckAddress(&net.TCPAddr{IP: ip.AsSlice()})
	}
	if err != nil {
		return fmt.Errorf("%s %q: %w", flagName, address, err)
	}
	return nil
}

func splitAddress(address string) (host, port string, err error) {
	address = strings.TrimSuffix(strings.TrimPrefix(strings.TrimSpace(address), "http://"), "/")
	if !strings.Contains(address, ":") {
		address = loopbackHost + ":" + address
	}
	host, port, splitErr := net.SplitHostPort(address)
	if _, err := strconv.ParseUint(port, 10, 16); cmp.Or(splitErr, err) != nil {
		return "", "", errors.New("write HOST:PORT with a port up to 65535, such as " + DefaultAddress)
	}
	return host, port, nil
}

// FormatLocalURL returns the URL at which clients on this host reach addr. An
// unspecified address maps to 127.0.0.1, since a listener on [::] accepts IPv4 too.
func FormatLocalURL(addr *net.TCPAddr) string {
	host := addr.String()
	if addr.IP == nil || addr.IP.IsUnspecified() {
		host = net.JoinHostPort(loopbackHost, strconv.Itoa(addr.Port))
	}
	return (&url.URL{Scheme: "http", Host: host}).String()
}
