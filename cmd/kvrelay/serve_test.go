package main

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/openai/openai-go/v4"

	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

func TestServeWithDefaultsRespondsToCurlAndSDK(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the real model")
	}
	testenv.DownloadDefaultModel(t)
	testenv.FindProgram(t, "curl")
	server := testenv.StartKvrelay(t, "serve").WaitForReady()
	server.WaitForLog("\ncurl ")

	curlCommand := regexp.MustCompile(`(?m)^curl .*`).FindString(server.ReadLog())
	if output, err := exec.Command(testenv.FindProgram(t, "sh"), "-c", curlCommand).Output(); err != nil || !strings.Contains(string(output), "cache") {
		t.Errorf("%s\nerror %v, output %s", curlCommand, err, output)
	}

	response, err := newSDKClient(server).Chat.Completions.New(t.Context(), openai.ChatCompletionNewParams{
		Model: hub.DefaultModel, Temperature: openai.Float(0), MaxTokens: openai.Int(12),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("What is the capital of France?")},
	})
	if err != nil || !strings.Contains(response.Choices[0].Message.Content, "Paris") {
		t.Errorf("error %v, response %+v", err, response)
	}

	longResult := streamCompletion(t, newSDKClient(server), jsonObject{"model": hub.DefaultModel, "prompt": buildPrompt(1000), "max_tokens": 4, "ignore_eos": true})
	if metadata := longResult.metadata; longResult.err != nil || metadata.Prefill != "prefill-0" || metadata.Decode != "decode-0" || metadata.BlocksLoaded != 1000/16 {
		t.Errorf("%+v", longResult)
	}
}

func TestCorruptBlockPreservesOutputAndIsRewritten(t *testing.T) {
	redis := testenv.StartRedis(t)
	runRedisCLI := func(args ...string) string {
		output, err := exec.Command(testenv.FindProgram(t, "redis-cli"), append([]string{"-u", redis.URL}, args...)...).Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(output)
	}
	server := testenv.StartKvrelay(t, "serve", "--model", testenv.CreateTinyModel(t, "qwen2"), "--served-model-name", "m", "--store", redis.URL).WaitForReady()
	body := jsonObject{"prompt": buildPrompt(100), "max_tokens": 8, "ignore_eos": true, "logprobs": 2, "seed": 1}
	expected := streamCompletion(t, newSDKClient(server), body)
	server.Kill()

	key := strings.Fields(runRedisCLI("--scan"))[0]
	original := runRedisCLI("GET", key)
	runRedisCLI("SETRANGE", key, "1000", "rust and moths")
	server.Start()
	actual := streamCompletion(t, newSDKClient(server.WaitForReady()), body)

	actual.assertEqual(t, expected)
	if badBlockCount := server.ReadMetric("kvrelay_kv_blocks_bad_total"); badBlockCount != 1 || runRedisCLI("GET", key) != original {
		t.Errorf("actual %v bad blocks and rewritten %v, expected 1 and true", badBlockCount, runRedisCLI("GET", key) == original)
	}
}

func TestServeReportsStartupErrorInOneLine(t *testing.T) {
	occupiedListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer occupiedListener.Close()
	createCorruptModel := func(filePattern string, modify func(string) string) string {
		directory := testenv.CreateTinyModel(t, "llama")
		paths, _ := filepath.Glob(filepath.Join(directory, filePattern))
		data, err := os.ReadFile(paths[0])
		if err != nil || os.WriteFile(paths[0], []byte(modify(string(data))), 0o600) != nil {
			t.Fatal("cannot modify ", filePattern)
		}
		return directory
	}
	original := testenv.CreateTinyModel(t, "llama")

	for expected, args := range map[string][]string{
		"the port is already in use": {"--listen", occupiedListener.Addr().String()},
		"--store":                    {"--store", "localhost:6379"},
		"not supported":              {"--model", createCorruptModel("config.json", strings.NewReplacer("llama", "mamba", "Llama", "Mamba").Replace)},
		".safetensors":               {"--model", createCorruptModel("*.safetensors", func(content string) string { return content[:len(content)/2] })},
		"--allowed-origin":           {"--allowed-origin", "localhost:3000"},
		"--kernel":                   {"--kernel", "sse"},
		"--block-size":               {"--block-size", "10"},
		"--max-model-len":            {"--max-model-len", "99999"},
		"--kv-cache-tokens ":         {"--max-model-len", "1024", "--kv-cache-tokens", "512"},
	} {
		baseArgs := []string{"serve", "--log-level", "error", "--model", original, "--listen", "0", "--admin-listen", "0"}
		status, _, stderr := runInProcess(t.Context(), append(baseArgs, args...)...)
		if status != 1 || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, expected) {
			t.Errorf("%q: status %d, stderr %q, expected one line with %q", args, status, stderr, expected)
		}
	}
}
