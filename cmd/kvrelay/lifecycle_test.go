package main

import (
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestProbesRespondWithoutKeyDuringModelLoad(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	for command, keyFlag := range map[string]string{"serve": "--api-key", "worker": "--worker-secret"} {
		// Model loading blocks on this FIFO until the test writes the template.
		fifoPath := filepath.Join(t.TempDir(), "template")
		if err := exec.Command(testenv.FindProgram(t, "mkfifo"), fifoPath).Run(); err != nil {
			t.Fatal(err)
		}
		process := testenv.StartKvrelay(t, command, "--model", model, "--threads", "1", "--chat-template", fifoPath, keyFlag, "s3cret")
		process.WaitUntil("/health", func() bool { return process.GetHTTPStatus("/health") == http.StatusOK })
		if status := process.GetHTTPStatus("/ready"); status != http.StatusServiceUnavailable {
			t.Errorf("%s: /ready is %d", command, status)
		}
		writeFile(t, fifoPath, "{{ messages[0].content }}")
		process.WaitForReady()
	}
}

func TestProbesAndRequestsSucceedUnderLoadAndStoreOutage(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 1, 1)
	assertProbesPass := func(scenario string) {
		for _, process := range []*testenv.Process{cluster.gateway, cluster.workers["prefill-0"], cluster.workers["decode-0"]} {
			if healthStatus, readyStatus := process.GetHTTPStatus("/health"), process.GetHTTPStatus("/ready"); healthStatus != http.StatusOK || readyStatus != http.StatusOK {
				t.Errorf("%s, %s: /health is %d and /ready %d", process, scenario, healthStatus, readyStatus)
			}
		}
	}
	// These sequences exceed the worker's page pool.
	largeRequest := buildLongRequest(20, 0).withFields(jsonObject{"prompt": buildPrompt(400), "n": 32})
	if result := cluster.streamWithFault(t, "decode", 0, largeRequest, func(*testenv.Process) {
		assertProbesPass("under load")
		cluster.proxies["decode"].releaseEvents()
	}); result.err != nil {
		t.Error(result.err)
	}

	expected := streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(20, 1))
	cluster.redis.Stop()
	cluster.gateway.WaitUntil("the gateway to detect the outage", func() bool {
		streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(20, 1).withRandomCacheSalt()).assertEqual(t, expected)
		return cluster.gateway.ReadMetric(`kvrelay_prefill_skipped_total{reason="store_down"}`) > 0
	})
	cluster.gateway.WaitForMetric("kvrelay_store_up", 0)
	assertProbesPass("during a store outage")
}

func TestSIGTERMFailsReadinessPausesAndFinishesStreams(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 0, 1, "--drain-pause", "1h", "--drain-timeout", "2h")
	gateway, expected := cluster.gateway, streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(50, 1))
	gateway.Signal("TERM")
	gateway.WaitUntil("/ready to fail", func() bool { return gateway.GetHTTPStatus("/ready") == http.StatusServiceUnavailable })
	streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1)).assertEqual(t, expected)
	resp, err := http.Get(gateway.URL + "/health")
	if err != nil {
		t.Fatal(err)
	}
	if resp.Body.Close(); resp.StatusCode != http.StatusOK || !resp.Close {
		t.Errorf("during the drain pause: /health status %d, Connection: close %t; expected 200 and true", resp.StatusCode, resp.Close)
	}

	gateway.Kill()
	gateway.Args = append(gateway.Args, "--drain-pause", "50ms")
	gateway.Start()
	gateway.WaitForReady()
	cluster.streamWithFault(t, "decode", 10, buildLongRequest(50, 1), func(*testenv.Process) {
		gateway.Signal("TERM")
		gateway.WaitUntil("the listener to close", func() bool { return gateway.GetHTTPStatus("/health") == 0 })
		cluster.proxies["decode"].releaseEvents()
	}).assertEqual(t, expected)
	if status := gateway.Wait(); status != 0 {
		t.Errorf("actual exit status %d, expected 0", status)
	}
}

func TestDrainTimeoutEndsStreamWithErrorFrame(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 0, 1, "--drain-timeout", "1s")
	actual := cluster.streamWithFault(t, "decode", 10, buildLongRequest(50, 1), func(*testenv.Process) { cluster.gateway.Signal("TERM") })
	if actual.err == nil || !strings.Contains(actual.err.Error(), "shutting_down") || len(actual.logprobs) != 10 || cluster.gateway.Wait() != 0 {
		t.Errorf("after %d tokens: %v", len(actual.logprobs), actual.err)
	}
}

func TestLastWorkerFinishesStreamsBeforeExit(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 0, 1)
	expected := streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(50, 1))
	cluster.streamWithFault(t, "decode", 10, buildLongRequest(50, 1), func(worker *testenv.Process) {
		worker.Signal("TERM")
		cluster.gateway.WaitForLog("a worker is draining")
		if healthStatus, readyStatus := worker.GetHTTPStatus("/health"), worker.GetHTTPStatus("/ready"); healthStatus != http.StatusOK || readyStatus != http.StatusServiceUnavailable {
			t.Errorf("/health is %d and /ready %d", healthStatus, readyStatus)
		}
		cluster.proxies["decode"].releaseEvents()
	}).assertEqual(t, expected)
	if status := cluster.workers["decode-0"].Wait(); status != 0 {
		t.Errorf("actual exit status %d, expected 0", status)
	}
}

func TestSIGINTSkipsDrainPauseAndIdleConnections(t *testing.T) {
	t.Parallel()
	process := testenv.StartKvrelay(t, "serve", "--model", testenv.CreateTinyModel(t, "llama"), "--threads", "1", "--drain-pause", "1h", "--drain-timeout", "2h").WaitForReady()
	idleConn, err := net.Dial("tcp", strings.TrimPrefix(process.URL, "http://"))
	if err != nil {
		t.Fatal(err)
	}
	defer idleConn.Close()
	if process.Signal("INT"); process.Wait() != 0 {
		t.Error("the exit status is not 0")
	}
}
