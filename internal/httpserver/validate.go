package httpserver

import (
	"net"
	"strconv"
)

// Validate returns the error of [NewGroup], which opens no listener.
func (c Config) Validate() error {
	c.Registry = nil
	group, err := NewGroup(c)
	if err == nil {
		group.Close()
	}
	return err
}

// AreConflicting reports whether two valid addresses cannot both be bound. It resolves no host name.
func AreConflicting(firstAddress, secondAddress string) bool {
	parseAddress := func(address string) (host string, port int, isUnspecified bool) {
		host, portText, _ := splitAddress(address)
		port, _ = strconv.Atoi(portText)
		return host, port, host == "" || net.ParseIP(host).IsUnspecified()
	}
	firstHost, firstPort, isFirstUnspecified := parseAddress(firstAddress)
	secondHost, secondPort, isSecondUnspecified := parseAddress(secondAddress)
	return firstPort != 0 && firstPort == secondPort && (firstHost == secondHost || isFirstUnspecified || isSecondUnspecified)
}
