package vllm_test

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/internal/hub"
)

// listStatefulRequests returns the recorded request with each parameter that vLLM applies only to generated tokens.
func listStatefulRequests() map[string]engine.Request {
	frequency, presence, grammar := buildRecordedRequest(), buildRecordedRequest(), buildRecordedRequest()
	frequency.Sampling.FrequencyPenalty, presence.Sampling.PresencePenalty, grammar.Grammar = 1, 1, []byte(`{"json":{}}`)
	return map[string]engine.Request{"frequency penalty": frequency, "presence penalty": presence, "grammar": grammar}
}

func formatIDs(ids []int32) string { return strings.ReplaceAll(fmt.Sprint(ids), " ", ",") }

func TestTokenSequenceSurvivesBreakAfterEveryEvent(t *testing.T) {
	requests, expectedIDs := listStatefulRequests(), getRecordedTokens()
	requests["stateless"] = buildRecordedRequest()
	for name, req := range requests {
		for _, cfg := range []workerConfig{newStoreConfig(), newForcedPrefixConfig()} {
			isAppended := name == "stateless"
			prefillTokenCount, firstEventIndex := 0, 0
			if isAppended || cfg.canForcePrefix {
				prefillTokenCount = 1
			}
			if isAppended {
				firstEventIndex = 1
			}
			for endIndex := firstEventIndex; endIndex < len(expectedIDs); endIndex++ {
				t.Run(fmt.Sprint(name, "/", cfg.canForcePrefix, "/", endIndex), func(t *testing.T) {
					runWithFixture(t, cfg, func(fixture *fixture) {
						req.Seed, req.Logprobs = 7, true
						fixture.decode.setResponse(completionsPath, loadRecording("decode").sliceEvents(firstEventIndex, endIndex, endWithAbort))
						actual := fixture.runSequence(req)
						fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.finishReason, actual.counters.Failovers}, []any{nil, expectedIDs, engine.FinishLength, 1})
						fixture.assertEqual("last logprob", actual.tokens[5].Logprob, float32(-1.1769066))

						for deliveredCount, sentRequest := range map[*int]receivedRequest{
							&prefillTokenCount: fixture.getOnlyRequest(fixture.decode), new(max(prefillTokenCount, endIndex)): fixture.prefill.getClientRequests()[1],
						} {
							promptLen, extraArgs := 70, ""
							if isAppended {
								promptLen += *deliveredCount
							} else if cfg.canForcePrefix {
								extraArgs = `{"kvrelay_forced_prefix:7":` + formatIDs(expectedIDs[:*deliveredCount]) + "}"
							}
							fixture.assertFields(sentRequest.Result, "prompt.#", fmt.Sprint(promptLen), "max_tokens", fmt.Sprint(76-promptLen), "vllm_xargs", extraArgs, "seed", "7")
						}
					})
				})
			}
		}
	}
}

func TestDivergentTokenReplayEndsWithError(t *testing.T) {
	const secondTokenFields = `"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":[378]`
	for name, replay := range map[string]fakeResponse{
		"other token":  loadRecording("decode").replaceText(`"token_ids":[1695]`, `"token_ids":[1696]`),
		"early finish": loadRecording("decode").replaceText(secondTokenFields, `"finish_reason":"stop","token_ids":[378]`),
	} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			req := listStatefulRequests()["grammar"]
			req.Prompt, req.MaxLen = req.Prompt[:10], 16
			fixture.decode.setResponse(completionsPath, loadRecording("decode").sliceEvents(0, 3, endWithAbort))
			fixture.prefill.setResponse(completionsPath, replay)
			actual := fixture.runSequence(req)
			fixture.assertEqual(name, []any{errors.Is(actual.err, engine.ErrDiverged), actual.tokenIDs, len(actual.stageWorkers)}, []any{true, getRecordedTokens()[:3], 2})
		})
	}
}

