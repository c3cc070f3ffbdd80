package vllm_test

import (
	"bufio"
	"bytes"
	"encoding/json/v2"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/tidwall/gjson"

	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

// newTinyServerConfig runs a two-layer random model on vLLM's GPU runner, in Triton's interpreter. That runner loads logits processors.
func newTinyServerConfig(t *testing.T, flags ...string) serverConfig {
	t.Helper()
	skipWithoutVLLM(t)
	cfg := newServerConfig(t, testenv.CreateTinyModel(t, "llama"), append(flags, "--max-model-len", "512", "--max-num-seqs", "16")...)
	cfg.environment = append(cfg.environment, "TRITON_INTERPRET=1")
	return cfg
}

// postJSON returns the response body, and reports a transport error to t.
func postJSON(t *testing.T, url string, body jsonObject) string {
	req := must(http.NewRequestWithContext(t.Context(), http.MethodPost, url, bytes.NewReader(must(json.Marshal(body, json.Deterministic(true))))))
	req.Header = http.Header{"Authorization": {"Bearer " + vllmKey}, "Content-Type": {"application/json"}}
	req.Close = true
	resp, err := (&http.Client{Timeout: waitTimeout}).Do(req)
	if err != nil {
		t.Error(err)
		return ""
	}
	defer resp.Body.Close()
	responseBody, err := io.ReadAll(resp.Body)
	if err != nil {
		t.Errorf("%v after %s", err, responseBody)
	}
	return string(responseBody)
}

// A streamGate is a proxy that makes a worker's crash interrupt every stream, whatever their speeds. While
// isArmed, it forwards only two thirds of max_tokens, as if the rest were still in the worker's buffers.
type streamGate struct {
	url       string
	isArmed   atomic.Bool
	heldCount atomic.Int64
	released  chan struct{} // closing it aborts the held streams
}

func startStreamGate(t *testing.T, workerURL string) *streamGate {
	gate := &streamGate{released: make(chan struct{})}
	proxy := httputil.NewSingleHostReverseProxy(must(url.Parse(workerURL)))
	proxy.Transport = &http.Transport{DisableKeepAlives: true}
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !gate.isArmed.Load() || r.Header.Get("X-Request-Id") == "" {
			proxy.ServeHTTP(w, r)
			return
		}
		body := must(io.ReadAll(r.Body))
		req := must(http.NewRequestWithContext(r.Context(), r.Method, workerURL+r.URL.Path, bytes.NewReader(body)))
		req.Header = r.Header
		resp, err := proxy.Transport.RoundTrip(req)
		if err != nil {
			t.Error(err)
			return
		}
		defer resp.Body.Close()
		w.Header().Set("Content-Type", resp.Header.Get("Content-Type"))
		remainingTokenCount := gjson.GetBytes(body, "max_tokens").Int() * 2 / 3
		for lines := bufio.NewScanner(resp.Body); remainingTokenCount > 0 && lines.Scan(); {
			fmt.Fprint(w, lines.Text(), "\n\n")
			remainingTokenCount -= gjson.Get(strings.TrimPrefix(lines.Text(), "data: "), "choices.0.token_ids.#").Int()
		}
		_ = http.NewResponseController(w).Flush()
		gate.heldCount.Add(1)
		select {
		case <-gate.released:
		case <-r.Context().Done():
		}
		panic(http.ErrAbortHandler)
	}))
	t.Cleanup(server.Close)
	gate.url = server.URL
	return gate
}

// A failoverCase is a streamed request at temperature 1. Its answer is longer than max_tokens.
type failoverCase struct {
	path string
	body jsonObject
}

