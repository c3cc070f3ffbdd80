// The race detector would need its own build of the SDK, which takes longer than all its tests.
//go:build !race

package api

import (
	"strings"
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/inference/fake"

	"github.com/openai/openai-go/v4"
	sdkresponses "github.com/openai/openai-go/v4/responses"
)

func TestSDKAccumulatesToolCalls(t *testing.T) {
	client, params := newSDKClient(t, fake.EmitText(fullOutput)), newSDKChatParams()
	params.Seed, params.Logprobs = openai.Int(1), openai.Bool(true)
	params.Tools = []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: "weather"})}
	nonStreamed := must(client.Chat.Completions.New(t.Context(), params)).Choices[0]

	stream := client.Chat.Completions.NewStreaming(t.Context(), params)
	defer stream.Close()
	var accumulator openai.ChatCompletionAccumulator
	var finished jsonArray
	for stream.Next() {
		if !accumulator.AddChunk(stream.Current()) {
			t.Fatalf("the accumulator rejected %s", stream.Current().RawJSON())
		}
		if content, ok := accumulator.JustFinishedContent(); ok {
			finished = append(finished, content)
		}
		if call, ok := accumulator.JustFinishedToolCall(); ok {
			finished = append(finished, call.ID, call.Name, call.Arguments)
		}
	}
	calls := nonStreamed.Message.ToolCalls
	assertEqual(t, "finished content and calls", finished, jsonArray{"Wait.", calls[0].ID, "weather", limaArguments, calls[1].ID, "time", "{}"})
	assertEqual(t, "stream error, finish reason and logprob count", jsonArray{stream.Err(), accumulator.Choices[0].FinishReason, len(accumulator.Choices[0].Logprobs.Content)}, jsonArray{nil, "tool_calls", len(fullOutput) + 1})

	params.Messages = append(params.Messages, accumulator.Choices[0].Message.ToParam(), openai.ToolMessage("Fog", calls[0].ID))
	if nextTurnCalls := must(client.Chat.Completions.New(t.Context(), params)).Choices[0].Message.ToolCalls; nextTurnCalls[0].ID == calls[0].ID {
		t.Errorf("two turns have the call %s", nextTurnCalls[0].ID)
	}
}

func newSDKResponseParams() sdkresponses.ResponseNewParams {
	return sdkresponses.ResponseNewParams{
		Model: fake.ModelName, Input: sdkresponses.ResponseNewParamsInputUnion{OfString: openai.String("Hi")},
		Tools: []sdkresponses.ToolUnionParam{sdkresponses.ToolParamOfFunction("weather", jsonObject{"type": "object"}, true)},
	}
}

func TestSDKAccumulatesResponsesStream(t *testing.T) {
	client := newSDKClient(t, fake.EmitText(fullOutput))
	nonStreamed := must(client.Responses.New(t.Context(), newSDKResponseParams()))
	assertEqual(t, "the response", jsonArray{nonStreamed.Output[0].AsReasoning().Content[0].Text, nonStreamed.OutputText(), nonStreamed.Output[2].AsFunctionCall().Arguments},
		jsonArray{"Hm.", "Wait.", limaArguments})

	stream := client.Responses.NewStreaming(t.Context(), newSDKResponseParams())
	defer stream.Close()
	var accumulator sdkresponses.ResponseAccumulator
	var deltaSnapshot sdkresponses.ResponseAccumulatorSnapshot
	for stream.Next() {
		var event sdkresponses.ResponsesServerEventUnion
		if err := event.UnmarshalJSON([]byte(stream.Current().RawJSON())); err != nil {
			t.Fatal(err)
		}
		if err := accumulator.AddEvent(event); err != nil {
			t.Fatalf("%v at %s", err, event.RawJSON())
		}
		if event.Type == "response.function_call_arguments.delta" {
			deltaSnapshot = accumulator.Snapshot()
		}
	}
	assertEqual(t, "the stream", jsonArray{stream.Err(), deltaSnapshot.OutputText(), deltaSnapshot.Output[3].Name, deltaSnapshot.Output[3].Arguments}, jsonArray{nil, "Wait.", "time", "{}"})
	assertEqual(t, "total tokens", must(accumulator.ReconstructedResponse()).Usage.TotalTokens, nonStreamed.Usage.TotalTokens)
}

func TestSDKReportsAbortedResponsesStream(t *testing.T) {
	stream := newSDKClient(t, fake.EmitEvents(fake.ReturnError(engine.ErrStopped), fake.NewTokenEvent("a"))).Responses.NewStreaming(t.Context(), newSDKResponseParams())
	defer stream.Close()
	for stream.Next() {
		assertEqual(t, "response.completed was sent", stream.Current().Type == "response.completed", false)
	}
	if err := stream.Err(); err == nil || !strings.Contains(err.Error(), "shutting_down") {
		t.Errorf("actual error %v, expected shutting_down", err)
	}
}
