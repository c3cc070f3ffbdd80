package main

import (
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

func TestBenchCountsWhatTheServerCounts(t *testing.T) {
	server := testenv.StartKvrelay(t, "serve", "--model", testenv.CreateTinyModel(t, "llama"), "--served-model-name", "m", "--threads", "1", "--api-key", "s3cret").WaitForReady()
	t.Setenv("KVRELAY_API_KEY", "s3cret")
	t.Setenv("KVRELAY_MODEL", "a-hub-id")
	if status, _, stderr := runInProcess(t.Context(), "bench", server.URL); status != 1 || !strings.Contains(stderr, "HTTP 401") {
		t.Errorf("actual status %d and %q, expected 401, because the gateway's variable must not be sent", status, stderr)
	}

	status, stdout, stderr := runInProcess(t.Context(), "bench", server.URL, "--api-key", "s3cret", "--json", "--concurrency", "2", "--requests", "5", "--output-tokens", "12")
	report := gjson.Parse(stdout)
	if status != 0 || report.Get("model").Str != "m" || report.Get("succeeded").Int() != 5 || report.Get("output_tokens").Int() != 5*12 {
		t.Fatalf("actual status %d, expected 5 answers of 12 tokens from m:\n%s%s", status, stdout, stderr)
	}
	const warmUpTokenCount = 2 * 2
	server.WaitForMetric(`kvrelay_tokens_total{kind="completion",model="m"}`, 5*12+warmUpTokenCount)
	if actual := report.Get("prompt_tokens").Float() / 5; actual < 0.8*256 || actual > 1.2*256 {
		t.Errorf("actual mean of %v prompt tokens, expected about 256", actual)
	}
}
