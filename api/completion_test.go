package api

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
)

func TestNonStreamedResponseBodies(t *testing.T) {
	server := newFixtureWithConfig(t, Config{Now: newFixedClock(time.Unix(1700000000, 0))}, fake.EmitText("Yes"))
	resp := server.post(completionsPath, `{"model":"alias","prompt":[1,2]}`, "X-Request-Id", "the-client's").assertOK()
	resp.assertField("", jsonObject{
		"id": "cmpl-" + resp.header.Get("X-Request-Id"), "object": "text_completion", "created": 1700000000, "model": "alias",
		"choices": jsonArray{jsonObject{"index": 0, "text": "Yes", "logprobs": nil, "finish_reason": "stop"}},
		"usage": jsonObject{
			"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6, "prompt_tokens_details": jsonObject{"cached_tokens": 0},
			"completion_tokens_details": jsonObject{"reasoning_tokens": 0, "accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0},
		},
		"kvrelay": jsonObject{
			"prefill": nil, "decode": nil, "blocks_loaded": 0, "blocks_bad": 0, "tokens_recomputed": 0, "preemptions": 0, "failovers": 0,
		},
	})
	secondResponse := server.post(chatPath, `{`+helloMessages+`,"max_tokens":2}`, "X-Request-Id", "the-client's").assertOK().assertField("model", fake.ModelName).
		assertField("choices", jsonArray{jsonObject{
			"index": 0, "message": jsonObject{"role": "assistant", "content": "Ye", "refusal": nil}, "logprobs": nil, "finish_reason": "length",
		}})
	if id := resp.header.Get("X-Request-Id"); id == secondResponse.header.Get("X-Request-Id") {
		t.Errorf("two requests have the id %q", id)
	}
}

func TestChatStreamChunks(t *testing.T) {
	server := newFixture(t, fake.EmitText("é!"))
	resp := server.post(chatPath, `{`+helloMessages+`,"stream":true}`).assertOK()
	id, created := resp.getField("id"), resp.getField("created")
	resp.assertEachFrame("choices.0.delta", jsonObject{"role": "assistant", "content": ""}, jsonObject{"content": "é"}, jsonObject{"content": "!"}, jsonObject{}).
		assertEachFrame("choices.0.finish_reason", nil, nil, nil, "stop").
		assertEachFrame("id", id, id, id, id).assertEachFrame("created", created, created, created, created).
		assertEachFrame("usage", missingField, missingField, missingField, missingField).
		assertEachFrame("kvrelay.failovers", missingField, missingField, missingField, 0)
	assertEqual(t, "[DONE]", resp.hasDoneEvent, true)
	assertEqual(t, "X-Accel-Buffering", resp.header.Get("X-Accel-Buffering"), "no")
}

func TestUsageIsSentInFinalChunk(t *testing.T) {
	server := newFixture(t, fake.EmitText("a"))
	resp := server.post(completionsPath, `{"prompt":[1],"stream":true,"stream_options":{"include_usage":true}}`).assertOK()
	resp.assertEachFrame("choices.*.text", jsonArray{"a"}, jsonArray{""}, jsonArray{}).assertEachFrame("kvrelay.failovers", missingField, missingField, 0).
		assertEachFrame("usage", nil, nil, resp.getField("usage")).assertField("usage.total_tokens", 3)
}

func TestStopConditions(t *testing.T) {
	for _, testCase := range []struct {
		name, fields string
		ids          []int32
		chunks       jsonArray
		finishReason string
		tokenCount   int
	}{
		{"across tokens", `"stop":"bc"`, fake.EncodeBytes("abcd"), jsonArray{"a", ""}, "stop", 3},
		{"inside a token", `"stop":"h"`, fake.EncodeText(" the the"), jsonArray{" t"}, "stop", 1},
		{"earliest match", `"stop":["c","abc"]`, fake.EncodeBytes("xabcd"), jsonArray{"x", ""}, "stop", 4},
		{"partial match is flushed", `"stop":"bc"`, fake.EncodeBytes("abd"), jsonArray{"a", "bd", ""}, "stop", 4},
		{"buffered text is flushed at max_tokens", `"stop":"bc","max_tokens":2`, fake.EncodeBytes("abc"), jsonArray{"a", "b"}, "length", 2},
		{"buffered text is flushed at EOS", `"stop":"bc"`, fake.EncodeBytes("ab"), jsonArray{"a", "b"}, "stop", 3},
		{"stop string takes precedence over max_tokens", `"stop":"b","max_tokens":2`, fake.EncodeBytes("ab"), jsonArray{"a", ""}, "stop", 2},
		{"incomplete UTF-8 character", `"max_tokens":2`, fake.EncodeBytes("aé"), jsonArray{"a", "\uFFFD"}, "length", 2},
		{"a stop token has no text", `"stop_token_ids":` + toJSON(fake.EncodeBytes("b")), fake.EncodeBytes("abc"), jsonArray{"a", ""}, "stop", 2},
		{"EOS ignored", `"ignore_eos":true,"max_tokens":3`, append(fake.EncodeText("a<|im_end|>"), fake.EncodeBytes("b")...), jsonArray{"a", "b"}, "length", 3},
		{"id outside the tokenizer vocabulary", `"max_tokens":2`, append(fake.EncodeBytes("a"), fake.VocabSize-1), jsonArray{"a", ""}, "length", 2},
	} {
		t.Run(testCase.name, func(t *testing.T) {
			server := newFixture(t, fake.EmitTokens(testCase.ids...))
			server.post(completionsPath, `{"prompt":[1],"stream":true,`+testCase.fields+`}`).assertOK().
				assertEachFrame("choices.0.text", testCase.chunks...).assertField("choices.0.finish_reason", testCase.finishReason)
			server.post(completionsPath, `{"prompt":[1],`+testCase.fields+`}`).assertOK().assertField("usage.completion_tokens", testCase.tokenCount)
		})
	}
}

// mergeChunk merges chunk into accumulated as clients do: strings and arrays are
// appended, and any other value is replaced unless the new one is null.
func mergeChunk(accumulated, chunk any) any {
	switch chunk := chunk.(type) {
	case nil:
		return accumulated
	case string:
		previous, _ := accumulated.(string)
		return previous + chunk
	case jsonArray:
		previous, _ := accumulated.(jsonArray)
		return append(append(jsonArray{}, previous...), chunk...)
	case jsonObject:
		merged, ok := accumulated.(jsonObject)
		if !ok {
			merged = jsonObject{}
		}
		for name, member := range chunk {
			merged[name] = mergeChunk(merged[name], member)
		}
		return merged
	}
	return chunk
}

func TestStreamedAndNonStreamedResponsesAreEqual(t *testing.T) {
	fragments := []string{"a", "b", " the", "é", "日", "🙂", "\n", "\xf0\x9f", "\x80"}
	generateText := func(random *rand.Rand, alphabet []string, fragmentCount int) (text string) {
		for range fragmentCount {
			text += alphabet[random.IntN(len(alphabet))]
		}
		return text
	}
	server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		random := rand.New(rand.NewPCG(req.Seed, uint64(req.Choice)))
		fake.EmitTokens(append(fake.EncodeBytes(generateText(random, fragments, random.IntN(5))), fake.EncodeText(generateText(random, fragments[:7], random.IntN(5)))...)...)(ctx, req, yield)
	})
	for i := range uint64(150) {
		random := rand.New(rand.NewPCG(i, 0))
		path, body := completionsPath, jsonObject{"prompt": jsonArray{"é", "b c"}, "echo": random.IntN(2) == 0, "logprobs": jsonArray{nil, 0, 2}[random.IntN(3)]}
		if i%2 == 0 {
			path, body = chatPath, jsonObject{"messages": jsonArray{jsonObject{"role": "user", "content": "a"}}, "logprobs": random.IntN(2) == 0}
		}
		body["seed"], body["n"], body["max_tokens"] = i, 1+random.IntN(3), 1+random.IntN(20)
		body["stop"] = jsonArray{generateText(random, fragments[:7], 2), generateText(random, fragments[:7], 1+random.IntN(2))}
		nonStreamed := server.post(path, toJSON(body)).assertOK()

		body["stream"], body["stream_options"] = true, jsonObject{"include_usage": true}
		streamed := server.post(path, toJSON(body)).assertOK().assertField("usage", nonStreamed.getField("usage"))
		mergedChoices := make(jsonArray, len(nonStreamed.getField("choices").(jsonArray)))
		for _, chunk := range streamed.frames[:len(streamed.frames)-1] {
			index := int(getJSONPath(chunk, "choices.0.index").(float64))
			mergedChoices[index] = mergeChunk(mergedChoices[index], getJSONPath(chunk, "choices.0"))
		}
		for _, choice := range mergedChoices {
			// mergeChunk concatenates a role or a finish reason that is sent twice, which fails the comparison.
			if choice := choice.(jsonObject); path == chatPath {
				choice["message"] = mergeChunk(jsonObject{"refusal": nil}, choice["delta"])
				delete(choice, "delta")
			}
		}
		assertEqual(t, toJSON(body), any(mergedChoices), nonStreamed.getField("choices"))
	}
}

