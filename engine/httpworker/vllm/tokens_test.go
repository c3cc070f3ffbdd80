package vllm_test

import (
	"cmp"
	"errors"
	"strings"
	"testing"

	"kvrelay/engine"
)

func TestTokensModeRunsPrefillThenDecode(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		req := buildRecordedRequest()
		req.MinLen, req.StopIDs, req.RootHash[0] = 74, []int32{2}, 0xab
		actual := fixture.runSequence(req)
		fixture.assertEqual("result", []any{actual.err, actual.stageWorkers, actual.tokenIDs, actual.finishReason}, []any{nil, []string{"prefill-0", "decode-0"}, getRecordedTokens(), engine.FinishLength})
		// The decode worker's response has cached_tokens 64.
		fixture.assertEqual("counters", actual.counters, engine.Counters{BlocksLoaded: 2})
		fixture.assertEqual("metrics", []float64{fixture.sumCounter("kvrelay_kv_blocks_loaded_total"), fixture.sumCounter("kvrelay_handoffs_total", "ok")}, []float64{2, 1})

		salt := `"ab` + strings.Repeat("0", 62) + `"`
		fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "stream", "true", "max_tokens", "2", "min_tokens", "2", "cache_salt", salt, "kv_transfer_params", "")
		fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "prompt.#", "71", "prompt.70", "472", "max_tokens", "5", "min_tokens", "3", "cache_salt", salt, "kv_transfer_params", "",
			"return_token_ids", "true", "stop_token_ids", "[2]", "ignore_eos", "true")
	})
}

func TestEverySamplingParameterIsSent(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		req := buildRecordedRequest()
		fixture.runSequence(req)
		fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "temperature", "0", "top_p", "1", "top_k", "0", "min_p", "0",
			"repetition_penalty", "1", "frequency_penalty", "0", "presence_penalty", "0", "logprobs", "")

		req.Seed, req.Grammar, req.Logprobs, req.TopLogprobs = 7, []byte(`{"json":{"type":"object"}}`), true, 1
		req.Sampling = engine.Sampling{
			LogitBias: map[int32]float32{5: -3}, RepetitionPenalty: 1.1, FrequencyPenalty: 0.2, PresencePenalty: 0.3, Temperature: 0.7, MinP: 0.05, TopK: 40, TopP: 0.9,
		}
		actual := fixture.runSequence(req)
		fixture.assertFields(fixture.decode.getClientRequests()[1].Result, "prompt.#", "70", "temperature", "0.7", "top_p", "0.9", "top_k", "40", "min_p", "0.05", "seed", "7",
			"repetition_penalty", "1.1", "frequency_penalty", "0.2", "presence_penalty", "0.3", "logit_bias", `{"5":-3}`,
			"logprobs", "1", "structured_outputs", string(req.Grammar), "ignore_eos", "false")
		fixture.assertEqual("second token", actual.tokens[1], engine.Token{Position: 71, ID: 378, Logprob: -4.5899105, TopCandidates: []engine.Candidate{{ID: 378, Logprob: -4.5899105}}})
	})
}

func TestUnsupportedRequestsAreRejectedBeforeSending(t *testing.T) {
	for name, modifyRequest := range map[string]func(*engine.Request){
		"oversized logit_bias": func(req *engine.Request) {
			req.Sampling.LogitBias = map[int32]float32{}
			for id := range int32(1025) {
				req.Sampling.LogitBias[id] = 1
			}
		},
		"too many StopIDs with MinLen": func(req *engine.Request) { req.StopIDs, req.MinLen = make([]int32, 200), 72 },
		"PauseAt":                      func(req *engine.Request) { req.PauseAt = 72 },
		"compiled grammar":             func(req *engine.Request) { req.Grammar = []byte{1, 0} },
	} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			req := buildRecordedRequest()
			modifyRequest(&req)
			if actual := fixture.runSequence(req); !errors.Is(actual.err, engine.ErrInvalid) || len(fixture.prefill.getClientRequests())+len(fixture.decode.getClientRequests()) > 0 {
				fixture.Errorf("%s: %v", name, actual.err)
			}
		})
	}
}

func TestPromptLogprobsWithoutGeneratedTokens(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		fixture.decode.setResponse("/v1/completions", loadRecording("scores"))
		actual := fixture.runSequence(engine.Request{Prompt: []int32{504, 3575, 282, 4649, 314}, MaxLen: 5, PromptLogprobStart: 3, Logprobs: true, TopLogprobs: 1})
		fixture.assertEqual("result", []any{actual.err, len(actual.tokenIDs), actual.finishReason}, []any{nil, 0, engine.FinishLength})
		fixture.assertEqual("prompt logprobs", actual.promptLogprobs, []engine.Token{
			{Position: 3, ID: 4649, Logprob: -1.9758654, TopCandidates: []engine.Candidate{{ID: 260, Logprob: -1.6820498}}},
			{Position: 4, ID: 314, Logprob: -1.2674274, TopCandidates: []engine.Candidate{{ID: 28, Logprob: -1.1339874}}},
		})
	})
}

func TestEchoedSequenceHasTokenIDsOnlyInLogprobs(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		fixture.decode.setResponse(completionsPath, loadRecording("echo"))
		actual := fixture.runSequence(engine.Request{Prompt: []int32{504, 3575, 282, 4649, 314}, MaxLen: 8, PromptLogprobStart: 1, Logprobs: true})
		fixture.assertEqual("result", []any{actual.err, len(actual.promptLogprobs), actual.finishReason}, []any{nil, 4, engine.FinishLength})
		fixture.assertEqual("token ids", actual.tokenIDs, []int32{7042, 30, 7042})
		fixture.assertEqual("logprob of the first generated token", actual.tokens[0].Logprob, float32(-0.75645256))
		fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "echo", "true", "return_token_ids", "false")
	})
}

