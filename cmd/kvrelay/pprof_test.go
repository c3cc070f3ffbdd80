package main

import (
	"compress/gzip"
	"io"
	"net/http"
	"runtime/pprof"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestProfilesRequireKeyAndOmitCommandLine(t *testing.T) {
	t.Parallel()
	const key, gzipMagic = "s3cret-key", "\x1f\x8b"
	// The expected content of each endpoint, after decompression.
	expectedByPath := map[string]string{"": "goroutine", "profile?seconds=1": "nanoseconds", "trace?seconds=0.05": " trace", "symbol": "num_symbols", "goroutine?debug=2": "main.main"}
	for _, profile := range pprof.Profiles() {
		expectedByPath[profile.Name()] = "count"
	}
	for _, process := range []*testenv.Process{
		startTinyServe(t, "--admin-key", key, "--api-key", "s3cret-api"),
		startWorker(t, testenv.CreateTinyModel(t, "llama"), "--worker-secret", key).WaitForReady(),
	} {
		baseURL := process.AdminURL + "/debug/pprof/"
		for path, expected := range expectedByPath {
			sendRequest(t, process, baseURL+path, nil).assertStatus(t, http.StatusUnauthorized)
			sendRequest(t, process, baseURL+path, nil, "Authorization", "Bearer s3cret-api").assertStatus(t, http.StatusUnauthorized)
			body := sendRequest(t, process, baseURL+path, nil, "Authorization", "Bearer "+key).assertStatus(t, http.StatusOK).body
			if strings.HasPrefix(body, gzipMagic) {
				body = decompressGzip(t, body)
			}
			if !strings.Contains(body, expected) || strings.Contains(body, "s3cret") {
				t.Errorf("%s: %q does not contain %q, or contains a key", process, path, expected)
			}
		}
		if body := sendRequest(t, process, baseURL+"cmdline", nil, "Authorization", "Bearer "+key).assertStatus(t, http.StatusNotFound).body; strings.Contains(body, "s3cret") {
			t.Errorf("%s: cmdline contains a key", process)
		}
	}
}

func decompressGzip(t *testing.T, compressed string) string {
	t.Helper()
	reader, err := gzip.NewReader(strings.NewReader(compressed))
	if err != nil {
		t.Fatal(err)
	}
	data, err := io.ReadAll(reader)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestProfilesAreServedOnlyToAdminListenerCallers(t *testing.T) {
	t.Parallel()
	serve := startTinyServe(t)
	const path = "/debug/pprof/heap"
	sendRequest(t, serve, serve.AdminURL+path, nil).assertStatus(t, http.StatusOK)
	sendRequest(t, serve, serve.AdminURL+path, nil, "Host", "rebound.example").assertStatus(t, http.StatusForbidden)
	sendRequest(t, serve, serve.AdminURL+path, nil, "Origin", "https://other.example").assertStatus(t, http.StatusForbidden)
	sendRequest(t, serve, serve.URL+path, nil).assertStatus(t, http.StatusNotFound)
}