func TestCompletionLogprobs(t *testing.T) {
	server := newFixture(t, fake.EmitTokens(append(fake.EncodeBytes("éa\xe2b"), fake.VocabSize-1)...))
	server.post(completionsPath, `{"prompt":[1],"logprobs":1}`).assertOK().assertField("choices.0.text", "éa\uFFFDb").assertField("choices.0.logprobs", jsonObject{
		"tokens":         jsonArray{`bytes:\xc3`, `bytes:\xa9`, "a", `bytes:\xe2`, "b", "token_id:329", "<|im_end|>"},
		"token_logprobs": jsonArray{-0.25, -0.5, -0.75, -1, -1.25, -1.5, -1.75},
		"text_offset":    jsonArray{0, 0, 1, 2, 3, 4, 4},
		"top_logprobs": jsonArray{
			jsonObject{"a": -0.1, `bytes:\xc3`: -0.25},
			jsonObject{"a": -0.1, `bytes:\xa9`: -0.5},
			jsonObject{"a": -0.1},
			jsonObject{"a": -0.1, `bytes:\xe2`: -1},
			jsonObject{"a": -0.1, "b": -1.25},
			jsonObject{"a": -0.1, "token_id:329": -1.5},
			jsonObject{"a": -0.1, "<|im_end|>": -1.75},
		},
	})
}

