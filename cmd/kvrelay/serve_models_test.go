package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

func TestEachModelOfServeAnswersAsWhenServedAlone(t *testing.T) {
	t.Parallel()
	llama, qwen2, qwen3 := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "qwen2"), testenv.CreateTinyModel(t, "qwen3")
	// All models get the same prompt, so a block that one loaded from another's namespace would change its answer.
	body, expected := buildLongRequest(40, 1), map[string]completion{}
	for name, args := range map[string][]string{"llama": {llama}, "int8": {llama, "--quantize", "int8"}, "drafted": {qwen2}, "remote": {qwen3}} {
		alone := startTinyServe(t, append([]string{"--served-model-name", "m", "--speculation", "off", "--model"}, args...)...)
		expected[name] = streamCompletion(t, newSDKClient(alone), body)
		alone.Kill()
	}
	expected["alias"] = expected["llama"]
	if fmt.Sprint(expected["llama"].logprobs) == fmt.Sprint(expected["int8"].logprobs) {
		t.Fatal("quantization changes no logprob, so the test cannot tell the two models apart")
	}

	// The other server is also a kvrelay, as an OpenAI-compatible backend.
	otherURL, err := url.Parse(startTinyServe(t, "--served-model-name", "m").URL)
	if err != nil {
		t.Fatal(err)
	}
	otherServer := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		if r.SetURL(otherURL); r.In.Header.Get("Authorization") != "" {
			t.Errorf("the openai backend was sent Authorization %q, expected none", r.In.Header.Get("Authorization"))
		}
	}})
	t.Cleanup(otherServer.Close)
	server := testenv.StartKvrelay(t, "serve", "--threads", "2", "--config", writeTempFile(t, fmt.Sprintf(`
worker-secret: s3cret
model: %[1]s
served-model-name: llama
models:
  - {model: %[1]s, served-model-name: int8, quantize: int8, max-model-len: 512}
  - {model: %[1]s, served-model-name: alias, block-size: 32}
  - {model: %[2]s, served-model-name: drafted, draft-model: %[1]s}
  - {model: %[3]s, served-model-name: remote, worker: %[4]q}
  - {model: other, engine: openai, worker: %[5]q}
`, llama, qwen2, qwen3, startWorker(t, qwen3, "--worker-secret", "s3cret").URL, otherServer.URL))).WaitForReady()
	server.WaitForMetric(`kvrelay_workers_healthy{role="decode"}`, 6)

	var requests sync.WaitGroup
	for name := range expected {
		requests.Go(func() {
			for range 2 {
				streamCompletion(t, newSDKClient(server), body.withFields(jsonObject{"model": name})).assertEqual(t, expected[name])
			}
		})
	}
	requests.Wait()
	if actual := streamCompletion(t, newSDKClient(server), body.withFields(jsonObject{"model": "other"})); actual.err != nil || actual.text != expected["llama"].text {
		t.Errorf("the openai backend returned %q and error %v, expected %q", actual.text, actual.err, expected["llama"].text)
	}

	for name, expectedCount := range map[string]float64{"llama": 200 / 16, "int8": 200 / 16, "alias": 200 / 32} {
		if actualCount := server.ReadMetric(fmt.Sprintf(`kvrelay_kv_blocks_saved_total{model=%q,worker="prefill-0"}`, name)); actualCount != expectedCount {
			t.Errorf("%s saved %v blocks, expected %v", name, actualCount, expectedCount)
		}
	}
	server.WaitForLog("\ncurl ")
	log := server.ReadLog()
	if loadCount := strings.Count(log, "loaded the model"); loadCount != 3 {
		t.Errorf("actual %d sets of weights, expected 3: equal ones are shared, also with a draft model", loadCount)
	}
	for _, expectedRow := range []string{"int8: in this process, int8, context of 512 tokens\n", "remote: on native workers\n", "other: on openai workers\n"} {
		if !strings.Contains(log, expectedRow) {
			t.Errorf("the banner lacks %q", expectedRow)
		}
	}
}

func TestServeReloadsRemoteModelsAndRefusesLocalChanges(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	formatItem := func(name, keys string) string {
		return fmt.Sprintf("  - {model: %s, served-model-name: %s, %s}\n", model, name, keys)
	}
	workerKey := fmt.Sprintf("worker: %q", startWorker(t, model).URL)
	localItem, remoteItem := formatItem("m", ""), formatItem("remote", workerKey)
	configPath := writeTempFile(t, "api-key: old\nmodels:\n"+localItem)
	server := testenv.StartKvrelay(t, "serve", "--threads", "1", "--quantize", "int8", "--config", configPath).WaitForReady()
	server.WaitForLog(`"settings":["quantize"]`)
	server.Key = "old"
	expected := streamCompletion(t, newSDKClient(server), buildLongRequest(8, 1))
	reloadConfig := func(content, expectedLog, expectedNames string) {
		t.Helper()
		logLen := len(server.ReadLog())
		writeFile(t, configPath, content)
		server.Signal("HUP")
		server.WaitUntil(expectedLog, func() bool {
			return strings.Contains(strings.ReplaceAll(server.ReadLog()[logLen:], `\"`, `"`), expectedLog)
		})
		response := sendRequest(t, server, server.URL+"/v1/models", nil, "Authorization", "Bearer "+server.Key).assertStatus(t, http.StatusOK)
		if actualNames := gjson.Get(response.body, "data.#.id").Raw; actualNames != expectedNames {
			t.Errorf("after %q: actual models %s, expected %s", expectedLog, actualNames, expectedNames)
		}
		streamCompletion(t, newSDKClient(server), buildLongRequest(8, 1)).assertEqual(t, expected)
	}

	for expectedError, items := range map[string]string{
		`change --quantize of "m"; a model that runs in this process changes only with a restart (quantize is from ` + configPath + " line 3)": formatItem("m", "quantize: int4") + remoteItem,
		"(the item is at " + configPath + " line 4)": localItem + fmt.Sprintf("  - {model: %s, %s}\n", filepath.Join(model, "absent"), workerKey),
		`add the local model "second"`:               localItem + formatItem("second", ""),
		`remove the local model "m"`:                 formatItem("m", workerKey),
		`the name "m" is served twice`:               localItem + formatItem("m", workerKey),
	} {
		reloadConfig("api-key: new\nmodels:\n"+items, expectedError, `["m"]`)
	}
	server.WaitForLog("all previous settings remain in effect, including keys")
	server.Key = "new"
	reloadConfig("api-key: new\nmodels:\n"+formatItem("m", "quantize: none")+remoteItem, "reloaded the settings", `["m","remote"]`)
	streamCompletion(t, newSDKClient(server), buildLongRequest(8, 1).withFields(jsonObject{"model": "remote"})).assertEqual(t, expected)
	reloadConfig("api-key: new\nmodels:\n"+localItem, "reloaded the settings", `["m"]`)
}
