package main

import (
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"kvrelay/internal/testenv"
)

func TestWorkerFailurePreservesOutput(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 2, 2)
	restartWorker := func(worker *testenv.Process) {
		worker.Kill()
		worker.Start()
	}
	for i, fault := range []struct {
		name, role  string
		tokenCount  int
		temperature float64
		inject      func(*testenv.Process)
	}{
		{"kill -9 of a decode worker", "decode", 30, 0, restartWorker},
		{"kill -9 of a decode worker at temperature 1", "decode", 30, 1, restartWorker},
		{"kill -9 of a prefill worker", "prefill", 0, 1, restartWorker},
		{"SIGTERM", "decode", 30, 1, func(worker *testenv.Process) {
			// The stream is held, so the worker exits only if the gateway migrates the stream.
			if worker.Signal("TERM"); worker.Wait() != 0 || !strings.Contains(cluster.gateway.ReadLog(), "a worker is draining") {
				t.Error("the worker's exit status is not 0, or the gateway did not log the drain")
			}
			worker.Start()
		}},
		{"SIGSTOP", "decode", 30, 1, func(worker *testenv.Process) {
			worker.Signal("STOP")
			cluster.waitForHealthyWorkers("decode", 1)
			worker.Signal("CONT")
		}},
	} {
		t.Log(fault.name)
		body := buildLongRequest(400, fault.temperature)
		expected := streamCompletion(t, newSDKClient(cluster.gateway), body.withRandomCacheSalt())
		actual := cluster.streamWithFault(t, fault.role, fault.tokenCount, body.withRandomCacheSalt(), fault.inject)
		actual.assertEqual(t, expected)
		if failoverTotal := cluster.gateway.ReadMetric("kvrelay_failovers_total"); actual.metadata.Failovers < 1 || failoverTotal < float64(i+1) {
			t.Errorf("actual metadata %+v and kvrelay_failovers_total %v, expected a failover in both", actual.metadata, failoverTotal)
		}
		cluster.waitForHealthyWorkers(fault.role, 2)
	}
	cluster.gateway.WaitForMetric("kvrelay_worker_load", 0)
	for _, worker := range cluster.workers {
		worker.WaitForMetric("kvrelay_kv_pages_in_use", 0)
	}
}

func TestStreamFailsWhenNoWorkerRemains(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 1, 1)
	actual := cluster.streamWithFault(t, "decode", 30, buildLongRequest(400, 0), func(worker *testenv.Process) {
		cluster.workers["prefill-0"].Kill()
		worker.Kill()
	})
	if actual.err == nil || !strings.Contains(actual.err.Error(), "no_worker") || strings.Contains(actual.err.Error(), "127.0.0.1") || len(actual.logprobs) > 31 {
		t.Errorf("after %d tokens: %v", len(actual.logprobs), actual.err)
	}
	if status, body := postJSON(t, cluster.gateway, "/v1/completions", buildLongRequest(1, 0)); status != http.StatusServiceUnavailable {
		t.Errorf("new request: actual %d %s, expected 503", status, body)
	}
	if healthStatus, readyStatus := cluster.gateway.GetHTTPStatus("/health"), cluster.gateway.GetHTTPStatus("/ready"); healthStatus != http.StatusOK || readyStatus != http.StatusServiceUnavailable {
		t.Errorf("/health is %d and /ready %d", healthStatus, readyStatus)
	}
}

