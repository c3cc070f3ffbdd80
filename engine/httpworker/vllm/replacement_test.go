package vllm_test

import (
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"
)

// shortenFailoverContext makes the failover target report a context length of 1,024 in place of 2,048.
func (f *fixture) shortenFailoverContext() {
	f.prefill.setResponse("/v1/models", loadRecording("models").replaceText(`"max_model_len":2048`, `"max_model_len":1024`))
	f.getDecodeMemberAfter(2 * time.Second)
}

func TestShorterContextDoesNotTruncateForwardedStream(t *testing.T) {
	chat := loadRecording("chat-stream") // Its finish reason is "length".
	for name, testCase := range map[string]struct {
		members        string
		replacement    fakeResponse
		expectedWorker string // The first worker is available again after it has broken the stream.
	}{
		"context is full":               {``, chat, "decode-0"},
		"token limit does not fit":      {`,"max_tokens":1500`, loadRecording("too-long"), "decode-0"},
		"stops within the context":      {``, chat.replaceText(`"length"`, `"stop"`), "prefill-0"},
		"reaches max_tokens":            {`,"max_tokens":3`, chat, "prefill-0"},
		"reaches max_completion_tokens": {`,"max_completion_tokens":3`, chat, "prefill-0"},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
				fixture.shortenFailoverContext()
				fixture.decode.queueResponse(chat.sliceEvents(0, 2, endWithAbort))
				fixture.prefill.setResponse(chatPath, testCase.replacement)
				response := fixture.sendPost("ann", chatPath, `{"stream":true,"messages":[]`+testCase.members+"}")
				fixture.assertEqual("requests to the shorter context", len(fixture.prefill.getClientRequests()), 1)
				fixture.assertEqual("last worker", response.getLastFrame().Get("kvrelay.decode").Str, testCase.expectedWorker)
				fixture.assertEqual("text", assembleClientView(response.Body.String()).Texts["0.delta.content"], assembleClientView(chat.body).Texts["0.delta.content"])
			})
		})
	}
}

func TestReplayOfAnotherPromptEndsWithError(t *testing.T) {
	for name, stream := range listRecordedStreams() {
		runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
			stream.second = stream.second.replaceText(`"prompt_token_ids":[`, `"prompt_token_ids":[7,`)
			response := fixture.failOver(stream, stream.first.countEvents()-3)
			fixture.assertEqual(name+": aborted, and names the cause", []bool{response.isAborted, strings.Contains(response.Body.String(), "different prompts")}, []bool{true, true})
		})
	}
}

func TestListOfOnePromptGetsSeedAndForcedPrefix(t *testing.T) {
	for _, prompt := range []string{`["a"]`, `[[1,2]]`} {
		runWithFixture(t, newForcedPrefixConfig(), func(fixture *fixture) {
			stream := listRecordedStreams()["choices"]
			stream.extraMembers = `"n":2,"prompt":` + prompt
			fixture.failOver(stream, 5)
			seed := fixture.getOnlyRequest(fixture.decode).Get("seed")
			fixture.assertEqual(prompt+": seed type", seed.Type, gjson.Number)
			fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "seed", seed.Raw, "vllm_xargs.kvrelay_forced_prefix:"+seed.Raw, "[1876,28,2531]")
		})
	}
}
