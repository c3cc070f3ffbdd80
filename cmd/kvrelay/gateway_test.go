package main

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestEveryEndpointHandsOffAndReleasesWorkerLoad(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 1, 1)
	prompt := strings.Repeat("A relay passes the baton. ", 8)
	logitBias := jsonObject{"120": 100} // prevents an EOS as the first token
	for path, body := range map[string]jsonObject{
		"/v1/completions":      {"prompt": prompt, "max_tokens": 16, "logit_bias": logitBias},
		"/v1/chat/completions": {"messages": []jsonObject{{"role": "user", "content": prompt}}, "max_tokens": 16, "logit_bias": logitBias},
		"/v1/responses":        {"input": prompt, "max_output_tokens": 16, "temperature": 0},
	} {
		for _, isStream := range []bool{false, true} {
			request := body.withRandomCacheSalt().withFields(jsonObject{"stream": isStream})
			if isStream && path != "/v1/responses" {
				request["stream_options"] = jsonObject{"include_usage": true}
			}
			_, events := postJSON(t, cluster.gateway, path, request)
			lastEvent := events.Get("@reverse.0")
			if lastEvent.Get("response").Exists() {
				lastEvent = lastEvent.Get("response")
			}
			metadata, blockCount := lastEvent.Get("kvrelay"), (lastEvent.Get("usage.prompt_tokens").Int()+lastEvent.Get("usage.input_tokens").Int())/16
			if metadata.Get("prefill").Str != "prefill-0" || metadata.Get("decode").Str != "decode-0" || blockCount < 5 || metadata.Get("blocks_loaded").Int() != blockCount {
				t.Errorf("%s, stream %t: %s", path, isStream, lastEvent)
			}
			if load := cluster.gateway.ReadMetric("kvrelay_worker_load"); load != 0 {
				t.Errorf("%s, stream %t: kvrelay_worker_load is %v, expected 0", path, isStream, load)
			}
		}
	}
}

func TestGatewayWithoutWeightsMatchesServeOutput(t *testing.T) {
	t.Parallel()
	model, modelWithoutWeights := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "llama")
	if err := os.Remove(filepath.Join(modelWithoutWeights, "model.safetensors")); err != nil {
		t.Fatal(err)
	}
	worker := startWorker(t, model, "--max-model-len", "512")
	dnsURL := strings.Replace(worker.URL, "http://127.0.0.1", "dns+http://localhost", 1)
	gateway := testenv.StartKvrelay(t, "gateway", "--model", modelWithoutWeights, "--served-model-name", "m", "--worker", dnsURL+"/").WaitForReady()
	serve := testenv.StartKvrelay(t, "serve", "--model", model, "--served-model-name", "m", "--threads", "1").WaitForReady()

	actual, expected := streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1)), streamCompletion(t, newSDKClient(serve), buildLongRequest(50, 1))
	if actual.assertEqual(t, expected); actual.metadata.Prefill != "" || actual.metadata.Decode != "worker-0" || expected.metadata.BlocksLoaded != 12 {
		t.Errorf("unexpected metadata: gateway %+v, serve %+v", actual.metadata, expected.metadata)
	}
	if _, response := postJSON(t, gateway, "/v1/completions", buildLongRequest(313, 1)); !strings.Contains(response.Raw, "maximum context length is 512") {
		t.Errorf("expected a context length error, actual %s", response)
	}
}

func TestMisconfiguredWorkersAreRejectedWithReason(t *testing.T) {
	t.Parallel()
	model, otherModel := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "llama")
	tokenizerPath := filepath.Join(otherModel, "tokenizer.json")
	tokenizerJSON, _ := os.ReadFile(tokenizerPath)
	writeFile(t, tokenizerPath, strings.ReplaceAll(string(tokenizerJSON), "<|im_start|>", "<|start|>"))
	keyedWorker := startWorker(t, model, "--worker-secret", "s3cret-theirs")
	serve := testenv.StartKvrelay(t, "serve", "--model", model, "--threads", "1")
	gateway := testenv.StartKvrelay(t, "gateway", "--model", model, "--worker-secret", "s3cret-ours",
		"--worker", keyedWorker.URL, "--worker", startWorker(t, otherModel).URL, "--worker", serve.URL)

	for _, reason := range []string{"worker returned HTTP 401", "its tokenizer is not the gateway's", "server returned HTTP 404, so it is not a kvrelay worker"} {
		gateway.WaitForLog("configuration error: " + reason)
	}
	if gateway.GetHTTPStatus("/ready") != http.StatusServiceUnavailable || strings.Contains(gateway.ReadLog()+keyedWorker.ReadLog(), "s3cret") {
		t.Error("the gateway is ready, or a secret is in a log")
	}
	for key, expected := range map[string]int{"": 401, "s3cret-their": 401, "s3cret-theirs": 200} {
		if keyedWorker.Key = key; keyedWorker.GetHTTPStatus("/metrics") != expected {
			t.Errorf("/metrics with the key %q: expected status %d", key, expected)
		}
	}
}

func TestInvalidGatewayAndWorkerSettingsAreReported(t *testing.T) {
	const ephemeralPortArgs = " --listen 0 --admin-listen 0"
	for args, expected := range map[string]string{
		"gateway": "give --prefill URL and --decode URL, or --worker URL",
		"gateway --decode a:1 --decode u:s3cret@b:1":                 "--decode number 2: worker URL must not contain credentials",
		"gateway --worker a:1 --models x":                            "in the --config file",
		"gateway --worker a:1 --tls-key k" + ephemeralPortArgs:       "both --tls-cert and --tls-key",
		"gateway --worker a:1 --worker-ca ." + ephemeralPortArgs:     "--worker-ca",
		"gateway --worker a:1 --stall-timeout 0" + ephemeralPortArgs: "--stall-timeout",
		"worker --role decode --listen 0":                            "give --store redis://",
		"worker --role gateway":                                      "--role must be one of",
	} {
		if status, _, stderr := runInProcess(t.Context(), strings.Fields(args)...); status != 1 || !strings.Contains(stderr, expected) || strings.Contains(stderr, "s3cret") {
			t.Errorf("%s: status %d, stderr %s", args, status, stderr)
		}
	}
	for content, expected := range map[string]string{
		"models: x":                                  `starting with "- model: "`,
		"models:\n- worker: a:1":                     "line 2: the item names no model",
		"models:\n- model: x\n  listen: 80":          `line 3: unknown key "listen"; the keys are allowed-media-domain, block-size, chat-template,`,
		"models:\n- model: x\n  max-model-len: long": "line 3",
		"models:\n- model: x":                        `model "x": it has no workers`,
		"models:\n- {model: x, worker: 'a:1'}\n- {model: y, worker: 'b:1', served-model-name: x}": `"x" is served twice`,
	} {
		if status, _, stderr := runInProcess(t.Context(), "gateway", "--config", writeTempFile(t, content)); status != 1 || !strings.Contains(stderr, expected) {
			t.Errorf("%q: status %d, stderr %s", content, status, stderr)
		}
	}
}
