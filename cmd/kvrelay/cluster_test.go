package main

import (
	"cmp"
	"crypto/rand"
	"encoding/json/v2"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"

	"kvrelay/internal/testenv"
)

// A testCluster holds real processes: a gateway, its workers and Redis.
type testCluster struct {
	t       *testing.T
	redis   *testenv.RedisServer
	gateway *testenv.Process
	workers map[string]*testenv.Process // by the name that the gateway assigns
	proxies map[string]*tokenFaultProxy // by the role of the workers behind it
}

// startCluster serves a tiny model as "m", and returns when all workers are healthy.
func startCluster(t *testing.T, prefillCount, decodeCount int, gatewayArgs ...string) *testCluster {
	t.Helper()
	model := testenv.CreateTinyModel(t, "llama")
	cluster := &testCluster{t: t, redis: testenv.StartRedis(t), workers: map[string]*testenv.Process{}, proxies: map[string]*tokenFaultProxy{}}
	args := []string{"--model", model, "--served-model-name", "m"}
	workerCounts := map[string]int{"prefill": prefillCount, "decode": decodeCount}
	for role, count := range workerCounts {
		cluster.proxies[role] = &tokenFaultProxy{}
		for i := range count {
			worker := startWorker(t, model, "--role", role, "--store", cluster.redis.URL)
			cluster.workers[fmt.Sprint(role, "-", i)], args = worker, append(args, "--"+role, cluster.proxies[role].startListener(t, worker))
		}
	}
	cluster.gateway = testenv.StartKvrelay(t, "gateway", append(args, gatewayArgs...)...).WaitForReady()
	for role, count := range workerCounts {
		cluster.waitForHealthyWorkers(role, count)
	}
	return cluster
}

func startWorker(t *testing.T, model string, args ...string) *testenv.Process {
	t.Helper()
	return testenv.StartKvrelay(t, "worker", append([]string{"--model", model, "--threads", "1", "--kv-cache-tokens", "8192", "--drain-timeout", "1h"}, args...)...)
}

func (c *testCluster) waitForHealthyWorkers(role string, count int) {
	c.t.Helper()
	c.gateway.WaitForMetric(fmt.Sprintf("kvrelay_workers_healthy{role=%q}", role), float64(count))
}

// A jsonObject is a request body or a part of one.
type jsonObject map[string]any

// buildLongRequest returns a request for maxTokens tokens after a prompt of 12.5 blocks.
func buildLongRequest(maxTokens int, temperature float64) jsonObject {
	return jsonObject{"prompt": buildPrompt(200), "max_tokens": maxTokens, "ignore_eos": true, "logprobs": 0, "temperature": temperature, "seed": 7}
}

// withFields returns a copy of o with the members of overrides.
func (o jsonObject) withFields(overrides jsonObject) jsonObject {
	merged := maps.Clone(o)
	maps.Copy(merged, overrides)
	return merged
}

// withRandomCacheSalt returns a copy of o that matches no cached block.
func (o jsonObject) withRandomCacheSalt() jsonObject {
	return o.withFields(jsonObject{"cache_salt": rand.Text()})
}

// buildPrompt returns a prompt of tokenCount token ids.
func buildPrompt(tokenCount int) []int {
	tokenIDs := make([]int, tokenCount)
	for i := range tokenIDs {
		tokenIDs[i] = 40 + i*i%211
	}
	return tokenIDs
}

// A completion is the accumulated result of a stream that the official SDK has read.
type completion struct {
	text     string
	logprobs []float64
	metadata struct {
		Prefill      string `json:"prefill"`
		Decode       string `json:"decode"`
		BlocksLoaded int    `json:"blocks_loaded"`
		Failovers    int    `json:"failovers"`
	}
	err error
}

func newSDKClient(process *testenv.Process) *openai.Client {
	return new(openai.NewClient(
		option.WithBaseURL(process.URL+"/v1"), option.WithAPIKey(cmp.Or(process.Key, "none")), option.WithMaxRetries(0),
		option.WithHTTPClient(process.Client), option.WithUnsafeAllowHTTP(),
	))
}

// streamCompletion sends body to /v1/completions and reads the stream to its end.
func streamCompletion(t *testing.T, client *openai.Client, body jsonObject) (result completion) {
	t.Helper()
	var options []option.RequestOption
	for key, value := range body {
		options = append(options, option.WithJSONSet(key, value))
	}
	stream := client.Completions.NewStreaming(t.Context(), openai.CompletionNewParams{Model: "m"}, options...)
	defer stream.Close()
	for stream.Next() {
		chunk := stream.Current()
		for _, choice := range chunk.Choices {
			result.text, result.logprobs = result.text+choice.Text, append(result.logprobs, choice.Logprobs.TokenLogprobs...)
		}
		if metadata, ok := chunk.JSON.ExtraFields["kvrelay"]; ok {
			if err := json.Unmarshal([]byte(metadata.Raw()), &result.metadata); err != nil {
				t.Error(err)
			}
		}
	}
	result.err = stream.Err()
	return result
}

// streamWithFault starts a completion, holds its events once a worker with role has sent
// tokenCount tokens, and calls injectFault with that worker.
func (c *testCluster) streamWithFault(t *testing.T, role string, tokenCount int, body jsonObject, injectFault func(*testenv.Process)) completion {
	t.Helper()
	heldWorkers, results := c.proxies[role].holdAfterTokens(tokenCount), make(chan completion, 1)
	defer c.proxies[role].releaseEvents()
	go func() { results <- streamCompletion(t, newSDKClient(c.gateway), body) }()
	select {
	case worker := <-heldWorkers:
		injectFault(worker)
	case result := <-results:
		t.Fatalf("the request ended before the fault was injected: %v", result.err)
	}
	return <-results
}

// assertEqual checks that both streams succeeded, with the same text and logprobs.
func (c completion) assertEqual(t *testing.T, expected completion) {
	t.Helper()
	if c.err != nil || expected.err != nil || len(expected.logprobs) == 0 {
		t.Fatalf("actual error %v; the reference has error %v and %d logprobs", c.err, expected.err, len(expected.logprobs))
	}
	if c.text != expected.text || !slices.Equal(c.logprobs, expected.logprobs) {
		t.Errorf("actual %d logprobs and text %.80q, expected %d and %.80q", len(c.logprobs), c.text, len(expected.logprobs), expected.text)
	}
}