func TestPrefillStageEmitsOnlyItsFirstToken(t *testing.T) {
	mergedStream := loadRecording("prefill-stream").sliceEvents(1, 4, endWithEOF).replaceText(`"token_ids":[378]`, `"token_ids":[472,378]`)
	for name, prefillResponse := range map[string]fakeResponse{
		"one chunk per token": loadRecording("prefill-stream"),
		"one chunk":           mergedStream,
		"lost after a token":  loadRecording("prefill-stream").sliceEvents(0, 1, endWithAbort),
	} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			fixture.prefill.setResponse(completionsPath, prefillResponse)
			var roles []engine.Role
			var role engine.Role
			for ev, err := range fixture.engine.Continue(fixture.Context(), buildRecordedRequest()) {
				if fixture.assertEqual(name+": error", err, nil); ev.Kind == engine.EventStageStarted {
					role = ev.Stage.Role
				} else if ev.Kind == engine.EventToken {
					roles = append(roles, role)
				}
			}
			fixture.assertEqual(name+": roles of the tokens", fmt.Sprint(roles), "[prefill decode decode decode decode decode]")
		})
	}
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		req := buildRecordedRequest()
		req.StopIDs = getRecordedTokens()[:1]
		actual := fixture.runSequence(req)
		fixture.assertEqual("first token stops", []any{actual.tokenIDs, actual.finishReason, actual.stageWorkers}, []any{req.StopIDs, engine.FinishStop, []string{"prefill-0"}})
	})
}

func TestPendingKeyReachesDecodeStage(t *testing.T) {
	const pendingKey = `"kvrelay:kv:a:b"`
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		fixture.prefill.setResponse(completionsPath, loadRecording("prefill-stream").replaceText(`{"kvrelay":`, `{"kvrelay_pending_key":`+pendingKey+`,"kvrelay":`))
		fixture.runSequence(buildRecordedRequest())
		fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "kv_transfer_params.kvrelay_pending_key", pendingKey)

		req := buildRecordedRequest()
		req.RootHash[0] = 1
		for ev, err := range fixture.engine.Continue(fixture.Context(), req) {
			if fixture.assertEqual("error", err, nil); ev.Kind == engine.EventCounters {
				break
			}
		}
		fixture.assertEqual("decode requests after a cancelled hand-off, which holds no blocks", len(fixture.decode.getClientRequests()), 1)
	})
}

// A clientView is what a client assembles from a stream. It does not depend on how the stream is split into chunks.
type clientView struct {
	// Texts are concatenated by path, such as "0.delta.content". Repeated roles, ids and finish reasons show as repeated text.
	Texts map[string]string
	// Elements are those of the token id and logprobs arrays, by path.
	Elements  map[string][]string
	Envelopes map[string]bool
	Usage     string
}

var toolCallIDPattern = regexp.MustCompile(`chatcmpl-tool-\w{16}`)

func assembleClientView(stream string) clientView {
	view := clientView{Texts: map[string]string{}, Elements: map[string][]string{}, Envelopes: map[string]bool{}}
	var addValue func(path string, value gjson.Result)
	addValue = func(path string, value gjson.Result) {
		for name, member := range value.ForEach {
			switch memberPath := path + "." + name.Str; {
			case name.Str == "tool_calls":
				for _, call := range member.Array() {
					addValue(memberPath+call.Get("index").Raw, call)
				}
			case member.IsObject():
				addValue(memberPath, member)
			case member.IsArray():
				for _, element := range member.Array() {
					view.Elements[memberPath] = append(view.Elements[memberPath], roundNumbers(element.Raw))
				}
			case member.Str != "":
				view.Texts[memberPath] += member.Str
			}
		}
	}
	for line := range strings.Lines(stream) {
		if !strings.HasPrefix(line, "data: {") {
			continue
		}
		chunk := gjson.Parse(strings.TrimPrefix(line, "data: "))
		view.Envelopes[chunk.Get("[id,object,created,model,error.code]").Raw] = true
		view.Usage += chunk.Get("usage.total_tokens").Raw
		if promptIDs := chunk.Get("prompt_token_ids"); promptIDs.IsArray() {
			view.Texts["prompt_token_ids"] += promptIDs.Raw
		}
		for _, choice := range chunk.Get("choices").Array() {
			addValue(choice.Get("index").Raw, choice)
		}
	}
	return view
}

var fractionPattern = regexp.MustCompile(`-?\d+\.\d+(e-\d+)?`)

// roundNumbers removes the last digits of logprobs, which depend on the batch and on the cached prefix.
func roundNumbers(text string) string {
	return fractionPattern.ReplaceAllStringFunc(text, func(number string) string { return fmt.Sprintf("%.1f", gjson.Parse(number).Num) })
}

