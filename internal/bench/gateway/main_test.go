package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"kvrelay/internal/testenv"
)

func newTestOptions(t *testing.T, benchmarkName string) *options {
	if runtime.GOOS != "linux" {
		t.Skip("the benchmark requires /proc")
	}
	return &options{
		BenchmarkName: benchmarkName, Model: testenv.DownloadDefaultModel(t), FirstPort: testenv.FindFreePort(t),
		EngineCount: 1, StepInterval: time.Millisecond, StreamCount: 3, TokenCount: 4, RequestCount: 3, RoundCount: 1,
	}
}

func TestBenchmarksRunAgainstEveryGatewayMode(t *testing.T) {
	for benchmarkName, gatewayArgs := range map[string][]string{
		"cpu":     {"--engine", "vllm", "--mode", "tokens"},
		"latency": {"--engine", "vllm", "--mode", "passthrough"},
		"memory":  {"--engine", "native"},
	} {
		opts, output := newTestOptions(t, benchmarkName), new(strings.Builder)
		gateway := testenv.StartKvrelay(t, "gateway", append(gatewayArgs, "--model", opts.Model, "--worker", fmt.Sprint(opts.FirstPort))...)
		opts.Gateways = []string{fmt.Sprintf("kvrelay=%s,%d", gateway.URL, gateway.PID())}
		if err := opts.runBenchmark(t.Context(), output); err != nil || !strings.Contains(output.String(), "kvrelay") {
			t.Errorf("%s: actual error %v, expected nil and the gateway's name in the output:\n%s", benchmarkName, err, output)
		}
	}
}

func TestRunFailsIfGatewayDropsTokens(t *testing.T) {
	fakeGateway := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "data: {\"content\":%q}\n\n", outputText)
	}))
	defer fakeGateway.Close()
	opts := newTestOptions(t, "cpu")
	opts.Gateways = []string{fmt.Sprintf("fake=%s,%d", fakeGateway.URL, os.Getpid())}
	if err := opts.runBenchmark(t.Context(), new(strings.Builder)); err == nil || !strings.Contains(err.Error(), "received 1 tokens, expected 4") {
		t.Errorf("actual error %v, expected a token count mismatch", err)
	}
}
