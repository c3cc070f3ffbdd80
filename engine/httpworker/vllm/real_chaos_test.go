package vllm_test

import (
	"maps"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// A loadGenerator repeats each request concurrently, and compares every response with the fault-free one.
type loadGenerator struct {
	t               *testing.T
	gateway         *testenv.Process
	requestBodies   []jsonObject
	expectedResults []completionResult
}

// runWithFault calls injectFault in the middle of a stream, and sends requests until a response satisfies isAffected.
func (l *loadGenerator) runWithFault(faultName string, injectFault func(), isAffected func(completionResult) bool) {
	const maxRounds = 12
	var responseCount, affectedCount atomic.Int64
	var isFaultInjected atomic.Bool
	var clients sync.WaitGroup
	midStream := make(chan struct{})
	signalMidStream := sync.OnceFunc(func() { close(midStream) })
	for i, body := range l.requestBodies {
		clients.Go(func() {
			defer signalMidStream()
			for round := 0; round < maxRounds && affectedCount.Load() == 0 && !l.t.Failed(); round++ {
				result := streamCompletion(l.t, newSDKClient(l.gateway.URL, "ann"), withRandomSalt(body), func(chunkCount int) {
					if chunkCount == 4 {
						signalMidStream()
					}
				})
				result.assertEqual(l.t, l.expectedResults[i])
				if responseCount.Add(1); isFaultInjected.Load() && isAffected(result) {
					affectedCount.Add(1)
				}
			}
		})
	}
	<-midStream
	isFaultInjected.Store(true)
	injectFault()
	clients.Wait()
	l.t.Logf("%s: %d responses, %d affected", faultName, responseCount.Load(), affectedCount.Load())
	if affectedCount.Load() == 0 {
		l.t.Fatalf("%s affected no response", faultName)
	}
}

func (c *cluster) testFaultTolerance(t *testing.T) {
	generator := &loadGenerator{t: t, gateway: c.startGateway(t, "--stall-timeout", "30s")}
	for subject, sampling := range map[string]jsonObject{
		"a sailor":   {},
		"the mayor":  {"temperature": 1, "seed": 7},
		"an old dog": {"temperature": 1, "seed": 7, "frequency_penalty": 1}, // Its failover is a replay.
	} {
		body := jsonObject{"prompt": buildPrompt(subject), "max_tokens": 24, "ignore_eos": true, "logprobs": 0}
		maps.Copy(body, sampling)
		generator.requestBodies, generator.expectedResults = append(generator.requestBodies, body), append(generator.expectedResults, streamCompletion(t, newSDKClient(c.prefill.URL, vllmKey), withRandomSalt(body), nil))
	}
	getCounter := func(result completionResult, name string) int64 { return result.relayMetadata.Get(name).Int() }
	isFailedOver := func(result completionResult) bool {
		return getCounter(result, "failovers") > 0 && result.relayMetadata.Get("decode").Str == "prefill-0"
	}
	sendSignal := func(target *vllmServer, name string) {
		if err := target.signalProcessGroup(name); err != nil {
			t.Error(err)
		}
	}

	var stop func()
	generator.runWithFault("corrupt blocks", func() { stop = startCorruptingBlocks(t, c.redis) }, func(result completionResult) bool { return getCounter(result, "blocks_bad") > 0 })
	if stop(); generator.gateway.ReadMetric("kvrelay_kv_blocks_bad_total") == 0 {
		t.Error("kvrelay_kv_blocks_bad_total is 0, expected more")
	}

	generator.runWithFault("Redis stops", c.redis.Stop, func(result completionResult) bool { return getCounter(result, "blocks_loaded") == 0 })
	c.redis.Start()
	waitForHealthyCluster(t, generator.gateway)

	generator.runWithFault("SIGSTOP to the decode worker's engine", func() {
		sendSignal(c.decode, "STOP")
		c.decode.Signal("CONT")
	}, isFailedOver)
	if status, healthyCount := c.decode.GetHTTPStatus("/health"), generator.gateway.ReadMetric("kvrelay_workers_healthy"); status != http.StatusOK || healthyCount != 1 {
		t.Errorf("with a suspended engine: actual /health status %d and %v healthy workers, expected 200 and 1", status, healthyCount)
	}
	sendSignal(c.decode, "CONT")
	waitForHealthyCluster(t, generator.gateway)

	generator.runWithFault("kill -9 of the decode worker", func() { sendSignal(c.decode, "KILL") }, isFailedOver)
	c.decode.Wait()
	c.decode.Start()
	c.decode.waitForReady(t)
	waitForHealthyCluster(t, generator.gateway)

	generator.runWithFault("SIGTERM to the decode worker", func() { c.decode.Signal("TERM") }, func(result completionResult) bool { return result.relayMetadata.Get("decode").Str == "prefill-0" })
}

// startCorruptingBlocks repeatedly overwrites part of every stored block until stop is called.
func startCorruptingBlocks(t *testing.T, server *testenv.RedisServer) (stop func()) {
	client, done := redis.NewClient(must(redis.ParseURL(server.URL))), make(chan struct{})
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		for {
			for _, key := range client.Keys(t.Context(), kvstore.KeyPrefix+"*").Val() {
				client.SetRange(t.Context(), key, 4096, "damage")
			}
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(done)
		goroutines.Wait()
		client.Close()
	})
	t.Cleanup(stop)
	return stop
}