// A recordedStream is a request and two recordings of it, with different ids and chunks.
type recordedStream struct {
	path, extraMembers string
	first, second      fakeResponse
}

func listRecordedStreams() map[string]recordedStream {
	const choicesMembers = `"prompt":"a","n":2,"logprobs":0`
	return map[string]recordedStream{
		"chat":           {chatPath, `"messages":[]`, loadRecording("chat-stream"), loadRecording("chat-stream").replaceText(`"created":1`, `"created":2`)},
		"tool":           {chatPath, `"messages":[]`, loadRecording("tool"), loadRecording("tool-merged")},
		"merged tool":    {chatPath, `"messages":[]`, loadRecording("tool-merged"), loadRecording("tool")},
		"choices":        {completionsPath, choicesMembers, loadRecording("choices"), loadRecording("choices-merged")},
		"merged choices": {completionsPath, choicesMembers, loadRecording("choices-merged"), loadRecording("choices")},
	}
}

var tokenIDsPattern = regexp.MustCompile(`token_ids":\[.*?\]`)

func (r fakeResponse) removeTokenIDs() fakeResponse {
	r.body = tokenIDsPattern.ReplaceAllString(r.body, `token_ids":null`)
	return r
}

var chatLogprobsPattern = regexp.MustCompile(`\{"content":\[.*\]\},"finish_reason"`)

func (r fakeResponse) removeChatLogprobs() fakeResponse {
	r.body = chatLogprobsPattern.ReplaceAllString(r.body, `null,"finish_reason"`)
	return r
}

// failOver sends stream's request. Its first worker breaks after eventCount events, and the other responds with stream.second.
func (f *fixture) failOver(stream recordedStream, eventCount int) apiResponse {
	f.decode.setResponse(stream.path, stream.first.sliceEvents(0, eventCount, endWithAbort))
	f.prefill.setResponse(stream.path, stream.second)
	return f.sendPost("ann", stream.path, `{"stream":true,"stream_options":{"include_usage":true},`+stream.extraMembers+"}")
}

func TestForwardedStreamSurvivesBreakAfterEveryEvent(t *testing.T) {
	for name, recording := range listRecordedStreams() {
		for _, idMode := range []string{"requested", "hidden", "unavailable"} {
			stream, expectedStream := recording, recording.first.replaceText(hub.DefaultModel, "m")
			switch idMode {
			case "requested":
				stream.extraMembers += `,"return_token_ids":true`
			case "unavailable": // as with include_reasoning false, or echo
				stream.first, stream.second = stream.first.removeTokenIDs(), stream.second.removeTokenIDs()
				stream.first, stream.second, expectedStream = stream.first.removeChatLogprobs(), stream.second.removeChatLogprobs(), expectedStream.removeChatLogprobs()
				fallthrough
			default:
				expectedStream = expectedStream.removeTokenIDs()
			}
			for eventCount := range stream.first.countEvents() {
				t.Run(fmt.Sprint(name, "/", idMode, "/", eventCount), func(t *testing.T) {
					runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
						response := fixture.failOver(stream, eventCount)
						// Either worker may have generated an id, but the client must get only one.
						actual := assembleClientView(toolCallIDPattern.ReplaceAllString(response.Body.String(), "ID"))
						expected := assembleClientView(toolCallIDPattern.ReplaceAllString(expectedStream.body, "ID"))
						if eventCount == 0 {
							expected.Envelopes = assembleClientView(stream.second.replaceText(hub.DefaultModel, "m").body).Envelopes
						}
						fixture.assertEqual("stream", actual, expected)
						fixture.assertFields(response.getLastFrame(), "kvrelay.failovers", "1")
						fixture.assertEqual("[DONE] count", strings.Count(response.Body.String(), "[DONE]"), 1)
					})
				})
			}
		}
	}
}

func TestForwardedStreamSurvivesBreakDuringReplay(t *testing.T) {
	stream := listRecordedStreams()["choices"]
	for eventCount := range stream.second.countEvents() {
		runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
			fixture.decode.queueResponse(stream.first.sliceEvents(0, 5, endWithAbort))
			fixture.prefill.setResponse(stream.path, stream.second.sliceEvents(0, eventCount, endWithAbort))
			fixture.decode.setResponse(stream.path, stream.first)
			response := fixture.sendPost("ann", stream.path, `{"stream":true,"stream_options":{"include_usage":true},"return_token_ids":true,`+stream.extraMembers+"}")
			fixture.assertEqual(fmt.Sprint("stream after ", eventCount, " events"), assembleClientView(response.Body.String()), assembleClientView(stream.first.replaceText(hub.DefaultModel, "m").body))
			fixture.assertFields(response.getLastFrame(), "kvrelay.failovers", "2")
		})
	}
}