// The tokenizer has a token for each byte, so failovers also occur inside UTF-8 sequences.
func TestFailoverAfterEveryTokenPreservesOutput(t *testing.T) {
	t.Parallel()
	model, proxy := testenv.CreateTinyModel(t, "llama"), &tokenFaultProxy{}
	worker, args := startWorker(t, model), []string{"--model", model}
	const proxyCount = 6 // so that another connection is usually established when one is closed
	for range proxyCount {
		args = append(args, "--worker", proxy.startListener(t, worker))
	}
	gateway := testenv.StartKvrelay(t, "gateway", args...)
	streamText := func(path string, body jsonObject, shouldDisconnect bool) (text string, tokenCount, failoverCount int64) {
		gateway.WaitForMetric(`kvrelay_workers_healthy{role="decode"}`, proxyCount)
		proxy.setDisconnectAfterToken(shouldDisconnect)
		_, chunks := postJSON(t, gateway, path, body.withFields(jsonObject{"stream": true, "stream_options": jsonObject{"include_usage": true}, "seed": 1, "max_tokens": 200}))
		lastChunk := chunks.Get("@reverse.0")
		return concatenateValues(chunks, "choices.0.text", "choices.0.delta.content", "choices.0.delta.tool_calls.0.function.name",
				"choices.0.delta.tool_calls.0.function.arguments", "choices.0.finish_reason"),
			lastChunk.Get("usage.completion_tokens").Int(), lastChunk.Get("kvrelay.failovers").Int()
	}

	biasedBody := jsonObject{"prompt": "abc", "logit_bias": jsonObject{"120": 100, "121": 100, "122": 100}} // x, y and z
	unstoppedText, _, _ := streamText("/v1/completions", biasedBody, false)
	stopString := unstoppedText[10:16]
	textBeforeStop, _, _ := strings.Cut(unstoppedText, stopString)
	schema := jsonObject{
		"type": "object", "required": []string{"to", "n"}, "additionalProperties": false,
		"properties": jsonObject{"to": jsonObject{"const": "é世🎉"}, "n": jsonObject{"type": "integer", "minimum": 100, "maximum": 999}},
	}
	chatBody := jsonObject{"messages": []jsonObject{{"role": "user", "content": "Go."}}}
	for name, testCase := range map[string]struct {
		path      string
		body      jsonObject
		substring string
	}{
		"a stop string": {"/v1/completions", biasedBody.withFields(jsonObject{"stop": stopString}), textBeforeStop + "stop"},
		"a schema": {"/v1/chat/completions", chatBody.withFields(jsonObject{
			"response_format": jsonObject{"type": "json_schema", "json_schema": jsonObject{"name": "s", "schema": schema}},
		}), `"é世🎉"`},
		"a tool call": {"/v1/chat/completions", chatBody.withFields(jsonObject{
			"tools":       []jsonObject{{"type": "function", "function": jsonObject{"name": "send", "strict": true, "parameters": schema}}},
			"tool_choice": "required", "parallel_tool_calls": false,
		}), "}tool_calls"},
	} {
		expected, tokenCount, _ := streamText(testCase.path, testCase.body, false)
		actual, actualTokenCount, failoverCount := streamText(testCase.path, testCase.body, true)
		if actual != expected || !strings.Contains(expected, testCase.substring) || actualTokenCount != tokenCount || failoverCount < tokenCount-1 {
			t.Errorf("%s: actual %q in %d tokens with %d failovers, expected %q in %d tokens, containing %q", name, actual, actualTokenCount, failoverCount, expected, tokenCount, testCase.substring)
		}
	}
}

func TestRollingWeightUpdateNeitherFailsNorMixesResponses(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 1, 2)
	body := buildLongRequest(40, 1).withFields(jsonObject{"n": 2})
	requestChoices := func() string {
		status, response := postJSON(t, cluster.gateway, "/v1/completions", body.withRandomCacheSalt())
		if status != http.StatusOK {
			t.Errorf("%d %s", status, response)
		}
		return response.Get("0.choices").Raw
	}
	seenResponses, shouldStop := sync.Map{}, atomic.Bool{}
	var clients sync.WaitGroup
	defer clients.Wait()
	defer shouldStop.Store(true)
	oldChoices := requestChoices()
	for range 2 {
		clients.Go(func() {
			for !shouldStop.Load() {
				seenResponses.Store(requestChoices(), nil)
			}
		})
	}

	newModel := testenv.CreateTinyModel(t, "qwen2")
	for _, name := range []string{"decode-0", "prefill-0", "decode-1"} {
		worker := cluster.workers[name]
		worker.Signal("TERM")
		worker.Wait()
		worker.Args = append(worker.Args, "--model", newModel)
		worker.Start()
		worker.WaitForReady()
		cluster.waitForHealthyWorkers("prefill", 1)
		cluster.waitForHealthyWorkers("decode", 2)
	}
	shouldStop.Store(true)
	clients.Wait()
	newChoices := requestChoices()
	for response := range seenResponses.Range {
		if response != oldChoices && response != newChoices {
			t.Errorf("a response matches neither model: %.200s", response)
		}
	}
	if _, hasOldChoices := seenResponses.Load(oldChoices); !hasOldChoices || oldChoices == newChoices {
		t.Error("the requests did not overlap the weight update")
	}
}