func listFailoverCases() map[string]failoverCase {
	schema := jsonObject{
		"type": "object", "required": []string{"tides"}, "additionalProperties": false,
		"properties": jsonObject{"tides": jsonObject{"type": "array", "minItems": 20, "items": jsonObject{"enum": []string{"ebb", "flood", "slack"}}}},
	}
	const prompt = "The harbour was quiet, the tide was low and the boats lay on their sides in the mud. Then a pilot came down the hill and asked for the tides."
	messages := []jsonObject{{"role": "user", "content": prompt}}
	cases := map[string]failoverCase{
		"temperature": {completionsPath, jsonObject{"prompt": prompt, "max_tokens": 18, "ignore_eos": true, "logprobs": 0}},
		"penalty":     {completionsPath, jsonObject{"prompt": prompt, "max_tokens": 18, "ignore_eos": true, "frequency_penalty": 2, "n": 2}},
		"schema": {chatPath, jsonObject{
			"messages": messages, "max_tokens": 24, "response_format": jsonObject{"type": "json_schema", "json_schema": jsonObject{"name": "tides", "schema": schema}},
		}},
		"tool": {chatPath, jsonObject{
			"messages": []jsonObject{{"role": "user", "content": "Tides?"}}, "max_tokens": 72, "tool_choice": "required",
			"tools": []jsonObject{{"type": "function", "function": jsonObject{"name": "f", "strict": true, "parameters": schema}}},
		}},
	}
	for _, testCase := range cases {
		maps.Copy(testCase.body, jsonObject{"model": hub.DefaultModel, "temperature": 1, "seed": 7, "stream": true, "stream_options": jsonObject{"include_usage": true}})
	}
	return cases
}

// streamConcurrently sends every case to every server, and returns the streams by "server/case".
func streamConcurrently(t *testing.T, urls map[string]string) map[string]string {
	var clients sync.WaitGroup
	var mu sync.Mutex
	streams := map[string]string{}
	for serverName, serverURL := range urls {
		for caseName, testCase := range listFailoverCases() {
			clients.Go(func() {
				stream := postJSON(t, serverURL+testCase.path, withRandomSalt(testCase.body))
				mu.Lock()
				defer mu.Unlock()
				streams[serverName+"/"+caseName] = stream
			})
		}
	}
	clients.Wait()
	return streams
}

// assertSameAnswer ignores the values of ids, but not their number.
func assertSameAnswer(t *testing.T, name, actualStream, expectedStream string) {
	t.Helper()
	assemble := func(stream string) []any {
		view := assembleClientView(stream)
		for path, text := range view.Texts {
			if strings.HasSuffix(path, ".id") {
				view.Texts[path] = fmt.Sprint(len(text), " bytes")
			}
		}
		return []any{view.Texts, view.Elements, view.Usage, len(view.Envelopes), strings.Count(stream, "[DONE]")}
	}
	if diff := cmp.Diff(assemble(expectedStream), assemble(actualStream)); diff != "" || !strings.Contains(expectedStream, `"finish_reason":"length"`) {
		t.Errorf("%s (-expected +actual):\n%s\nexpected stream:\n%s", name, diff, expectedStream)
	}
}

// TestRealVLLMFailover kills a decode worker that has streams of both modes.
func TestRealVLLMFailover(t *testing.T) {
	cfg := newTinyServerConfig(t, "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--num-gpu-blocks-override", "64")
	c := startCluster(t, cfg)
	gate, gatewayURLs := startStreamGate(t, c.decode.URL), map[string]string{}
	referenceURLs := map[string]string{"passthrough": c.prefill.URL}
	startGateway := func(args ...string) string {
		gateway := testenv.StartKvrelay(t, "gateway", append(args, "--engine", "vllm", "--model", cfg.model, "--served-model-name", hub.DefaultModel,
			"--worker-secret", vllmKey, "--api-key", vllmKey, "--stall-timeout", "5m")...)
		waitUntil(t, "a worker for each role", func() bool { return gateway.ReadMetric("kvrelay_workers_healthy") == 2 })
		return gateway.URL
	}
	for _, mode := range []string{"tokens", "passthrough"} {
		gatewayURLs[mode] = startGateway(disableHandOffPolicyFlag, "--mode", mode, "--prefill", c.prefill.URL, "--decode", gate.url)
	}
	// In tokens mode the gateway has its own grammars, so the reference is one vLLM request through a gateway.
	referenceURLs["tokens"] = startGateway("--mode", "tokens", "--worker", c.prefill.URL)
	expectedStreams := streamConcurrently(t, referenceURLs)

	gate.isArmed.Store(true)
	var actualStreams map[string]string
	var clients sync.WaitGroup
	clients.Go(func() { actualStreams = streamConcurrently(t, gatewayURLs) })
	defer clients.Wait()
	// In tokens mode each of two choices is a request.
	waitUntil(t, "every stream to be interrupted", func() bool { return gate.heldCount.Load() == int64(len(expectedStreams))+1 || t.Failed() })
	if err := c.decode.signalProcessGroup("KILL"); err != nil {
		t.Error(err)
	}
	c.decode.Wait()
	gate.isArmed.Store(false)
	close(gate.released)
	clients.Wait()

	for name, stream := range actualStreams {
		assertSameAnswer(t, name, stream, expectedStreams[name])
		metadata := gjson.Get(strings.TrimPrefix(stream[max(0, strings.LastIndex(stream, "data: {")):], "data: "), "kvrelay")
		t.Logf("%s: %s %q", name, metadata, assembleClientView(stream).Texts)
		if metadata.Get("failovers").Int() == 0 || metadata.Get("prefill").Str != "prefill-0" || metadata.Get("decode").Str != "prefill-0" {
			t.Errorf("%s: actual metadata %s, expected a prefill stage and a failover to its worker", name, metadata)
		}
	}
	t.Run("forced prefix", func(t *testing.T) {
		initialCount := c.prefill.ReadMetric("vllm:num_preemptions_total")
		assertPrefixesAreForced(t, c.prefill)
		if c.prefill.ReadMetric("vllm:num_preemptions_total") == initialCount {
			t.Error("no request was preempted")
		}
	})
}

