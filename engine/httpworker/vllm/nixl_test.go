package vllm_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"kvrelay/engine"
)

const remoteDecodeParams = `{"do_remote_decode":true,"do_remote_prefill":false}`

func TestTransferParamsReachDecodeStageUnchanged(t *testing.T) {
	for mode, sendRequest := range map[string]func(*fixture){
		"tokens": func(fixture *fixture) {
			fixture.assertEqual("token ids", fixture.runSequence(buildRecordedRequest()).tokenIDs, getRecordedTokens())
		},
		"passthrough": func(fixture *fixture) {
			fixture.decode.setResponse(chatPath, loadRecording("chat").replaceText(`"kv_transfer_params":{`, `"kv_transfer_params":{"remote_host":"decode.internal",`))
			if response := fixture.sendPost("ann", chatPath, buildChatBody(`,"kv_transfer_params":{"remote_host":"elsewhere"}`)); response.Code != http.StatusOK || strings.Contains(response.Body.String(), ".internal") {
				fixture.Errorf("%d %s", response.Code, response.Body)
			}
		},
	} {
		t.Run(mode, func(t *testing.T) {
			runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
				sendRequest(fixture)
				prefillRequest, decodeRequest := fixture.getOnlyRequest(fixture.prefill), fixture.getOnlyRequest(fixture.decode)
				fixture.assertFields(prefillRequest.Result, "kv_transfer_params", remoteDecodeParams)
				fixture.assertFields(decodeRequest.Result, "kv_transfer_params", nixlTransferParams, "prompt", prefillRequest.Get("prompt").Raw)
				fixture.assertEqual("X-Request-Id", decodeRequest.header.Get("X-Request-Id"), prefillRequest.header.Get("X-Request-Id"))
			})
		})
	}
}

func TestTransferParamsAreNotResentOnFailover(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
		fixture.decode.setResponse("/v1/completions", loadRecording("decode").sliceEvents(0, 0, endWithAbort))
		actual := fixture.runSequence(buildRecordedRequest())
		fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.stageWorkers}, []any{nil, getRecordedTokens(), []string{"prefill-0", "decode-0", "prefill-0"}})
		fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "kv_transfer_params", nixlTransferParams)
		fixture.assertFields(fixture.prefill.getClientRequests()[1].Result, "kv_transfer_params", "")
	})
}

func TestMultipleSequencesDoNotShareTransferParams(t *testing.T) {
	longPrompt := `"` + strings.Repeat("tide ", 40) + `"`
	for body, path := range map[string]string{
		buildChatBody(`,"n":2`):                              chatPath,
		buildChatBody(`,"use_beam_search":true`):             chatPath,
		`{"prompt":[` + longPrompt + `,` + longPrompt + `]}`: "/v1/completions",
	} {
		runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
			fixture.assertFields(fixture.sendPost("ann", path, body).getLastFrame(), "kvrelay.prefill", "null", "kvrelay.decode", `"decode-0"`)
			fixture.assertFields(fixture.getOnlyRequest(fixture.decode).Result, "kv_transfer_params", "")
			fixture.assertEqual("prefill requests", len(fixture.prefill.getClientRequests()), 0)
		})
	}
	runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
		req := buildRecordedRequest()
		for req.Choice = range 2 {
			fixture.runSequence(req)
		}
		fixture.assertFields(fixture.decode.getClientRequests()[1].Result, "kv_transfer_params", "")
	})
}

func TestBlocksAreFreedWhenClientCancelsDuringHandOff(t *testing.T) {
	for name, shouldStop := range map[string]func(engine.Event, context.CancelFunc) bool{
		"iteration stopped": func(ev engine.Event, _ context.CancelFunc) bool { return ev.Kind == engine.EventCounters },
		"context cancelled": func(ev engine.Event, cancel context.CancelFunc) bool {
			if ev.Stage.Role == engine.Decode {
				cancel()
			}
			return false
		},
	} {
		runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
			fixture.decode.setResponse("/v1/completions", loadRecording("decode").sliceEvents(0, 0, endWithHang))
			ctx, cancel := context.WithCancel(fixture.Context())
			defer cancel()
			for ev, err := range fixture.engine.Continue(ctx, buildRecordedRequest()) {
				if err != nil && !errors.Is(err, context.Canceled) {
					fixture.Errorf("%s: %v", name, err)
				}
				if shouldStop(*ev, cancel) {
					break
				}
			}
			synctest.Wait()
			sentRequest := fixture.getOnlyRequest(fixture.decode)
			fixture.assertFields(sentRequest.Result, "kv_transfer_params", nixlTransferParams)
			select {
			case <-sentRequest.done:
			default:
				fixture.Errorf("%s: the decode request was not cancelled", name)
			}
		})
	}
}

func TestSingleTokenCompletionPinsNoBlocks(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
		req := buildRecordedRequest()
		req.MaxLen = 71
		actual := fixture.runSequence(req)
		fixture.assertEqual("result", []any{actual.err, actual.tokenIDs, actual.stageWorkers}, []any{nil, getRecordedTokens()[:1], []string{"prefill-0"}})
		fixture.assertFields(fixture.getOnlyRequest(fixture.prefill).Result, "kv_transfer_params", "")
	})
}