// buildFailingStreams returns responses that each fail differently after two tokens.
func buildFailingStreams() map[string]fakeResponse {
	completeStream := loadRecording("decode")
	truncatedStream := completeStream.sliceEvents(0, 3, endWithAbort)
	truncatedStream.body = truncatedStream.body[:len(truncatedStream.body)-40]
	errorStream := completeStream.sliceEvents(0, 2, endWithEOF)
	errorStream.body += "data: " + strings.TrimSpace(loadRecording("chat-abort").replaceText("after shutdown", "now").body) + "\n\ndata: [DONE]\n\n"
	const thirdTokenFields = `"finish_reason":null,"stop_reason":null,"prompt_token_ids":null,"token_ids":[1695]`
	return map[string]fakeResponse{
		"aborted connection":  completeStream.sliceEvents(0, 2, endWithAbort),
		"truncated event":     truncatedStream,
		"EOF without DONE":    completeStream.sliceEvents(0, 2, endWithEOF),
		"error event":         errorStream,
		"finish_reason abort": completeStream.replaceText(thirdTokenFields, `"finish_reason":"abort","token_ids":[]`),
		"finish_reason error": completeStream.replaceText(thirdTokenFields, `"finish_reason":"error","token_ids":[]`),
		"no token ids":        completeStream.replaceText(thirdTokenFields, `"finish_reason":null`),
		"stuck engine":        completeStream.sliceEvents(0, 2, endWithHang),
	}
}

func TestFailoverNeitherSkipsNorRepeatsTokens(t *testing.T) {
	for name, failingResponse := range buildFailingStreams() {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
				req := buildRecordedRequest()
				req.Prompt, req.MinLen, req.MaxLen, req.StopIDs = req.Prompt[:10], 15, 16, []int32{2}
				req.Seed, req.Sampling = 7, engine.Sampling{Temperature: 1, RepetitionPenalty: 1.2}
				fixture.decode.setResponse("/v1/completions", failingResponse)
				fixture.prefill.setResponse("/v1/completions", loadRecording("decode").sliceEvents(2, 8, endWithEOF))
				actual := fixture.runSequence(req)
				fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.finishReason, actual.counters.Failovers}, []any{nil, getRecordedTokens(), engine.FinishLength, 1})

				failoverRequest := fixture.getOnlyRequest(fixture.prefill)
				fixture.assertFields(failoverRequest.Result, "prompt.#", "12", "prompt.10", "472", "prompt.11", "378", "max_tokens", "4", "min_tokens", "3", "seed", "7", "vllm_xargs", "")
			})
		})
	}
}

func TestDisconnectAfterLastTokenIsIgnored(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		fixture.decode.setResponse("/v1/completions", loadRecording("decode").sliceEvents(1, 6, endWithAbort))
		actual := fixture.runSequence(buildRecordedRequest())
		fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.counters}, []any{nil, getRecordedTokens(), engine.Counters{BlocksLoaded: 2}})
	})
}

func TestEveryStageOfAChoiceHasTheSameSeed(t *testing.T) {
	for _, testCase := range []struct {
		seed         int64
		choice       int
		expectedSeed string // "" for a random one
	}{{7, 0, "7"}, {7, 2, "9"}, {-3, 2, "9223372036854775807"}, {-1, 0, ""}} { // To vLLM, -1 means no seed.
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			req := buildRecordedRequest()
			req.Seed, req.Choice, req.Sampling.Temperature = uint64(testCase.seed), testCase.choice, 1
			fixture.decode.setResponse(completionsPath, loadRecording("decode").sliceEvents(0, 0, endWithAbort))
			fixture.assertEqual("token ids", fixture.runSequence(req).tokenIDs, getRecordedTokens())
			seed := fixture.getOnlyRequest(fixture.decode).Get("seed")
			if seed.Int() < 0 || !seed.Exists() {
				fixture.Errorf("seed: actual %q, expected one that is not negative", seed.Raw)
			}
			for _, sentRequest := range append(fixture.prefill.getClientRequests(), fixture.decode.getClientRequests()...) {
				fixture.assertFields(sentRequest.Result, "seed", cmp.Or(testCase.expectedSeed, seed.Raw))
			}
		})
	}
}

func TestEventsSplitAtAnyByteAreParsed(t *testing.T) {
	runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
		fragmentedResponse := loadRecording("decode").sliceEvents(1, 8, endWithEOF)
		fragmentedResponse.isWrittenPerByte = true
		fixture.decode.setResponse("/v1/completions", fragmentedResponse)
		actual := fixture.runSequence(buildRecordedRequest())
		fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.counters}, []any{nil, getRecordedTokens(), engine.Counters{BlocksLoaded: 2}})
	})
}

func TestUpstreamClientErrorIsNotRetried(t *testing.T) {
	streamedError := loadRecording("decode")
	streamedError.body = "data: " + strings.TrimSpace(loadRecording("too-long").body) + "\n\ndata: [DONE]\n\n" // Only error.code marks it as a client error.
	for _, errorResponse := range []fakeResponse{loadRecording("too-long"), streamedError} {
		runWithFixture(t, newStoreConfig(), func(fixture *fixture) {
			fixture.decode.setResponse("/v1/completions", errorResponse)
			actual := fixture.runSequence(buildRecordedRequest())
			upstreamErr, ok := errors.AsType[*engine.UpstreamError](actual.err)
			if !ok || upstreamErr.Param != "max_tokens" || len(actual.stageWorkers) != 2 || strings.Contains(actual.err.Error(), "100000") {
				fixture.Errorf("%v after %v", actual.err, actual.stageWorkers)
			}
		})
	}
}
