package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"
)

// startFakeServer starts a server that always reports 8 prompt tokens and 2 completion tokens. It returns NAME=URL.
func startFakeServer(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v1/models" {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprint(w, `{"data": [{"id": "m"}]}`)
			return
		}
		fmt.Fprint(w, strings.Repeat("data: {\"choices\": [{\"text\": \"a\", \"delta\": {\"content\": \"a\"}}]}\n\n", 2))
		fmt.Fprint(w, "data: {\"choices\": [{\"finish_reason\": \"length\"}], \"usage\": {\"prompt_tokens\": 8, \"completion_tokens\": 2}}\n\ndata: [DONE]\n\n")
	}))
	t.Cleanup(server.Close)
	return "fake=" + server.URL + "/"
}

func TestRunFailsIfUsageDiffersFromRequestedTokenCounts(t *testing.T) {
	opts := options{Servers: []string{startFakeServer(t)}, PromptTokenCount: 8, OutputTokenCount: 2, StreamCount: 2, RoundCount: 1, VocabSize: 300, ExtraBody: "{}"}
	var output strings.Builder
	if err := opts.runBenchmark(t.Context(), &output); err != nil || !strings.Contains(output.String(), "decode, tokens/s") {
		t.Errorf("actual error %v, expected nil and a decode rate in the output:\n%s", err, &output)
	}
	opts.OutputTokenCount = 3
	if err := opts.runBenchmark(t.Context(), &output); err == nil || !strings.Contains(err.Error(), "2 completion tokens in") {
		t.Errorf("actual error %v, expected a token count mismatch", err)
	}
}

func TestChatBenchmarkPrintsRowPerKindAndTemperature(t *testing.T) {
	opts := options{Servers: []string{startFakeServer(t)}, IsChat: true, ChatKind: "editing", PromptTokenCount: 1, OutputTokenCount: 2, StreamCount: 1, RoundCount: 1, VocabSize: 300, ExtraBody: "{}"}
	var output strings.Builder
	if err := opts.runBenchmark(t.Context(), &output); err != nil || strings.Count(output.String(), "\n") != 4 || !strings.Contains(output.String(), "editing code, temperature 0.7") {
		t.Errorf("actual error %v, expected nil and 4 rows:\n%s", err, &output)
	}
}

func TestReportPrintsMediansRangesAndSpeedups(t *testing.T) {
	buildTimings := func(durationsInSeconds ...time.Duration) (timings []roundTiming) {
		for _, seconds := range durationsInSeconds {
			timings = append(timings, roundTiming{maxTimeToFirstToken: seconds * time.Second})
		}
		return timings
	}
	opts, output := options{PromptTokenCount: 100, OutputTokenCount: 1, StreamCount: 1}, new(strings.Builder)
	if err := opts.printReport(output, []*target{{name: "a"}, {name: "b"}}, [][]roundTiming{buildTimings(10, 1, 2), buildTimings(5, 4, 20)}); err != nil {
		t.Fatal(err)
	}
	expected := "first token, ms a 2000.0 (1000.0-10000.0) b 5000.0 (4000.0-20000.0) 2.50x\n" +
		"prefill, tokens/s a 50.0 (10.0-100.0) b 20.0 (5.0-25.0) 2.50x\n"
	if actual := regexp.MustCompile(" +").ReplaceAllString(output.String(), " "); actual != expected {
		t.Errorf("actual:\n%s\nexpected:\n%s", actual, expected)
	}
}
