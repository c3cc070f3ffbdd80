package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func startFakeServer(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func TestHealthProbesLivenessOrReadiness(t *testing.T) {
	server := startFakeServer(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/health" {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	t.Setenv("KVRELAY_LISTEN", strings.Replace(server.Listener.Addr().String(), "127.0.0.1", "0.0.0.0", 1))

	if status, stdout, stderr := runInProcess(t.Context(), "health"); status != 0 || stdout+stderr != "" {
		t.Errorf("status %d, output %q", status, stdout+stderr)
	}
	expected := "kvrelay: " + server.URL + "/ready returned 503 Service Unavailable\n"
	if status, _, stderr := runInProcess(t.Context(), "health", "--ready"); status != 1 || stderr != expected {
		t.Errorf("status %d, stderr %q", status, stderr)
	}
}

func TestHealthTimesOutOnUnresponsiveServer(t *testing.T) {
	server := startFakeServer(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	status, _, stderr := runInProcess(t.Context(), "health", "--listen", server.URL, "--health-timeout=50ms")
	if status != 1 || !strings.Contains(stderr, "no response from "+server.URL) {
		t.Errorf("status %d, stderr %q", status, stderr)
	}
}
