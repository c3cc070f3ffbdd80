package vllm_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tidwall/sjson"
)

// newNIXLPrefillResponse has transferParams in place of the fake server's own.
func newNIXLPrefillResponse(transferParams string) fakeResponse {
	response := loadRecording("chat-prefill")
	response.body = must(sjson.SetRaw(response.body, "kv_transfer_params", transferParams))
	return response
}

func TestChecksumsOfAnySizeReachOnlyDecodeWorker(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(f *fixture) {
		transferParams := must(sjson.Set(nixlTransferParams, "kv_checksums", strings.Repeat("A+/z", 1<<20)+nixlChecksums))
		f.prefill.setResponse(chatPath, newNIXLPrefillResponse(transferParams))
		response := f.sendPost("ann", chatPath, buildChatBody(`,"stream":true`))
		f.assertEqual("parameters are unchanged", f.getOnlyRequest(f.decode).Get("kv_transfer_params").Raw == transferParams, true)
		f.assertEqual("status", response.Code, 200)
		f.assertEqual("response or log mentions checksums", strings.Contains(response.Body.String()+f.log.String(), "checksums"), false)
	})
}

func TestHandOffWithoutChecksumsIsLoggedOnce(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(f *fixture) {
		f.prefill.setResponse(chatPath, newNIXLPrefillResponse(must(sjson.Delete(nixlTransferParams, "kv_checksums"))))
		for salt := range 2 {
			f.sendPost("ann", chatPath, buildChatBody(fmt.Sprintf(`,"cache_salt":"%d"`, salt)))
		}
		f.assertEqual("prefill request count", len(f.prefill.getClientRequests()), 2)
		f.assertEqual("warning count", strings.Count(f.log.String(), "enable_kv_checksum"), 1)
	})
}

func TestRejectedNIXLLoadCountsAsBadBlocks(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(f *fixture) {
		response := loadRecording("chat")
		response.body = must(sjson.SetRaw(response.body, "kv_transfer_params", `{"kvrelay":{"blocks_loaded":0,"blocks_bad":4,"tokens_recomputed":100,"preemptions":0}}`))
		f.decode.setResponse(chatPath, response)
		f.assertFields(f.sendPost("ann", chatPath, buildChatBody("")).getLastFrame(), "kvrelay.blocks_bad", "4", "kv_transfer_params", "")
		f.assertEqual("kvrelay_kv_blocks_bad_total", f.sumCounter("kvrelay_kv_blocks_bad_total"), 4.0)
	})
}