func TestForwardedFailoverForcesEachChoicesTokens(t *testing.T) {
	const forcedArgs = `{"mine":1,"kvrelay_forced_prefix:7":[1876,28,2531],"kvrelay_forced_prefix:8":[284,1876]}`
	for _, testCase := range []struct {
		cfg                   workerConfig
		members, expectedArgs string
	}{
		{newForcedPrefixConfig(), `"prompt":"a","n":2,"seed":7`, forcedArgs},
		{newStoreConfig(), `"prompt":"a","n":2,"seed":7`, `{"mine":1}`},
		{newForcedPrefixConfig(), `"prompt":"a","n":2,"seed":"7"`, `{"mine":1}`},
		{newForcedPrefixConfig(), `"prompt":"a","n":2,"seed":7,"echo":true`, `{"mine":1}`},
		{newForcedPrefixConfig(), `"prompt":["a","b"],"seed":7`, `{"mine":1}`},
	} {
		runWithFixture(t, testCase.cfg, func(fixture *fixture) {
			stream := listRecordedStreams()["choices"]
			stream.extraMembers = testCase.members + `,"vllm_xargs":{"mine":1}`
			fixture.assertFields(fixture.failOver(stream, 5).getLastFrame(), "kvrelay.failovers", "1")
			fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "vllm_xargs", testCase.expectedArgs)
		})
	}
}

func TestForwardedRequestGetsOneSeed(t *testing.T) {
	for members, isSeeded := range map[string]bool{
		`"prompt":"a","n":2`: true, `"prompt":"a","n":2,"seed":null`: true, `"prompt":"a","n":2,"seed":-1`: true,
		`"prompt":["a","a"]`: false, // With one seed, both prompts would get the same sample.
	} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			stream := listRecordedStreams()["choices"]
			stream.extraMembers = members
			fixture.failOver(stream, 5)
			seed := fixture.getOnlyRequest(fixture.decode).Get("seed")
			fixture.assertEqual(members+" has a seed", seed.Type == gjson.Number && seed.Int() >= 0, isSeeded)
			fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "seed", seed.Raw)
		})
	}
}

func TestDivergentForwardedReplayEndsWithError(t *testing.T) {
	chat, choices, tool := loadRecording("chat-stream"), loadRecording("choices"), loadRecording("tool")
	const chatMembers, choicesMembers = `"messages":[]`, `"prompt":"a","n":2`
	chatWithoutIDs := chat.removeTokenIDs()
	for name, testCase := range map[string]struct {
		recordedStream
		eventCount int
	}{
		"token with the same text":  {recordedStream{chatPath, chatMembers, chat, chat.replaceText("[216]", "[217]")}, 3},
		"text without token ids":    {recordedStream{chatPath, chatMembers, chatWithoutIDs, chatWithoutIDs.replaceText(`"The"`, `"Thy"`)}, 3},
		"other field without ids":   {recordedStream{chatPath, chatMembers, chatWithoutIDs, chatWithoutIDs.replaceText(`"content":"The"`, `"reasoning":"The"`)}, 3},
		"early finish":              {recordedStream{chatPath, chatMembers, chat, chat.replaceText(`null,"token_ids":[504]`, `"stop","token_ids":[504]`)}, 3},
		"tool name":                 {recordedStream{chatPath, chatMembers, tool, tool.replaceText(`"name":"report"`, `"name":"repeat"`)}, 25},
		"finished choice continues": {recordedStream{completionsPath, choicesMembers, choices, choices.replaceText(`"stop","stop_reason":" seven,","prompt_token_ids":null,"token_ids":[28]`, `null,"token_ids":[28,5]`)}, 16},
	} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			response := fixture.failOver(testCase.recordedStream, testCase.eventCount)
			fixture.assertFields(response.getLastFrame(), "error.code", `"no_worker"`)
			fixture.assertEqual(name+": aborted, and names the cause", []bool{response.isAborted, strings.Contains(response.Body.String(), "did not reproduce")}, []bool{true, true})
			deliveredEvents := testCase.first.removeTokenIDs().sliceEvents(0, testCase.eventCount, endWithEOF)
			fixture.assertEqual(name+": texts", assembleClientView(response.Body.String()).Texts, assembleClientView(deliveredEvents.body).Texts)
		})
	}
}

