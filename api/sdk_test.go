// The race detector would need its own build of the SDK, which takes longer than all its tests.
//go:build !race

package api

import (
	"errors"
	"net/http/httptest"
	"strings"
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/inference/fake"

	"github.com/openai/openai-go/v4"
	"github.com/openai/openai-go/v4/option"
)

func newSDKClient(t *testing.T, script fake.Script) *openai.Client {
	server := httptest.NewServer(newFixtureWithConfig(t, Config{Keys: []string{"k"}}, script).withReasoning())
	t.Cleanup(server.Close)
	return new(openai.NewClient(
		option.WithBaseURL(server.URL+"/v1"), option.WithUnsafeAllowHTTP(), option.WithAPIKey("k"), option.WithMaxRetries(0),
	))
}

func newSDKChatParams() openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{
		Model:    fake.ModelName,
		Messages: []openai.ChatCompletionMessageParamUnion{openai.DeveloperMessage("Be brief."), openai.UserMessage("Hi")},
	}
}

func TestSDKAccumulatedStreamEqualsNonStreamedResponse(t *testing.T) {
	client, params := newSDKClient(t, fake.EmitText("Olá 🙂")), newSDKChatParams()
	params.N, params.Logprobs, params.TopLogprobs = openai.Int(2), openai.Bool(true), openai.Int(2)
	nonStreamed := must(client.Chat.Completions.New(t.Context(), params))

	params.StreamOptions.IncludeUsage = openai.Bool(true)
	stream := client.Chat.Completions.NewStreaming(t.Context(), params)
	defer stream.Close()
	var accumulator openai.ChatCompletionAccumulator
	var finished []string
	for stream.Next() {
		if !accumulator.AddChunk(stream.Current()) {
			t.Fatalf("the accumulator rejected %s", stream.Current().RawJSON())
		}
		if content, ok := accumulator.JustFinishedContent(); ok {
			finished = append(finished, content)
		}
	}
	if err := stream.Err(); err != nil {
		t.Fatal(err)
	}
	assertEqual(t, "finished content", finished, []string{"Olá 🙂", "Olá 🙂"})

	for _, completion := range []*openai.ChatCompletion{nonStreamed, &accumulator.ChatCompletion} {
		assertEqual(t, "choices and tokens", jsonArray{len(completion.Choices), completion.Usage.CompletionTokens}, jsonArray{2, int64(20)})
		for _, choice := range completion.Choices {
			var tokenBytes []byte
			for _, token := range choice.Logprobs.Content {
				for _, b := range token.Bytes {
					tokenBytes = append(tokenBytes, byte(b))
				}
			}
			assertEqual(t, "choice", jsonArray{choice.Message.Content, choice.FinishReason, string(tokenBytes)}, jsonArray{"Olá 🙂", "stop", "Olá 🙂<|im_end|>"})
		}
	}
}

func TestSDKCompletionsAndModels(t *testing.T) {
	client := newSDKClient(t, fake.EmitText("b.c"))
	params := openai.CompletionNewParams{
		Model: fake.ModelName, Echo: openai.Bool(true), Logprobs: openai.Int(1),
		Prompt: openai.CompletionNewParamsPromptUnion{OfString: openai.String("a")},
		Stop:   openai.CompletionNewParamsStopUnion{OfString: openai.String(".")},
	}
	assertEqual(t, "text", must(client.Completions.New(t.Context(), params)).Choices[0].Text, "ab")

	stream := client.Completions.NewStreaming(t.Context(), params)
	defer stream.Close()
	var streamed strings.Builder
	for stream.Next() {
		streamed.WriteString(stream.Current().Choices[0].Text)
	}
	assertEqual(t, "streamed text and error", jsonArray{streamed.String(), stream.Err()}, jsonArray{"ab", nil})

	assertEqual(t, "models", len(must(client.Models.List(t.Context())).Data), 2)
	assertEqual(t, "model", must(client.Models.Get(t.Context(), fake.ModelName)).ID, fake.ModelName)
}

func TestSDKReportsErrors(t *testing.T) {
	client, params := newSDKClient(t, fake.EmitEvents(fake.ReturnError(engine.ErrStopped), fake.NewTokenEvent("a"))), newSDKChatParams()
	stream := client.Chat.Completions.NewStreaming(t.Context(), params)
	defer stream.Close()
	assertEqual(t, "chunks", jsonArray{stream.Next(), stream.Next()}, jsonArray{true, false})
	if stream.Err() == nil {
		t.Error("the SDK reported no error for an aborted stream")
	}

	params.Temperature = openai.Float(3)
	_, err := client.Chat.Completions.New(t.Context(), params)
	apiErr, ok := errors.AsType[*openai.Error](err)
	if !ok {
		t.Fatalf("actual error %v, expected an *openai.Error", err)
	}
	assertEqual(t, "error", jsonArray{apiErr.StatusCode, apiErr.Param, apiErr.Message}, jsonArray{400, "temperature", "'temperature' must be at most 2."})
}
