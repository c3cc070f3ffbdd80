package vllm_test

import (
	"crypto/rand"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/responses"
	"github.com/tidwall/gjson"

	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

const vllmBlocksLoadedMetric = "vllm:kvrelay_kv_blocks_loaded_total"

// TestRealVLLM compares a gateway's responses with those of direct requests to vLLM. Its workers
// use the standalone CPU runner, which has no forced prefix.
func TestRealVLLM(t *testing.T) {
	skipWithoutVLLM(t)
	testenv.DownloadDefaultModel(t)
	// The last two flags make every worker split a prompt into the same chunks.
	c := startCluster(t, newServerConfig(t, hub.DefaultModel, "--max-model-len", "2048", "--max-num-batched-tokens", "64", "--long-prefill-token-threshold", "32"))
	for _, mode := range []string{"tokens", "passthrough"} {
		t.Run(mode, func(t *testing.T) { c.testSDKEndpoints(t, mode) })
	}
	t.Run("sampling parameters", c.testSamplingParameters)
	t.Run("structured outputs", c.testStructuredOutputs)
	t.Run("chaos", c.testFaultTolerance)
}

// withRandomSalt returns body with a new cache_salt, so that it misses every cache.
func withRandomSalt(body jsonObject) jsonObject {
	body = maps.Clone(body)
	body["cache_salt"] = rand.Text()
	return body
}

// assertEqual tolerates vLLM's rounding, which depends on the batch. A missing or repeated token shifts all later logprobs.
func (r completionResult) assertEqual(t *testing.T, expected completionResult) {
	t.Helper()
	if r.err != nil || expected.err != nil || expected.text == "" {
		t.Errorf("error through the gateway: %v; direct error: %v; direct text: %q", r.err, expected.err, expected.text)
	} else if diff := cmp.Diff(expected.logprobs, r.logprobs, cmpopts.EquateApprox(0, 1e-3)); r.text != expected.text || diff != "" {
		t.Errorf("%s: actual %q, expected %q\n%s", r.relayMetadata, r.text, expected.text, diff)
	}
}

// buildEndpointCalls returns one SDK call per endpoint, all with the same prompt.
func buildEndpointCalls(t *testing.T) map[string]func(*openai.Client, jsonObject) completionResult {
	prompt := buildPrompt("a fisherman") + "... How does this go on?"
	chatParams := openai.ChatCompletionNewParams{
		Model: hub.DefaultModel, Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(prompt)},
		Temperature: openai.Float(0), MaxCompletionTokens: openai.Int(8),
	}
	return map[string]func(*openai.Client, jsonObject) completionResult{
		"streamed completion": func(client *openai.Client, extraFields jsonObject) completionResult {
			return streamCompletion(t, client, jsonObject{"prompt": prompt, "max_tokens": 8, "min_tokens": 8, "cache_salt": extraFields["cache_salt"]}, nil)
		},
		"chat": func(client *openai.Client, extraFields jsonObject) completionResult {
			response, err := client.Chat.Completions.New(t.Context(), chatParams, extraFields.toRequestOptions()...)
			if err != nil {
				return completionResult{err: err}
			}
			return completionResult{
				text: response.Choices[0].Message.Content, relayMetadata: gjson.Get(response.RawJSON(), "kvrelay"),
				promptTokenCount: response.Usage.PromptTokens, cachedTokenCount: response.Usage.PromptTokensDetails.CachedTokens,
			}
		},
		"streamed chat": func(client *openai.Client, extraFields jsonObject) (result completionResult) {
			extraFields["stream_options"] = jsonObject{"include_usage": true}
			stream := client.Chat.Completions.NewStreaming(t.Context(), chatParams, extraFields.toRequestOptions()...)
			defer stream.Close()
			for stream.Next() {
				chunk := stream.Current()
				for _, choice := range chunk.Choices {
					result.text += choice.Delta.Content
				}
				result.promptTokenCount, result.cachedTokenCount, result.relayMetadata = chunk.Usage.PromptTokens, chunk.Usage.PromptTokensDetails.CachedTokens, gjson.Get(chunk.RawJSON(), "kvrelay")
			}
			result.err = stream.Err()
			return result
		},
		"streamed response": func(client *openai.Client, extraFields jsonObject) (result completionResult) {
			stream := client.Responses.NewStreaming(t.Context(), responses.ResponseNewParams{
				Model: hub.DefaultModel, Input: responses.ResponseNewParamsInputUnion{OfString: openai.String(prompt)},
				Temperature: openai.Float(0), MaxOutputTokens: openai.Int(8),
			}, extraFields.toRequestOptions()...)
			defer stream.Close()
			for stream.Next() {
				response := stream.Current().Response
				result = completionResult{text: response.OutputText(), promptTokenCount: response.Usage.InputTokens, cachedTokenCount: response.Usage.InputTokensDetails.CachedTokens, relayMetadata: gjson.Get(response.RawJSON(), "kvrelay")}
			}
			result.err = stream.Err()
			return result
		},
	}
}

