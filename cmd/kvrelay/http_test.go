package main

import (
	"bytes"
	"encoding/json/v2"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// An httpResponse has status 0, and the error as its body, if the request failed.
type httpResponse struct {
	status int
	header http.Header
	body   string
}

// sendRequest sends a POST, or a GET if body is nil. headers alternates names and values. It is safe to call from any goroutine.
func sendRequest(t *testing.T, process *testenv.Process, url string, body jsonObject, headers ...string) httpResponse {
	if body == nil {
		return sendMethodRequest(t, process, http.MethodGet, url, nil, headers...)
	}
	return sendMethodRequest(t, process, http.MethodPost, url, body, headers...)
}

func sendMethodRequest(t *testing.T, process *testenv.Process, method, url string, body jsonObject, headers ...string) httpResponse {
	var data []byte
	if body != nil {
		data, _ = json.Marshal(body, json.Deterministic(true)) // The order of a schema's properties affects the output.
	}
	req, _ := http.NewRequestWithContext(t.Context(), method, url, bytes.NewReader(data))
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := process.Client.Do(req)
	if err != nil {
		return httpResponse{body: err.Error()}
	}
	defer resp.Body.Close()
	if data, err = io.ReadAll(resp.Body); err != nil {
		return httpResponse{body: err.Error()}
	}
	return httpResponse{resp.StatusCode, resp.Header, string(data)}
}

func (r httpResponse) assertStatus(t *testing.T, expectedStatus int) httpResponse {
	t.Helper()
	if isRetryable := expectedStatus == 429 || expectedStatus == 503; r.status != expectedStatus || isRetryable != (r.header.Get("Retry-After") != "") {
		t.Fatalf("actual status %d with Retry-After %q, expected %d: %.300s", r.status, r.header.Get("Retry-After"), expectedStatus, r.body)
	}
	return r
}

// postCompletion sends body to /v1/completions with key as the Bearer token.
func postCompletion(t *testing.T, process *testenv.Process, key string, body jsonObject, headers ...string) httpResponse {
	return sendRequest(t, process, process.URL+"/v1/completions", body, append([]string{"Authorization", "Bearer " + key}, headers...)...)
}

// postJSON returns the status, and a JSON array that holds the response body or the events of its stream.
func postJSON(t *testing.T, process *testenv.Process, path string, body jsonObject) (int, gjson.Result) {
	t.Helper()
	response := sendRequest(t, process, process.URL+path, body, "Authorization", "Bearer "+process.Key)
	if response.status == 0 {
		t.Fatal(response.body)
	}
	var objects []string
	for line := range strings.Lines(response.body) {
		if line = strings.TrimPrefix(line, "data: "); strings.HasPrefix(line, "{") {
			objects = append(objects, line)
		}
	}
	return response.status, gjson.Parse("[" + strings.Join(objects, ",") + "]")
}

// concatenateValues joins the values at paths in each element of array.
func concatenateValues(array gjson.Result, paths ...string) string {
	var builder strings.Builder
	for _, item := range array.Array() {
		for _, path := range paths {
			builder.WriteString(item.Get(path).String())
		}
	}
	return builder.String()
}

func fetchMetrics(t *testing.T, process *testenv.Process) string {
	t.Helper()
	return sendRequest(t, process, process.AdminURL+"/metrics", nil).assertStatus(t, http.StatusOK).body
}
