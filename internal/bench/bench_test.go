package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/tidwall/gjson"
)

const finishChunk = `{"choices":[{"delta":{},"finish_reason":"length"}]}`

func connectFakeServer(t *testing.T, extraBody string, handler http.HandlerFunc) *Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := Connect(t.Context(), ClientConfig{URL: server.URL, APIKey: "s3cret", Model: "m", ExtraBody: extraBody})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

func formatEvents(chunks ...string) string {
	return "data: " + strings.Join(chunks, "\n\ndata: ") + "\n\n"
}

func formatDelta(delta string) string { return `{"choices":[{"delta":` + delta + `}]}` }

func TestStreamCountsTokensFromUsageAndTimesOnlyChunksWithOutput(t *testing.T) {
	role, text := formatDelta(`{"role":"assistant","content":""}`), formatDelta(`{"content":"a b c"}`)
	for name, test := range map[string]struct {
		chunks                                 []string
		expectedChunkCount, expectedTokenCount int
	}{
		"several tokens per chunk": {[]string{role, text, text, finishChunk, `{"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":6}}`, "[DONE]"}, 2, 6},
		"reasoning and tool calls": {[]string{
			role, formatDelta(`{"reasoning_content":"a","content":null}`), formatDelta(`{"reasoning":"a"}`), formatDelta(`{"tool_calls":[]}`),
			formatDelta(`{"tool_calls":[{"index":0}]}`), finishChunk, `{"usage":{"prompt_tokens":5,"completion_tokens":9,"total_tokens":14}}`,
		}, 3, 9},
		"reasoning only in the total": {[]string{text, finishChunk, `{"usage":{"prompt_tokens":5,"completion_tokens":3,"total_tokens":20}}`}, 1, 15},
		"cumulative usage": {[]string{
			`{"choices":[{"text":"a"}],"usage":{"completion_tokens":1},"error":null}`, `{"choices":[{"text":"b","finish_reason":"stop"}],"usage":{"completion_tokens":4}}`, `{"usage":null}`,
		}, 2, 4},
		"no usage": {[]string{role, text, text, text, finishChunk}, 3, 3},
		"no text":  {[]string{role, finishChunk, `{"usage":{"completion_tokens":2}}`}, 1, 2},
	} {
		client := connectFakeServer(t, "", func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, ": keep-alive\n\n", formatEvents(test.chunks...))
		})
		stream, err := client.StreamRequest(t.Context(), PathChat, nil, nil)
		if err != nil || len(stream.ChunkTimes) != test.expectedChunkCount || stream.OutputTokenCount != test.expectedTokenCount {
			t.Errorf("%s: actual %+v and error %v, expected %d chunks and %d tokens", name, stream, err, test.expectedChunkCount, test.expectedTokenCount)
		}
	}
}

func TestReportDividesDecodeTimeByTokensAndNotByChunks(t *testing.T) {
	var results resultSet
	toTime := time.UnixMilli
	results.addStream(&Stream{
		StartTime: toTime(0), ChunkTimes: []time.Time{toTime(100), toTime(120), toTime(200)}, FinishTime: toTime(200), PromptTokenCount: 30, OutputTokenCount: 11, HasUsage: true,
	})
	results.addStream(&Stream{StartTime: toTime(50), ChunkTimes: []time.Time{toTime(350)}, FinishTime: toTime(350), PromptTokenCount: 10, OutputTokenCount: 5, HasUsage: true})
	expected := &Report{
		Concurrency: 2, Seconds: 2, SuccessCount: 2, PromptTokenCount: 40, OutputTokenCount: 16, RequestRate: 1, PromptTokenRate: 20, OutputTokenRate: 8,
		TimeToFirstToken: &Distribution{200, 300, 300, 300, 300}, InterTokenLatency: &Distribution{10, 10, 10, 10, 10},
		ChunkGap: &Distribution{50, 80, 80, 80, 80}, RequestDuration: &Distribution{250, 300, 300, 300, 300},
		Notes: []string{"the server generated 16 of 22 requested tokens: it may ignore ignore_eos, or its context is too short"},
	}
	if diff := cmp.Diff(expected, results.buildReport(Config{Concurrency: 2, OutputTokenCount: 11}, 2*time.Second)); diff != "" {
		t.Error(diff)
	}
}

