package main

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

func TestSIGHUPReloadsModelsPoolsAndKeys(t *testing.T) {
	t.Parallel()
	llama, qwen, proxy := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "qwen2"), &tokenFaultProxy{}
	firstLlamaURL, secondLlamaURL, qwenURL := proxy.startListener(t, startWorker(t, llama)), startWorker(t, llama).URL, startWorker(t, qwen).URL
	formatModelItem := func(model, name, worker string) string {
		return fmt.Sprintf("  - model: %s\r\n    served_model_name: %s\r\n    worker: [%s]\r\n", model, name, worker)
	}
	configPath := writeTempFile(t, "api-key: s3cret-1\nmodels:\n"+formatModelItem(llama, "m", firstLlamaURL))
	gateway := testenv.StartKvrelay(t, "gateway", "--config", configPath).WaitForReady()
	gateway.Key = "s3cret-1"
	const successSeries, successTimeSeries = "kvrelay_config_last_reload_successful", "kvrelay_config_last_reload_success_timestamp_seconds"
	reloadCount := 0
	reloadConfig := func(content string) {
		failureCount, successTime := strings.Count(gateway.ReadLog(), "reload failed"), gateway.ReadMetric(successTimeSeries)
		writeFile(t, configPath, content)
		gateway.Signal("HUP")
		reloadCount++
		gateway.WaitUntil("the reload", func() bool {
			return strings.Count(gateway.ReadLog(), "reloaded the settings")+strings.Count(gateway.ReadLog(), "reload failed") == reloadCount
		})
		hasSucceeded := strings.Count(gateway.ReadLog(), "reload failed") == failureCount
		if gauge, hasAdvanced := gateway.ReadMetric(successSeries), gateway.ReadMetric(successTimeSeries) > successTime; (gauge == 1) != hasSucceeded || hasAdvanced != hasSucceeded {
			t.Errorf("after a reload with success %t: actual gauge %v and advanced timestamp %t", hasSucceeded, gauge, hasAdvanced)
		}
	}
	expected := streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1))

	// A stream completes although the reload removes its worker and its API key.
	cluster := &testCluster{gateway: gateway, proxies: map[string]*tokenFaultProxy{"worker": proxy}}
	actual := cluster.streamWithFault(t, "worker", 10, buildLongRequest(50, 1), func(*testenv.Process) {
		reloadConfig("api-key: s3cret-2\nmodels:\n" + formatModelItem(llama, "m", secondLlamaURL) + formatModelItem(qwen, "q", qwenURL))
		gateway.WaitForMetric(`kvrelay_workers_healthy{role="decode"}`, 2)
		proxy.releaseEvents()
	})
	if actual.assertEqual(t, expected); actual.metadata.Failovers != 0 || gateway.GetHTTPStatus("/v1/models") != http.StatusUnauthorized {
		t.Errorf("actual metadata %+v and status %d for the old key, expected no failover and 401", actual.metadata, gateway.GetHTTPStatus("/v1/models"))
	}

	gateway.Key = "s3cret-2"
	for _, invalidConfig := range []string{
		"api-key: [s3cret-3",
		"api-key: s3cret-3\nmodels:\n" + formatModelItem(llama, "m", "ftp://nowhere"),
		"api-key: s3cret-3\nmodels:\n" + formatModelItem(llama, "m", firstLlamaURL) + formatModelItem(t.TempDir(), "q", qwenURL),
		"api-key: ['']\nmodels:\n" + formatModelItem(llama, "m", firstLlamaURL),
		"",
	} {
		reloadConfig(invalidConfig)
		llamaResult, qwenResult := streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1)), streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1).withFields(jsonObject{"model": "q"}))
		if llamaResult.assertEqual(t, expected); llamaResult.metadata.Decode != "worker-1" || qwenResult.err != nil || qwenResult.text == expected.text {
			t.Errorf("after reloading %q: llama metadata %+v, qwen error %v", invalidConfig, llamaResult.metadata, qwenResult.err)
		}
	}

	reloadConfig("api-key: s3cret-2\nmodels:\n" + formatModelItem(qwen, "q", qwenURL))
	if gateway.GetHTTPStatus("/v1/models/m") != http.StatusNotFound || strings.Contains(gateway.ReadLog(), "s3cret") {
		t.Error("the model is still served, or a key is in the log")
	}
}

