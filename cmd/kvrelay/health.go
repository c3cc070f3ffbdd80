package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"time"

	"kvrelay/internal/httpserver"
)

type healthCmd struct {
	Listen  string        `name:"listen" default:"${listen}" help:"Address that the kvrelay to probe listens on."`
	Ready   bool          `name:"ready" help:"Probe readiness (/ready) instead of liveness (/health)."`
	TLSCert string        `name:"tls-cert" placeholder:"FILE" help:"If set, as it is for a kvrelay that serves TLS, probe over TLS."`
	Timeout time.Duration `name:"health-timeout" default:"3s" help:"Timeout of the probe."`
}

// Run prints nothing if the response is 200 OK.
func (c *healthCmd) Run(ctx context.Context) error {
	url, err := resolveLocalURL("--listen", c.Listen, c.TLSCert != "")
	if err != nil {
		return err
	}
	if c.Ready {
		url += "/ready"
	} else {
		url += "/health"
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	// Unlike the default transport, this one ignores HTTP_PROXY. Verification is skipped
	// because the certificate does not name a local address and the probe sends no secret.
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}
	client := http.Client{Timeout: c.Timeout, Transport: transport}
	resp, err := client.Do(req)
	if err != nil {
		return fmt.Errorf("no response from %s (%w); check that kvrelay is running with this --listen", url, errors.Unwrap(err))
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s returned %s", url, resp.Status)
	}
	return nil
}

// resolveLocalURL returns the base URL of the server that listens on this host at address, the value of flagName.
func resolveLocalURL(flagName, address string, usesTLS bool) (string, error) {
	addr, err := httpserver.ResolveAddress(address)
	if err != nil {
		return "", fmt.Errorf("%s %q: %w", flagName, address, err)
	}
	if usesTLS {
		return httpserver.ToHTTPS(httpserver.FormatLocalURL(addr)), nil
	}
	return httpserver.FormatLocalURL(addr), nil
}