func TestRunCountsErrorsByCause(t *testing.T) {
	writeError := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, body, status) }
	}
	succeed, rateLimit := writeError(200, formatEvents(finishChunk)), writeError(429, `{"error":{"code":"rate_limit_exceeded","message":"key s3cret\nis limited"}}`)
	handlers := []http.HandlerFunc{
		succeed, succeed, // the warm-up
		writeError(502, "<html>"), rateLimit, succeed, rateLimit,
		writeError(200, formatEvents(`{"error":{"code":500,"type":"server_error","message":"lost"}}`)),
		writeError(200, formatEvents(formatDelta(`{"content":"a"}`), "[DONE]")),
		writeError(200, `{"choices":[]}`),
		func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	}
	var requestCount atomic.Int64
	client := connectFakeServer(t, "", func(w http.ResponseWriter, r *http.Request) { handlers[requestCount.Add(1)-1](w, r) })
	report, err := Run(t.Context(), client, Config{Path: PathChat, RequestCount: 8, Concurrency: 1, PromptTokenCount: 8, OutputTokenCount: 1, RequestTimeout: time.Minute}, func() {})
	if err != nil {
		t.Fatal(err)
	}
	expected := []ErrorCount{
		{"HTTP 429 rate_limit_exceeded", 2, "key [key] is limited"},
		{"HTTP 502", 1, "Bad Gateway"},
		{"error event server_error", 1, "lost"},
		{"truncated stream", 1, "the stream ended without a finish_reason"},
		{"invalid response", 1, "expected server-sent events, got Content-Type text/plain; charset=utf-8 with none"},
		{"connection failed", 1, "EOF"},
	}
	if diff := cmp.Diff(expected, report.Errors); diff != "" || report.SuccessCount != 1 || report.FailureCount != 7 {
		t.Errorf("%d succeeded and %d failed, expected 1 and 7:\n%s", report.SuccessCount, report.FailureCount, diff)
	}
}

func TestStalledStreamTimesOut(t *testing.T) {
	client := connectFakeServer(t, "", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	_, err := client.streamPrompt(t.Context(), Config{Path: PathChat, RequestTimeout: 20 * time.Millisecond}, 1, 1)
	if requestErr, ok := errors.AsType[*RequestError](err); !ok || requestErr.Cause != causeTimeout {
		t.Errorf("actual error %v, expected a timeout", err)
	}
}

// The fake server counts 20 tokens for the template and 3 for each word.
func TestRunCalibratesPromptsAndKeepsConcurrentStreamsOpen(t *testing.T) {
	const concurrency = 3
	var openStreams sync.WaitGroup
	openStreams.Add(concurrency)
	client := connectFakeServer(t, `{"ignore_eos": null, "seed": 12345678901234567890}`, func(w http.ResponseWriter, r *http.Request) {
		data, _ := io.ReadAll(r.Body)
		body := gjson.ParseBytes(data)
		if body.Get("ignore_eos").Exists() || body.Get("seed").Raw != "12345678901234567890" {
			t.Errorf("actual body %s, expected a seed and no ignore_eos", data)
		}
		if isWarmUp := body.Get("max_tokens").Int() != 7; !isWarmUp {
			openStreams.Done()
			openStreams.Wait()
		}
		fmt.Fprint(w, formatEvents(finishChunk, fmt.Sprintf(`{"usage":{"prompt_tokens":%d,"completion_tokens":7}}`, 20+3*len(strings.Fields(body.Get("prompt").Str)))))
	})
	cfg := Config{Path: PathCompletions, RequestCount: concurrency, Concurrency: concurrency, PromptTokenCount: 320, OutputTokenCount: 7, RequestTimeout: time.Minute}
	if report, err := Run(t.Context(), client, cfg, func() {}); err != nil || report.PromptTokenCount != concurrency*320 {
		t.Errorf("actual %+v and error %v, expected 320 tokens in each prompt", report, err)
	}
}

func TestCancelledRunReportsCompletedRequests(t *testing.T) {
	client := connectFakeServer(t, "", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, formatEvents(finishChunk)) })
	ctx, cancel := context.WithCancel(t.Context())
	report, err := Run(ctx, client, Config{Path: PathChat, RequestCount: 100, Concurrency: 1, PromptTokenCount: 8, OutputTokenCount: 1, RequestTimeout: time.Minute}, cancel)
	if err != nil || report.SuccessCount != 1 || report.FailureCount != 0 {
		t.Errorf("actual %+v and error %v, expected one successful request", report, err)
	}
}

func TestParseBaseURL(t *testing.T) {
	for rawURL, expected := range map[string]string{
		"  localhost:8000  ":                "http://localhost:8000/v1",
		"8080":                              "http://127.0.0.1:8080/v1",
		":8080":                             "http://127.0.0.1:8080/v1",
		"HTTP://[::1]:8000/v1/":             "http://[::1]:8000/v1",
		"https://host/v1/chat/completions/": "https://host/v1",
		"https://host/llm":                  "https://host/llm/v1",
		"https://host/v1beta/openai/":       "https://host/v1beta/openai",
		"ftp://host":                        "",
		"http://user:s3cret@host":           "",
		"http://host?key=s3cret":            "",
		"":                                  "",
	} {
		if actual, err := parseBaseURL(rawURL); actual != expected || (err == nil) != (expected != "") || strings.Contains(fmt.Sprint(err), "s3cret") {
			t.Errorf("%q: actual %q and error %v, expected %q", rawURL, actual, err, expected)
		}
	}
}