func TestChatLogprobs(t *testing.T) {
	server := newFixture(t, fake.EmitText("é"))
	resp := server.post(chatPath, `{`+helloMessages+`,"logprobs":true,"top_logprobs":2,"max_tokens":2}`).assertOK()
	resp.assertField("choices.0.logprobs.content.*.bytes", jsonArray{jsonArray{0xc3}, jsonArray{0xa9}}).
		assertField("choices.0.logprobs.content.0.logprob", -resp.getField("usage.prompt_tokens").(float64)/4).
		assertField("choices.0.logprobs.content.1.top_logprobs", jsonArray{
			jsonObject{"token": "a", "logprob": -0.1, "bytes": jsonArray{'a'}}, jsonObject{"token": "b", "logprob": -0.2, "bytes": jsonArray{'b'}},
		})
}

func TestRoleChunkHasNoLogprobs(t *testing.T) {
	newFixture(t, fake.EmitText("a")).post(chatPath, `{`+helloMessages+`,"logprobs":true,"max_tokens":1,"stream":true}`).assertOK().
		assertEachFrame("choices.0.delta", jsonObject{"role": "assistant", "content": ""}, jsonObject{"content": "a"}, jsonObject{}).
		assertEachFrame("choices.0.logprobs.content.0.token", missingField, "a", missingField)
}

