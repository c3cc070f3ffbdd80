package vllm_test

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"
	"github.com/tidwall/gjson"

	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

var vllmExecutable = flag.String("vllm", "", "the vllm command that .ci/install-vllm creates, for the RealVLLM tests")

const (
	blockSize = 32
	vllmKey   = "the-key-of-vllm"
	// disableHandOffPolicyFlag sets the default of one block, so that the route of a request does not depend on timing.
	disableHandOffPolicyFlag = "--min-prefill-tokens=32"
	// waitTimeout bounds every wait. vLLM takes minutes to start on a busy CPU.
	waitTimeout = 10 * time.Minute
)

// A cluster is two vLLM processes with the connector, and Redis.
type cluster struct {
	redis           *testenv.RedisServer
	prefill, decode *vllmServer
}

// A vllmServer is vLLM's process group: the HTTP server, which is the group leader, and the engine.
type vllmServer struct{ *testenv.Process }

func skipWithoutVLLM(t *testing.T) {
	t.Helper()
	if *vllmExecutable == "" {
		t.Skip("set -vllm PATH to run this test on real vLLM")
	}
}

// A serverConfig holds the settings of a vllmServer.
type serverConfig struct {
	model       string
	environment []string
	flags       []string
}

// newServerConfig installs kvrelay's Python package in a temporary directory, with its entry points.
func newServerConfig(t *testing.T, model string, flags ...string) serverConfig {
	t.Helper()
	directory := t.TempDir()
	install := exec.Command(findPython(t), "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory, "../../../connectors/vllm")
	if output, err := install.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return serverConfig{model: model, environment: []string{"PYTHONPATH=" + directory}, flags: flags}
}

func findPython(t *testing.T) string {
	t.Helper()
	return filepath.Join(filepath.Dir(testenv.FindProgram(t, *vllmExecutable)), "python")
}

func startCluster(t *testing.T, cfg serverConfig) *cluster {
	t.Helper()
	c := &cluster{redis: testenv.StartRedis(t)}
	cfg.environment = append(cfg.environment, "KVRELAY_STORE="+c.redis.URL)
	cfg.flags = append(cfg.flags, "--kv-transfer-config",
		`{"kv_connector":"KVRelayConnector","kv_connector_module_path":"kvrelay_vllm.connector","kv_role":"kv_both","kv_load_failure_policy":"recompute"}`)
	c.prefill, c.decode = startServer(t, "prefill", cfg), startServer(t, "decode", cfg)
	c.prefill.waitForReady(t)
	c.decode.waitForReady(t)
	return c
}

// startServer serves cfg.model under the default model's name.
func startServer(t *testing.T, name string, cfg serverConfig) *vllmServer {
	t.Helper()
	port := fmt.Sprint(testenv.FindFreePort(t))
	server := &vllmServer{testenv.StartCommand(t, name, append([]string{"VLLM_API_KEY=" + vllmKey, "VLLM_SERVER_DEV_MODE=1", "DO_NOT_TRACK=1"}, cfg.environment...), append([]string{
		testenv.FindProgram(t, "setsid"), *vllmExecutable, "serve", cfg.model, "--served-model-name", hub.DefaultModel, "--host", "127.0.0.1", "--port", port,
		"--dtype", "float32", "--enforce-eager", "--block-size", fmt.Sprint(blockSize), "--kv-cache-memory-bytes", "268435456",
		"--shutdown-timeout", "120", "--enable-prompt-tokens-details", "--middleware", "kvrelay_vllm.worker_report.ReportMiddleware",
	}, cfg.flags...)...)}
	server.URL, server.Key = "http://127.0.0.1:"+port, vllmKey
	server.AdminURL = server.URL
	t.Cleanup(func() { _ = server.signalProcessGroup("KILL") })
	return server
}

func (s *vllmServer) signalProcessGroup(signalName string) error {
	return exec.Command("sh", "-c", fmt.Sprintf("kill -%s -%d", signalName, s.PID())).Run()
}

// waitForReady also sends a warm-up request, because the first one is slow.
func (s *vllmServer) waitForReady(t *testing.T) {
	t.Helper()
	waitUntil(t, "vLLM to start", func() bool { return s.HasExited() || s.GetHTTPStatus("/health") == http.StatusOK })
	if result := streamCompletion(t, newSDKClient(s.URL, vllmKey), jsonObject{"prompt": "Hello", "max_tokens": 2}, nil); result.err != nil {
		t.Fatal(result.err)
	}
}

func waitUntil(t *testing.T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitTimeout); !condition(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", description)
		}
	}
}

