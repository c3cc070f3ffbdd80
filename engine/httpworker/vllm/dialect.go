// Package vllm is the [httpworker.Dialect] of vLLM servers, and continues token
// sequences on them through /v1/completions.
//
// vLLM's sampler draws from a hash of the seed, the position and the token, so every stage of a sequence
// has the same seed. A stage continues the output of earlier ones in one of three ways:
//
//   - It appends the delivered tokens to the prompt. That is exact only in tokens mode without a
//     grammar, frequency penalty or presence penalty, because those ignore the prompt.
//   - It sends the original request with the delivered tokens as a forced prefix, if the worker has
//     the logits processor of kvrelay's Python package.
//   - It sends the original request alone.
//
// In the last two, the gateway compares the replayed output with the delivered one, and a difference
// is an [engine.ErrDiverged]. A prefill stage delivers its token only if one of the first two can
// follow, and never with NIXL, whose decode stage must have exactly the prefill stage's prompt.
package vllm

import (
	"encoding/hex"
	"fmt"
	"maps"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/relay"
	"kvrelay/internal/chat"
	"kvrelay/internal/rawjson"
	"kvrelay/internal/telemetry"
	"kvrelay/internal/tokenizer"
)

// reservedArgPrefix starts the names in vllm_xargs that only the gateway may set.
const reservedArgPrefix = "kvrelay_"

// batchPriority is the priority of a batch tenant's requests; the others have vLLM's default, 0.
// Lower values run first, and vLLM subtracts 1 for the later turns of a response with built-in tools.
// Without --scheduling-policy priority it accepts and ignores the field, although its schema describes an error.
const batchPriority = "10"

// A Dialect holds the settings of one model's vLLM servers.
type Dialect struct {
	// ModelNames are the accepted names of the model, in order of preference.
	ModelNames []string
	// Tokenizer, if not nil, must match each server's tokenizer.
	Tokenizer *tokenizer.Tokenizer
	// Processor, if not nil, has the chat template that is compared with each server's. A difference is a warning,
	// or an error if RequiresSameTemplate is set.
	Processor            *chat.Processor
	RequiresSameTemplate bool
	// UsesNIXL hands prompts off with kv_transfer_params, and not through the store.
	UsesNIXL    bool
	MediaPolicy httpworker.MediaPolicy
}

// NewBackend returns the backend of relayConfig.Pool, whose workers must all be [httpworker.Worker]s of this dialect.
func (d *Dialect) NewBackend(relayConfig relay.Config, counters *telemetry.CacheCounters) engine.Backend {
	relayConfig.Capabilities = engine.Capabilities{HandOffCanBeSlow: true, GrammarFormat: engine.GrammarStructuredOutputs}
	model := &httpworker.Model{Relay: relay.New(relayConfig), Pool: relayConfig.Pool, Dialect: d, Counters: counters}
	return engine.Backend{Engine: tokenEngine{model, d.UsesNIXL}, Forwarder: model, Capabilities: relayConfig.Capabilities}
}

// BuildRequest implements [httpworker.Dialect]. It overrides the fields that clients must not set.
func (d *Dialect) BuildRequest(input httpworker.StageInput) []byte {
	patch := httpworker.JSONPatch{"model": httpworker.QuoteJSON(input.Model)}
	maps.Copy(patch, input.Patch)
	if !engine.IsGenerationPath(input.Path) && !engine.IsPoolingPath(input.Path) {
		return patch.Apply(input.Body)
	}
	patch["cache_salt"] = httpworker.QuoteJSON(hex.EncodeToString(input.RootHash[:]))
	patch["kv_transfer_params"], patch["ec_transfer_params"], patch["priority"] = input.HandOffParams, nil, nil
	if input.Share.IsBatch() {
		patch["priority"] = []byte(batchPriority)
	}
	if input.Role == engine.Prefill {
		d.patchPrefillStage(patch, &input)
	}
	if len(input.ForcedPrefixes) > 0 {
		patch["vllm_xargs"] = buildExtraArgs(&input)
	}
	return patch.Apply(input.Body)
}

// patchPrefillStage limits the output. A stage that streams its first token generates two: at the
// last token, vLLM's parsers and stop strings release the text that they hold back.
func (d *Dialect) patchPrefillStage(patch httpworker.JSONPatch, input *httpworker.StageInput) {
	body, tokenLimit := rawjson.ParseObject(input.Body), []byte("2")
	if !input.StreamsFirstToken {
		tokenLimit = []byte("1")
		maps.Copy(patch, httpworker.JSONPatch{"stream": []byte("false"), "stream_options": nil, "min_tokens": nil, "n": nil})
	} else if body.Get("min_tokens").Int() > 2 {
		patch["min_tokens"] = tokenLimit
	}
	for path, limitField := range map[string]string{
		engine.PathCompletions: "max_tokens", engine.PathChat: "max_completion_tokens", engine.PathResponses: "max_output_tokens",
		engine.PathMessages: "max_tokens",
	} {
		if path == input.Path || body.Get(limitField).Exists() {
			patch[limitField] = tokenLimit
		}
	}
	if input.Path == engine.PathMessages && body.Get("thinking").Get("type").Str == "enabled" {
		patch["thinking"] = []byte(`{"type":"adaptive"}`) // It renders the same prompt, and has no budget that must be below max_tokens.
	}
	if d.UsesNIXL {
		patch["kv_transfer_params"] = []byte(`{"do_remote_decode":true,"do_remote_prefill":false}`)
	}
}

// buildExtraArgs returns the request's vllm_xargs with its forced prefixes. The logits processor
// identifies a choice by its seed, which is the request's seed plus the choice index.
func buildExtraArgs(input *httpworker.StageInput) []byte {
	seed, prefixArgs := gjson.ParseBytes(input.Patch["seed"]).Int(), httpworker.JSONPatch{}
	for choiceIndex, tokenIDs := range input.ForcedPrefixes {
		prefixArgs[fmt.Sprint(reservedArgPrefix, "forced_prefix:", seed+int64(choiceIndex))] = tokenIDs
	}
	if clientArgs := gjson.GetBytes(input.Body, "vllm_xargs"); clientArgs.IsObject() {
		return prefixArgs.Apply([]byte(clientArgs.Raw))
	}
	return prefixArgs.Apply([]byte("{}"))
}