func TestEchoComputesPromptLogprobsOnce(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	prompt := append(fake.EncodeBytes("é"), fake.EncodeText("<|im_start|>z")...)
	resp := server.post(completionsPath, `{"prompt":`+toJSON(prompt)+`,"echo":true,"logprobs":0,"max_tokens":1,"n":3}`).assertOK()
	for i := range 3 {
		choice := fmt.Sprint("choices.", i)
		resp.assertField(choice+".text", "é<|im_start|>z").
			assertField(choice+".logprobs.token_logprobs", jsonArray{nil, -0.25, -0.5, -0.75, -1}).
			assertField(choice+".logprobs.text_offset", jsonArray{0, 0, 1, 13, 14}).
			assertField(choice+".logprobs.top_logprobs.0", nil)
	}
	requests, _ := server.engine.GetRequests()
	assertEqual(t, "PromptLogprobStart", jsonArray{requests[0].PromptLogprobStart, requests[1].PromptLogprobStart, requests[2].PromptLogprobStart}, jsonArray{1, 0, 0})

	server.post(completionsPath, `{"prompt":[1,2],"echo":true,"logprobs":0,"max_tokens":0}`).assertOK().
		assertField("choices.0.logprobs.token_logprobs", jsonArray{nil, -0.25})
	server.post(completionsPath, `{"prompt":"e\u0301","echo":true}`).assertOK().assertField("choices.0.text", "e\u0301")
	assertEqual(t, "PromptLogprobStart without logprobs", server.engine.GetLastRequest().PromptLogprobStart, 0)
}

func TestCountersAreSummedOverStagesAndChoices(t *testing.T) {
	server := newFixture(t, fake.EmitEvents(fake.EmitText("b"),
		fake.NewStageEvent(engine.Prefill, "p0"), engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{CachedTokens: 2, BlocksLoaded: 1}},
		fake.NewTokenEvent("a"), fake.NewStageEvent(engine.Decode, "d0"), fake.NewStageEvent(engine.Decode, "d1"),
		engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{BlocksLoaded: 4, BlocksBad: 3, TokensRecomputed: 16, Preemptions: 2, Failovers: 1}},
	))
	for _, stream := range []bool{false, true} {
		server.post(completionsPath, fmt.Sprintf(`{"prompt":[[1,2,3],[4,5,6,7]],"n":3,"stream":%t,"stream_options":{"include_usage":true}}`, stream)).assertOK().
			assertField("usage", jsonObject{
				"prompt_tokens": 7, "completion_tokens": 18, "total_tokens": 25, "prompt_tokens_details": jsonObject{"cached_tokens": 4},
				"completion_tokens_details": jsonObject{"reasoning_tokens": 0, "accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0},
			}).
			assertField("kvrelay", jsonObject{
				"prefill": "p0", "decode": "d1", "blocks_loaded": 30, "blocks_bad": 18, "tokens_recomputed": 96, "preemptions": 12, "failovers": 6,
			})
	}
}

func TestChoicesAreIndexedByPrompt(t *testing.T) {
	server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		fake.EmitText(fmt.Sprint(req.Prompt, req.Choice, req.Seed))(ctx, req, yield)
	})
	server.post(completionsPath, `{"prompt":[[8],[9]],"n":2,"seed":5}`).assertOK().
		assertField("choices.*.text", jsonArray{"[8] 0 5", "[8] 1 5", "[9] 0 5", "[9] 1 5"}).assertField("choices.*.index", jsonArray{0, 1, 2, 3})
}

func (f *fixture) assertRunningCount(expected int) {
	f.t.Helper()
	synctest.Wait()
	_, runningCount := f.engine.GetRequests()
	assertEqual(f.t, "sequences running", runningCount, expected)
}

func TestAdditionalChoicesWaitForHandoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		handoffGate, finishGate := make(chan struct{}), make(chan struct{})
		server := newFixture(t, fake.EmitEvents(fake.WaitForGate(handoffGate, fake.EmitEvents(fake.WaitForGate(finishGate, fake.EmitTokens()), fake.NewStageEvent(engine.Decode, "d"))), fake.NewStageEvent(engine.Prefill, "p"), fake.NewTokenEvent("a")))
		pendingResponse := server.postAsync(completionsPath, `{"prompt":["a","b"],"n":3}`)
		server.assertRunningCount(2)
		close(handoffGate)
		server.assertRunningCount(6)
		close(finishGate)
		(<-pendingResponse).assertOK().assertField("usage.completion_tokens", 12)
	})
}

func TestConcurrentSequencesPerRequestAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		finishGate := make(chan struct{})
		server := newFixture(t, fake.EmitEvents(fake.WaitForGate(finishGate, fake.EmitTokens()), fake.NewTokenEvent("a"), fake.NewTokenEvent("b")))
		manyChoicesResponse := server.postAsync(completionsPath, `{"prompt":"a","n":100}`)
		server.assertRunningCount(32)
		manyPromptsResponse := server.postAsync(completionsPath, `{"n":2,"prompt":`+buildJSONArray(`"a"`, 100)+`}`)
		server.assertRunningCount(64)
		close(finishGate)
		(<-manyChoicesResponse).assertOK().assertField("usage.completion_tokens", 300)
		(<-manyPromptsResponse).assertOK().assertField("usage.completion_tokens", 600)
	})
}

func TestStreamStartsChoicesInIndexOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
			time.Sleep([]time.Duration{0, 20, 10}[req.Choice] * time.Second)
			fake.EmitText("ab")(ctx, req, yield)
		})
		resp := server.post(chatPath, `{`+helloMessages+`,"n":3,"stream":true}`).assertOK().assertEachFrame("choices.0.index", 0, 0, 0, 1, 2, 2, 2, 1, 1)
		resp.assertEachFrame("choices.0.delta.content", "a", "b", missingField, "a", "a", "b", missingField, "b", missingField) // Choice 2's deltas were deferred.
		assertEqual(t, "pings while the last choice waits", strings.Count(resp.body, ": ping"), 1)
	})
}

func TestStreamDefersABoundedNumberOfDeltasForADelayedChoice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expectedText := strings.Repeat("a", 300)
		server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
			time.Sleep([]time.Duration{0, 2, 1}[req.Choice] * time.Second)
			fake.EmitText(expectedText)(ctx, req, yield)
		})
		server.installLongContext(3, func(*inference.Model) {})
		var startOrder, finishOrder []int64
		texts, roles := map[int64]string{}, map[int64]string{}
		for line := range strings.Lines(server.post(chatPath, `{`+helloMessages+`,"n":3,"stream":true}`).assertOK().body) {
			if data, ok := strings.CutPrefix(line, "data: {"); ok {
				choice := gjson.Get("{"+data, "choices.0")
				index := choice.Get("index").Int()
				if _, hasStarted := texts[index]; !hasStarted {
					startOrder = append(startOrder, index)
				}
				if choice.Get("finish_reason").Str != "" {
					finishOrder = append(finishOrder, index)
				}
				if index == 1 && texts[2] == "" {
					assertEqual(t, "delta of choice 1 before choice 2 has text", choice.Get("delta").Raw, "{}")
				}
				texts[index], roles[index] = texts[index]+choice.Get("delta.content").Str, roles[index]+choice.Get("delta.role").Str
			}
		}
		assertEqual(t, "start and finish order", [][]int64{startOrder, finishOrder}, [][]int64{{0, 1, 2}, {0, 2, 1}})
		for index := range int64(3) {
			assertEqual(t, "role and text", roles[index]+texts[index], "assistant"+expectedText)
		}
	})
}