// startGateway starts a gateway with the API keys "ann" and "bob", and waits until both workers are healthy.
func (c *cluster) startGateway(t *testing.T, args ...string) *testenv.Process {
	t.Helper()
	gateway := testenv.StartKvrelay(t, "gateway", append([]string{
		"--engine", "vllm", "--prefill", c.prefill.URL, "--decode", c.decode.URL, "--worker-secret", vllmKey, "--api-key", "ann", "--api-key", "bob",
		disableHandOffPolicyFlag,
	}, args...)...)
	waitForHealthyCluster(t, gateway)
	return gateway
}

func waitForHealthyCluster(t *testing.T, gateway *testenv.Process) {
	t.Helper()
	waitUntil(t, "both workers, and their store", func() bool {
		return gateway.ReadMetric("kvrelay_workers_healthy") == 2 && gateway.ReadMetric("kvrelay_store_up") == 1
	})
}

// writeToolTemplate writes a ChatML template with Hermes tool calls, which the default model's template lacks, and returns its path.
func writeToolTemplate(t *testing.T) string {
	t.Helper()
	config := must(os.ReadFile(filepath.Join(testenv.GetTokenizerDirectory(), "tokenizer_config.json")))
	path := filepath.Join(t.TempDir(), "tools.jinja")
	if err := os.WriteFile(path, []byte(gjson.GetBytes(config, "chat_template").Str), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

type jsonObject map[string]any

func (o jsonObject) toRequestOptions() (options []option.RequestOption) {
	for key, value := range o {
		options = append(options, option.WithJSONSet(key, value))
	}
	return options
}

func newSDKClient(url, key string) *openai.Client {
	return new(openai.NewClient(option.WithBaseURL(url+"/v1"), option.WithAPIKey(key), option.WithMaxRetries(0), option.WithRequestTimeout(waitTimeout),
		option.WithUnsafeAllowHTTP(), option.WithHeader("Connection", "close")))
}

// A completionResult is a response as the official SDK parsed it.
type completionResult struct {
	text                               string
	logprobs                           []float64
	promptTokenCount, cachedTokenCount int64
	relayMetadata                      gjson.Result // the "kvrelay" object
	err                                error
}

// streamCompletion streams a completion. If onChunk is not nil, it is called with the number of chunks received.
func streamCompletion(t *testing.T, client *openai.Client, body jsonObject, onChunk func(chunkCount int)) (result completionResult) {
	stream := client.Completions.NewStreaming(t.Context(), openai.CompletionNewParams{
		Model: hub.DefaultModel, Temperature: openai.Float(0), StreamOptions: openai.ChatCompletionStreamOptionsParam{IncludeUsage: openai.Bool(true)},
	}, body.toRequestOptions()...)
	defer stream.Close()
	for chunkCount := 1; stream.Next(); chunkCount++ {
		chunk := stream.Current()
		for _, choice := range chunk.Choices {
			result.text, result.logprobs = result.text+choice.Text, append(result.logprobs, choice.Logprobs.TokenLogprobs...)
		}
		result.promptTokenCount, result.cachedTokenCount, result.relayMetadata = chunk.Usage.PromptTokens, chunk.Usage.PromptTokensDetails.CachedTokens, gjson.Get(chunk.RawJSON(), "kvrelay")
		if onChunk != nil {
			onChunk(chunkCount)
		}
	}
	result.err = stream.Err()
	return result
}

// buildPrompt returns a prompt of three full blocks and a partial one.
func buildPrompt(subject string) string {
	return strings.Repeat("The harbour was quiet, the tide was low and the boats lay on their sides in the mud. ", 5) + "Then " + subject + " came down the hill and"
}
