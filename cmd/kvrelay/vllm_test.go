package main

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestSettingsUnsupportedByModeAreRejected(t *testing.T) {
	for expected, args := range map[string][]string{
		"are for --engine vllm":       {"--hand-off", "nixl"},
		"to vLLM, not to the gateway": {"--engine", "vllm", "--mode", "passthrough", "--max-model-len", "100"},
	} {
		process := testenv.StartKvrelay(t, "gateway", append(args, "--worker", fmt.Sprint("127.0.0.1:", testenv.FindFreePort(t)))...)
		if process.Wait() == 0 || !strings.Contains(process.ReadLog(), expected) {
			t.Errorf("%v: expected the error %q", args, expected)
		}
	}
}

func TestModeIsSelectedPerModel(t *testing.T) {
	configPath, unusedAddress := writeTempFile(t, ""), fmt.Sprint("127.0.0.1:", testenv.FindFreePort(t))
	model := testenv.CreateTinyModel(t, "llama")
	writeFile(t, filepath.Join(model, "config.json"), `{"model_type": "mixtral", "vocab_size": 320, "quantization_config": {}}`) // unsupported by the native engine
	writeConfig := func(secondMode string) {
		const itemFormat = "  - {model: %q, served-model-name: %s, engine: vLLM, mode: %s, worker: %q}\n"
		content := "models:\n" + fmt.Sprintf(itemFormat, model, "a", "auto", unusedAddress) + fmt.Sprintf(itemFormat, model, "b", secondMode, unusedAddress)
		writeFile(t, configPath, content)
	}
	writeConfig("passthrough")
	gateway := testenv.StartKvrelay(t, "gateway", "--config", configPath)
	gateway.WaitForLog("kvrelay is serving a, b")
	// Only in tokens mode does the gateway tokenize without a worker.
	getTokenizeStatus := func(name string) int {
		status, _ := postJSON(t, gateway, "/tokenize", jsonObject{"model": name, "prompt": "Hello"})
		return status
	}
	if firstStatus, secondStatus, infoStatus := getTokenizeStatus("a"), getTokenizeStatus("b"), gateway.GetHTTPStatus("/tokenizer_info?model=b"); firstStatus != http.StatusOK || secondStatus != http.StatusServiceUnavailable || infoStatus != http.StatusBadRequest {
		t.Errorf("/tokenize status is %d for a and %d for b, and /tokenizer_info status is %d for b", firstStatus, secondStatus, infoStatus)
	}
	writeConfig("tokens")
	gateway.Signal("HUP")
	gateway.WaitUntil("b to change its mode", func() bool { return getTokenizeStatus("b") == http.StatusOK })
}