func (c *cluster) testSDKEndpoints(t *testing.T, mode string) {
	gateway, expectedLoadedCount := c.startGateway(t, "--mode", mode), 0.0
	gatewayClient, directClient := newSDKClient(gateway.URL, "ann"), newSDKClient(c.prefill.URL, vllmKey)
	initialLoadedCount := c.decode.ReadMetric(vllmBlocksLoadedMetric)
	for name, sendRequest := range buildEndpointCalls(t) {
		expected, actual := sendRequest(directClient, withRandomSalt(jsonObject{})), sendRequest(gatewayClient, withRandomSalt(jsonObject{}))
		t.Logf("%s: text %q, metadata %s", name, actual.text, actual.relayMetadata)
		actual.assertEqual(t, expected)
		blockCount := (expected.promptTokenCount - 1) / blockSize
		if actual.promptTokenCount != expected.promptTokenCount || actual.cachedTokenCount != 0 || blockCount < 3 || actual.relayMetadata.Get("blocks_loaded").Int() != blockCount ||
			actual.relayMetadata.Get("prefill").Str != "prefill-0" || actual.relayMetadata.Get("decode").Str != "decode-0" {
			t.Errorf("%s: actual %d of %d tokens cached, expected 0 of %d and %d blocks handed off", name, actual.cachedTokenCount, actual.promptTokenCount, expected.promptTokenCount, blockCount)
		}
		expectedLoadedCount += float64(blockCount)
	}
	if gatewayCount, workerCount := gateway.ReadMetric("kvrelay_kv_blocks_loaded_total"), c.decode.ReadMetric(vllmBlocksLoadedMetric)-initialLoadedCount; gatewayCount != expectedLoadedCount || workerCount != expectedLoadedCount {
		t.Errorf("loaded blocks: actual %v at the gateway and %v at the decode worker, expected %v", gatewayCount, workerCount, expectedLoadedCount)
	}

	body := withRandomSalt(jsonObject{"prompt": buildPrompt("a tenant"), "max_tokens": 2})
	firstResult, repeatedResult, otherTenantResult := streamCompletion(t, gatewayClient, body, nil), streamCompletion(t, gatewayClient, body, nil), streamCompletion(t, newSDKClient(gateway.URL, "bob"), body, nil)
	otherTenantResult.assertEqual(t, firstResult)
	if firstResult.cachedTokenCount != 0 || repeatedResult.cachedTokenCount != 3*blockSize || otherTenantResult.cachedTokenCount != 0 {
		t.Errorf("cached tokens: %d for the first request, %d for its repetition, and %d for another tenant", firstResult.cachedTokenCount, repeatedResult.cachedTokenCount, otherTenantResult.cachedTokenCount)
	}
	if gateway.Key = "ann"; c.decode.GetHTTPStatus("/is_paused") != http.StatusOK || gateway.GetHTTPStatus("/is_paused") != http.StatusNotFound {
		t.Error("/is_paused: expected status 200 from vLLM and 404 from the gateway")
	}
}

// testSamplingParameters covers the parameters that a hand-off could drop.
func (c *cluster) testSamplingParameters(t *testing.T) {
	gatewayClient, directClient := newSDKClient(c.startGateway(t).URL, "ann"), newSDKClient(c.prefill.URL, vllmKey)
	for name, body := range map[string]jsonObject{
		"penalties":       {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.2, "logit_bias": jsonObject{"260": 4}},
		"seed":            {"temperature": 0.9, "top_p": 0.95, "top_k": 40, "min_p": 0.01, "seed": 7},
		"no seed":         {"temperature": 0.9, "top_k": 1},
		"min_tokens":      {"min_tokens": 3, "logit_bias": jsonObject{"2": 100}},
		"one token":       {"max_tokens": 1},
		"prompt logprobs": {"echo": true},
	} {
		t.Run(name, func(t *testing.T) {
			request := withRandomSalt(jsonObject{"prompt": buildPrompt("a stranger"), "max_tokens": 8, "logprobs": 1})
			maps.Copy(request, body)
			expected := streamCompletion(t, directClient, request, nil)
			for range 2 { // The second request has no prefill stage.
				streamCompletion(t, gatewayClient, request, nil).assertEqual(t, expected)
			}
		})
	}
}

func (c *cluster) testStructuredOutputs(t *testing.T) {
	gatewayClient := newSDKClient(c.startGateway(t, "--chat-template", writeToolTemplate(t)).URL, "ann")
	schema := jsonObject{"type": "object", "properties": jsonObject{"tide": jsonObject{"enum": []string{"ebb", "flood"}}}, "required": []string{"tide"}, "additionalProperties": false}
	for path, body := range map[string]jsonObject{
		"content": {"response_format": jsonObject{"type": "json_schema", "json_schema": jsonObject{"name": "tide", "schema": schema}}},
		"tool_calls.0.function.arguments": {
			"tools":       []jsonObject{{"type": "function", "function": jsonObject{"name": "report", "strict": true, "parameters": schema}}},
			"tool_choice": "required", "parallel_tool_calls": false,
		},
	} {
		initialLoadedCount := c.decode.ReadMetric(vllmBlocksLoadedMetric)
		response, err := gatewayClient.Chat.Completions.New(t.Context(), openai.ChatCompletionNewParams{
			Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(buildPrompt("a pilot") + " asked for the tide.")}, Temperature: openai.Float(0), MaxTokens: openai.Int(60),
		}, body.toRequestOptions()...)
		if err != nil {
			t.Fatal(err)
		}
		value := strings.Join(strings.Fields(gjson.Get(response.Choices[0].Message.RawJSON(), path).Str), "")
		if value != `{"tide":"ebb"}` && value != `{"tide":"flood"}` || response.Choices[0].FinishReason == "length" {
			t.Errorf("%s does not match the schema in %s", path, response.RawJSON())
		}
		// The gateway ends a single tool call at its closing tag, before vLLM has sent its counters.
		waitUntil(t, "the decode worker to count the hand-off", func() bool { return c.decode.ReadMetric(vllmBlocksLoadedMetric) > initialLoadedCount })
	}
}
