package main

import (
	"cmp"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"
)

// newVLLMMux returns handlers that respond in vLLM 0.36's format, as recorded in engine/httpworker/vllm/testdata.
func (f *fakeEngines) newVLLMMux() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, `{"object":"list","data":[{"id":%q,"object":"model","created":1799039556,"owned_by":"vllm","root":%[1]q,"max_model_len":%d}]}`, f.model, contextLen)
	})
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, "vllm:cache_config_info{block_size=\"%d\",num_gpu_blocks=\"%d\"} 1\n", blockSize, pageCount)
	})
	mux.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) { writeJSON(w, `{"version":"0.36.0"}`) })
	mux.HandleFunc("GET /kvrelay/report", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, `{"weights":"3ddaa025","batch_invariant":false,"forced_prefix":true,"namespace":null}`)
	})
	mux.HandleFunc("POST /tokenize", func(w http.ResponseWriter, r *http.Request) {
		tokenIDs, _ := json.Marshal(f.tokenizer.Encode(readJSON(r).Get("prompt").Str, false))
		writeJSON(w, `{"tokens":%s}`, tokenIDs)
	})
	mux.HandleFunc("POST /v1/completions", f.handleCompletion)
	mux.HandleFunc("POST /v1/chat/completions", f.handleCompletion)
	return mux
}

func readJSON(r *http.Request) gjson.Result {
	body, _ := io.ReadAll(r.Body) // A truncated body produces a response that loadGenerator rejects.
	return gjson.ParseBytes(body)
}

func writeJSON(w http.ResponseWriter, format string, args ...any) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, format, args...)
}

func (f *fakeEngines) handleCompletion(w http.ResponseWriter, r *http.Request) {
	req := readJSON(r).Map()
	tokenCount, isChat := int(cmp.Or(req["max_completion_tokens"].Int(), req["max_tokens"].Int())), req["messages"].Exists()
	formatEnvelopePrefix := func(object string) string {
		return fmt.Sprintf(`{"id":"cmpl-ac8c2e909946740b","object":%q,"created":1799039559,"model":%q,"choices":[`, object, f.model)
	}
	usage := fmt.Sprintf(`"usage":{"prompt_tokens":250,"total_tokens":%d,"completion_tokens":%d},"system_fingerprint":"vllm-0.36.0-b810b332"`, 250+tokenCount, tokenCount)

	if !req["stream"].Bool() { // Non-streamed requests come from measureLatency or a prefill stage, and generate one token.
		transferParams := "null"
		if req["kv_transfer_params"].Get("do_remote_decode").Bool() {
			transferParams = `{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[1,2,3],"remote_engine_id":"e","remote_host":"127.0.0.1","remote_port":5600}`
		}
		writeJSON(w, `%s{"index":0,"message":{"role":"assistant","content":%q},"logprobs":null,"finish_reason":"length","stop_reason":null}],%s,"kv_transfer_params":%s}`,
			formatEnvelopePrefix("chat.completion"), outputText, usage, transferParams)
		return
	}

	chunkPrefix := "data: " + formatEnvelopePrefix("chat.completion.chunk")
	const chunkSuffix = `}],"kv_transfer_params":null}` + "\n\n"
	tokenIDs, promptTokenIDs := "null", "null"
	if req["return_token_ids"].Bool() {
		tokenIDs, promptTokenIDs = fmt.Sprintf("[%d]", f.outputTokenID), cmp.Or(req["prompt"].Raw, "["+strings.Repeat("1234,", 249)+"1234]")
	}
	formatChunk := func(_, finishReason string) string {
		return chunkPrefix + `{"index":0,"delta":{"content":"` + outputText + `"},"logprobs":null,"finish_reason":` + finishReason + `,"token_ids":` + tokenIDs + chunkSuffix
	}
	if !isChat {
		chunkPrefix = "data: " + formatEnvelopePrefix("text_completion")
		formatChunk = func(promptTokenIDs, finishReason string) string {
			return fmt.Sprintf(`%s{"index":0,"text":%q,"logprobs":null,"finish_reason":%s,"stop_reason":null,"prompt_token_ids":%s,"token_ids":%s%s`,
				chunkPrefix, outputText, finishReason, promptTokenIDs, tokenIDs, chunkSuffix)
		}
	}
	w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	controller := http.NewResponseController(w)
	sendEvent := func(event string) {
		_, _ = io.WriteString(w, event) // A write error cancels the request's context.
		_ = controller.Flush()
	}
	if isChat {
		sendEvent(chunkPrefix + `{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}],"prompt_token_ids":` + promptTokenIDs + "}\n\n")
	}
	middleChunk := formatChunk("null", "null")
	for i := range f.generateTokens(r.Context(), tokenCount) {
		switch i {
		case tokenCount:
			sendEvent(formatChunk(promptTokenIDs, `"length"`))
		case 1:
			sendEvent(formatChunk(promptTokenIDs, "null"))
		default:
			sendEvent(middleChunk)
		}
		promptTokenIDs = "null"
	}
	if req["stream_options"].Get("include_usage").Bool() {
		sendEvent(chunkPrefix + "]," + usage + "}\n\n")
	}
	sendEvent("data: [DONE]\n\n")
}