func TestChunkWithOnlyHiddenTokenIDsIsDropped(t *testing.T) {
	runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
		stream := loadRecording("chat-stream").replaceText(`{"content":"The"}`, "{}")
		response := fixture.failOver(recordedStream{chatPath, `"messages":[],"seed":7`, stream, stream}, 3)
		fixture.assertEqual("chunk count", len(response.frames), 4)
		fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "vllm_xargs", `{"kvrelay_forced_prefix:7":[504,216]}`)
	})
}

func TestStreamWithMissingChoiceFailsOver(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		firstChoice := loadRecording("choices")
		firstChoice.body = regexp.MustCompile(`data: .*"index":1.*\n\n`).ReplaceAllString(firstChoice.body, "")
		fixture.decode.setResponse(completionsPath, firstChoice)
		fixture.prefill.setResponse(completionsPath, loadRecording("choices"))
		response := fixture.sendPost("ann", completionsPath, `{"prompt":"a","n":2,"stream":true}`)
		fixture.assertEqual("texts", assembleClientView(response.Body.String()).Texts, assembleClientView(loadRecording("choices").body).Texts)
	})
}

func TestForwardedPrefillStageEmitsItsToken(t *testing.T) {
	const forcedArgs = `{"kvrelay_forced_prefix:7":[504]}`
	for _, testCase := range []struct {
		cfg                   workerConfig
		members, expectedArgs string
	}{
		{newForcedPrefixConfig(), ``, forcedArgs},
		{newForcedPrefixConfig(), `,"max_tokens":1966,"min_tokens":5`, forcedArgs}, // The prompt has 82 tokens, and the context 2,048.
		{newForcedPrefixConfig(), `,"max_tokens":1967`, ""},
		{newForcedPrefixConfig(), `,"max_tokens":3,"max_completion_tokens":1967`, ""},
		{newForcedPrefixConfig(), `,"max_tokens":"many","max_completion_tokens":3`, ""},
		{newForcedPrefixConfig(), `,"min_tokens":1967`, ""},
		{newForcedPrefixConfig(), `,"max_tokens":3,"min_tokens":4`, ""},
		{newForcedPrefixConfig(), `,"max_tokens":1`, ""},
		{newForcedPrefixConfig(), `,"echo":true`, ""},
		{newForcedPrefixConfig(), `,"truncate_prompt_tokens":-1`, ""},
		{newStoreConfig(), ``, ""},
		{newNIXLConfig(), ``, ""},
	} {
		runWithFixture(t, testCase.cfg, func(fixture *fixture) {
			response := fixture.sendPost("ann", chatPath, buildChatBody(`,"stream":true,"seed":7`+testCase.members))
			actual := assembleClientView(response.Body.String())
			fixture.assertEqual(testCase.members+": texts", actual.Texts, assembleClientView(loadRecording("chat-stream").removeTokenIDs().body).Texts)
			fixture.assertEqual(testCase.members+": envelope count", len(actual.Envelopes), 1)
			fixture.assertEqual(testCase.members+": vllm_xargs", fixture.getOnlyRequest(fixture.decode).Get("vllm_xargs").Raw, testCase.expectedArgs)
			fixture.assertFields(response.getLastFrame(), "kvrelay.prefill", `"prefill-0"`, "kvrelay.failovers", "0")
		})
	}
}

func TestForwardedPrefillStageMayBreakAfterEveryEvent(t *testing.T) {
	prefillStream := loadRecording("chat-prefill-stream")
	for eventCount := range prefillStream.countEvents() {
		runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
			fixture.prefill.setResponse(chatPath, prefillStream.sliceEvents(0, eventCount, endWithAbort))
			response := fixture.sendPost("ann", chatPath, buildChatBody(`,"stream":true`))
			fixture.assertEqual("status", response.Code, http.StatusOK)
			fixture.assertEqual(fmt.Sprint("texts after ", eventCount, " events"), assembleClientView(response.Body.String()).Texts, assembleClientView(loadRecording("chat-stream").removeTokenIDs().body).Texts)
		})
	}
}