func TestQueuedRequestsCompleteAfterReload(t *testing.T) {
	t.Parallel()
	model, proxy := testenv.CreateTinyModel(t, "llama"), &tokenFaultProxy{}
	worker := startWorker(t, model, "--max-seqs", "1")
	const configFormat = "model: %s\nserved-model-name: %s\nworker: %s\n"
	proxyURL := proxy.startListener(t, worker)
	for change, content := range map[string]string{
		"every worker is replaced": fmt.Sprintf(configFormat, model, "m", worker.URL),
		"the model is renamed":     fmt.Sprintf(configFormat, model, "renamed", proxyURL),
	} {
		t.Run(change, func(t *testing.T) {
			configPath := writeTempFile(t, fmt.Sprintf(configFormat, model, "m", proxyURL))
			gateway := testenv.StartKvrelay(t, "gateway", "--config", configPath).WaitForReady()
			gateway.WaitForMetric("kvrelay_queue_places", 1)
			const requestCount = 8
			responses := make(chan httpResponse, requestCount)
			heldWorkers := proxy.holdAfterTokens(0)
			for range requestCount {
				go func() { responses <- postCompletion(t, gateway, "", buildLongRequest(2, 0)) }()
			}
			gateway.WaitForMetric("kvrelay_queue_sequences", requestCount-1)
			<-heldWorkers
			writeFile(t, configPath, content)
			gateway.Signal("HUP")
			gateway.WaitForLog("reloaded the settings")
			proxy.releaseEvents()
			for range requestCount {
				(<-responses).assertStatus(t, http.StatusOK)
			}
		})
	}
}

// The rule also applies on loopback, because a proxy may forward remote requests.
func TestReloadRejectsRemovalOfLastKey(t *testing.T) {
	t.Parallel()
	configPath := writeTempFile(t, "")
	server := testenv.StartKvrelay(t, "serve", "--model", testenv.CreateTinyModel(t, "llama"), "--threads", "1", "--config", configPath).WaitForReady()
	for _, step := range [][2]string{
		{"api-key: a\nadmin-key: b", "reloaded the settings"},
		{"admin-key: b", "the new settings have no --api-key"},
		{"api-key: a", "the new settings have no --admin-key"},
	} {
		writeFile(t, configPath, step[0])
		server.Signal("HUP")
		server.WaitForLog(step[1])
		if status := server.GetHTTPStatus("/v1/models"); status != http.StatusUnauthorized {
			t.Errorf("after reloading %q: actual status %d without a key, expected 401", step[0], status)
		}
	}
}

func TestReloadLogsSettingsThatRequireRestart(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	const configFormat = "api-key: s3cret-%[1]d\nworker-secret: s3cret-%[1]d\nserved-model-name: m%[1]d\ndrain-timeout: %[1]ds\nworker: %[2]s\nthreads: 1\n"
	worker := startWorker(t, model).URL
	for command, expected := range map[string]string{
		"serve":   `["served-model-name","worker-secret","drain-timeout"]`,
		"gateway": `["worker-secret","drain-timeout"]`,
		"worker":  `["worker-secret","drain-timeout"]`,
	} {
		configPath := writeTempFile(t, fmt.Sprintf(configFormat, 1, worker))
		server := testenv.StartKvrelay(t, command, "--model", model, "--config", configPath).WaitForReady()
		server.Signal("HUP")
		server.WaitForLog("reloaded the settings")
		writeFile(t, configPath, fmt.Sprintf(configFormat, 2, worker))
		server.Signal("HUP")
		server.WaitForLog("until a restart")
		warnings := regexp.MustCompile(".*until a restart.*").FindAllString(server.ReadLog(), -1)
		if len(warnings) != 1 || gjson.Get(warnings[0], "settings").Raw != expected || strings.Contains(server.ReadLog(), "s3cret") {
			t.Errorf("%s: actual warnings %q, expected one with the settings %s", command, warnings, expected)
		}
	}
}