// TestRealVLLMForcedPrefixWithSpeculativeDecoding also covers a worker that has the package but no connector.
func TestRealVLLMForcedPrefixWithSpeculativeDecoding(t *testing.T) {
	server := startServer(t, "worker", newTinyServerConfig(t, "--speculative-config", `{"method":"ngram_gpu","num_speculative_tokens":3,"prompt_lookup_max":2}`))
	server.waitForReady(t)
	report := gjson.Parse(postJSON(t, server.URL+reportPath, nil))
	if len(report.Get("weights").Str) != 64 || !report.Get("forced_prefix").Bool() || report.Get("namespace").Raw != "null" {
		t.Errorf("actual report %s, expected a digest, forced_prefix and no namespace", report)
	}
	assertPrefixesAreForced(t, server)
	if server.ReadMetric("vllm:spec_decode_num_accepted_tokens_total") == 0 {
		t.Error("no draft token was accepted")
	}
}

func TestRealVLLMExitsIfReportPluginIsExcluded(t *testing.T) {
	cfg := newTinyServerConfig(t)
	cfg.environment = append(cfg.environment, "VLLM_PLUGINS=other")
	server := startServer(t, "worker", cfg)
	waitUntil(t, "vLLM to exit or start", func() bool { return server.HasExited() || server.GetHTTPStatus("/health") == http.StatusOK })
	if !server.HasExited() || !strings.Contains(server.ReadLog(), "kvrelay in VLLM_PLUGINS") {
		t.Errorf("vLLM has exited: %v; expected an exit with an error that names VLLM_PLUGINS", server.HasExited())
	}
}

// assertPrefixesAreForced forces tokens that the model would not sample, in concurrent requests that outgrow 64 pages.
// A replay of the model's own tokens would not show whether they are forced.
func assertPrefixesAreForced(t *testing.T, server *vllmServer) {
	const requestCount, promptLen, prefixLen = 5, 12*blockSize - 12, 20
	var clients sync.WaitGroup
	for index := range requestCount {
		clients.Go(func() {
			prompt, prefix := make([]int32, promptLen), make([]int32, prefixLen)
			for i := range prefix {
				prefix[i] = int32(100 + 10*index + i%7) // The repetition produces draft tokens.
			}
			response := postJSON(t, server.URL+completionsPath, withRandomSalt(jsonObject{
				"prompt": prompt, "max_tokens": prefixLen + 2, "seed": index, "ignore_eos": true, "return_token_ids": true,
				"vllm_xargs": jsonObject{fmt.Sprint("kvrelay_forced_prefix:", index): prefix},
			}))
			if actual := gjson.Get(response, "choices.0.token_ids").Raw; !strings.HasPrefix(actual, strings.TrimSuffix(formatIDs(prefix), "]")+",") {
				t.Errorf("request %d: actual token ids %s, expected the prefix %v and two more", index, actual, prefix)
			}
		})
	}
	for _, invalidPrefix := range []any{[]int{330}, []int{-1}, []float64{1.5}, "1"} { // The vocabulary has 330 tokens.
		response := postJSON(t, server.URL+completionsPath, jsonObject{"prompt": "a", "seed": 1, "vllm_xargs": jsonObject{"kvrelay_forced_prefix:1": invalidPrefix}})
		if !strings.Contains(gjson.Get(response, "error.message").Str, "token ids from 0 to 329") {
			t.Errorf("prefix %v: actual response %s, expected an error", invalidPrefix, response)
		}
	}
	clients.Wait()
}
