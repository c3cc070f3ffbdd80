package vllm_test

import (
	"fmt"
	"testing"
	"time"
)

func TestSlowHandOffsSkipPrefillStage(t *testing.T) {
	sendChat := func(isStream bool) func(*fixture, int) {
		return func(f *fixture, index int) {
			response := f.sendPost("ann", chatPath, buildChatBody(fmt.Sprintf(`,"stream":%t,"cache_salt":"%d"`, isStream, index)))
			f.assertEqual("status", response.Code, 200)
		}
	}
	for name, testCase := range map[string]struct {
		path, recording   string
		sendRequest       func(f *fixture, index int)
		expectedSkipCount int
	}{
		"tokens": {completionsPath, "decode", func(f *fixture, index int) {
			req := buildRecordedRequest()
			req.RootHash[0] = byte(index)
			f.assertEqual("token ids", f.runSequence(req).tokenIDs, getRecordedTokens())
		}, 2},
		"passthrough stream":            {chatPath, "chat-stream", sendChat(true), 2},
		"passthrough without streaming": {chatPath, "chat", sendChat(false), 0},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, newNIXLConfig(), func(f *fixture) {
				const requestCount = 5
				for index := range requestCount {
					response := loadRecording(testCase.recording)
					response.releaseSignal = make(chan struct{})
					time.AfterFunc(time.Second, func() { close(response.releaseSignal) })
					f.decode.setResponse(testCase.path, response)
					testCase.sendRequest(f, index)
				}
				f.assertEqual("skip count", int(f.sumCounter("kvrelay_prefill_skipped_total", "slow_handoff")), testCase.expectedSkipCount)
				f.assertEqual("prefill request count", len(f.prefill.getClientRequests()), requestCount-testCase.expectedSkipCount)
			})
		})
	}
}
