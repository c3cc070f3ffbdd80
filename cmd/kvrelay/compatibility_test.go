package main

import (
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

// startMixedCluster returns a cluster whose decode worker has the default settings, and whose prefill worker has prefillArgs.
func startMixedCluster(t *testing.T, prefillArgs ...string) *testCluster {
	t.Helper()
	cluster := startCluster(t, 1, 1)
	prefillWorker := cluster.workers["prefill-0"]
	prefillWorker.Kill()
	cluster.waitForHealthyWorkers("prefill", 0)
	prefillWorker.Args = append(prefillWorker.Args, prefillArgs...)
	prefillWorker.Start()
	cluster.waitForHealthyWorkers("prefill", 1)
	return cluster
}

func TestWorkersWithDifferentCapacityShareRequests(t *testing.T) {
	t.Parallel()
	for flag, expectedPrefill := range map[string]string{"--kv-cache-tokens=640": "prefill-0", "--max-model-len=640": "prefill-0", "--block-size=32": ""} {
		cluster := startMixedCluster(t, flag)
		body := buildLongRequest(400, 1)
		expected := streamCompletion(t, newSDKClient(cluster.gateway), body.withRandomCacheSalt())
		if expected.metadata.Prefill != expectedPrefill || (expected.metadata.BlocksLoaded > 0) != (expectedPrefill != "") {
			t.Errorf("%s: actual %+v, expected the prefill worker %q", flag, expected.metadata, expectedPrefill)
		}
		cluster.gateway.WaitForMetric(`kvrelay_model_fingerprints{model="m"}`, 1)
		cluster.gateway.WaitForMetric(`kvrelay_model_handoff_mismatches{model="m"}`, map[string]float64{"": 1}[expectedPrefill])

		actual := cluster.streamWithFault(t, "decode", 30, body.withRandomCacheSalt(), func(worker *testenv.Process) { worker.Kill() })
		if actual.assertEqual(t, expected); actual.metadata.Failovers != 1 || actual.metadata.Decode != "prefill-0" {
			t.Errorf("%s: actual %+v, expected one failover to prefill-0", flag, actual.metadata)
		}
	}
}

func TestContextLimitPersistsAfterShortestWorkerFails(t *testing.T) {
	t.Parallel()
	const contextLen = 96
	cluster := startMixedCluster(t, "--max-model-len=96")
	assertLimit := func(scenario string) {
		cluster.gateway.WaitForReady() // A probe refreshes the limit.
		_, response := postJSON(t, cluster.gateway, "/v1/chat/completions", jsonObject{"messages": []jsonObject{{"role": "user", "content": "Go."}}, "ignore_eos": true})
		if actual := response.Get("0.usage.total_tokens").Int(); actual != contextLen {
			t.Errorf("%s: %d tokens, expected %d: %s", scenario, actual, contextLen, response)
		}
	}
	assertLimit("with both workers")
	cluster.workers["prefill-0"].Kill()
	cluster.waitForHealthyWorkers("prefill", 0)
	assertLimit("with the short worker down")
}

func TestFingerprintMismatchIsReported(t *testing.T) {
	t.Parallel()
	cluster := startMixedCluster(t, "--quantize=int8")
	cluster.gateway.WaitForMetric(`kvrelay_model_fingerprints{model="m"}`, 2)
	cluster.gateway.WaitForLog(`"differences":["quantization"]`)

	// getFingerprint also asserts that every endpoint and every chunk reports the same value.
	getFingerprint := func() string {
		chatBody := jsonObject{"messages": []jsonObject{{"role": "user", "content": "Go."}}, "max_tokens": 5, "n": 2}
		_, response := postJSON(t, cluster.gateway, "/v1/responses", jsonObject{"input": "Go.", "max_output_tokens": 2})
		expected := response.Get("0.system_fingerprint").Str
		for _, isStream := range []bool{false, true} {
			for path, body := range map[string]jsonObject{"/v1/chat/completions": chatBody, "/v1/completions": buildLongRequest(1, 0)} {
				_, chunks := postJSON(t, cluster.gateway, path, body.withFields(jsonObject{"stream": isStream}))
				for _, chunk := range chunks.Array() {
					if actual := chunk.Get("system_fingerprint").Str; actual != expected || !strings.HasPrefix(actual, "fp_") {
						t.Errorf("%s: system_fingerprint is %q, expected %q", path, actual, expected)
					}
				}
			}
		}
		return expected
	}
	unquantized := getFingerprint()
	actual := cluster.streamWithFault(t, "decode", 30, buildLongRequest(400, 1), func(worker *testenv.Process) { worker.Kill() })
	if actual.err == nil || !strings.Contains(actual.err.Error(), "no_worker") || !strings.Contains(actual.err.Error(), "differs in: quantization") {
		t.Errorf("the stream ended with %v", actual.err)
	}
	if getFingerprint() == unquantized {
		t.Error("both workers report the same system_fingerprint")
	}
}
