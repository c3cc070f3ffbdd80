package main

import (
	"os"
	"path/filepath"
	"testing"

	"kvrelay/internal/testenv"
)

func TestGenerationConfigSetsSamplingDefaults(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	if err := os.WriteFile(filepath.Join(model, "generation_config.json"), []byte(`{"temperature": 0.6, "top_k": 3}`), 0o600); err != nil {
		t.Fatal(err)
	}
	generateText := func(process *testenv.Process, sampling jsonObject) string {
		_, response := postJSON(t, process.WaitForReady(), "/v1/completions", sampling.withFields(jsonObject{"prompt": "abc", "seed": 1, "max_tokens": 40}))
		return response.Get("0.choices.0.text").Str
	}
	openAIDefaultsServer := startTinyServe(t, "--model", model, "--sampling-defaults", "openai")
	expected := generateText(openAIDefaultsServer, jsonObject{"temperature": 0.6, "top_k": 3})
	if actual := generateText(openAIDefaultsServer, jsonObject{}); actual == expected || actual != generateText(openAIDefaultsServer, jsonObject{"temperature": 1, "top_k": 0}) {
		t.Errorf("unexpected output with --sampling-defaults openai: %q", actual)
	}
	for _, process := range []*testenv.Process{
		startTinyServe(t, "--model", model), testenv.StartKvrelay(t, "gateway", "--model", model, "--worker", startWorker(t, model).URL),
	} {
		if actual := generateText(process, jsonObject{}); actual != expected {
			t.Errorf("%s: actual %q, expected %q", process, actual, expected)
		}
		process.WaitForLog(`"defaults":{"temperature":0.6,"top_k":3}`)
	}
}
