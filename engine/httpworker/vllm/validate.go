package vllm

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/internal/rawjson"
)

// These are the limits of vLLM's GPU sampler, in tokens. vLLM checks them only inside its engine, where a violation is fatal.
const (
	maxLogitBias  = 1024
	maxAllowedIDs = 1024
	// maxStopIDs applies only while min_tokens suppresses stop tokens. It reserves 16 for the model's stop tokens, which vLLM adds.
	maxStopIDs = 128 - 16
)

func validateTokenCount(param string, tokenCount, maxTokenCount int) error {
	if tokenCount > maxTokenCount {
		return httpworker.NewParamError(param, "has %d tokens, but vLLM accepts at most %d", tokenCount, maxTokenCount)
	}
	return nil
}

func validateSamplerLimits(logitBiasCount, stopIDCount int, hasMinTokens bool) error {
	if !hasMinTokens {
		stopIDCount = 0
	}
	return cmp.Or(validateTokenCount("logit_bias", logitBiasCount, maxLogitBias), validateTokenCount("stop_token_ids", stopIDCount, maxStopIDs))
}

// validateTokenRequest rejects a request that vLLM cannot run.
func validateTokenRequest(req *engine.Request) error {
	if req.PauseAt != 0 {
		return fmt.Errorf("%w: PauseAt is %d, but vLLM cannot pause a sequence", engine.ErrInvalid, req.PauseAt)
	}
	return cmp.Or(
		validateSamplerLimits(len(req.Sampling.LogitBias), len(req.StopIDs), req.MinLen > len(req.Prompt)),
		validateTokenCount("allowed_token_ids", len(req.AllowedIDs), maxAllowedIDs),
	)
}

// validateBody rejects a body that would crash vLLM's engine, make it fetch a disallowed URL, or access another tenant's data.
func (d *Dialect) validateBody(body rawjson.Object) error {
	isSet := func(value gjson.Result) bool { return value.Type != gjson.Null }
	if isSet(body.Get("previous_response_id")) {
		return httpworker.NewParamError("previous_response_id", "is not supported: send the whole conversation as 'input'")
	}
	if body.Get("seed").Int() > math.MaxInt64-max(0, body.Get("n").Int()-1) {
		return httpworker.NewParamError("seed", "plus the index of a choice must be at most %d", math.MaxInt64)
	}
	for name := range body.Get("vllm_xargs").ForEach {
		if name.Str == "kv_transfer_params" || name.Str == "ec_transfer_params" || strings.HasPrefix(name.Str, reservedArgPrefix) {
			return httpworker.NewParamError("vllm_xargs", "must not contain %.60q, which only the gateway sets", name.Str)
		}
	}
	for _, param := range []string{"messages", "input", "previous_input_messages"} {
		if err := d.MediaPolicy.ValidateMessages(param, body.GetRaw(param)); err != nil {
			return err
		}
		if hasMediaUUID(body.GetRaw(param)) {
			return httpworker.NewParamError(param, "has a part with a 'uuid', a cache key that vLLM shares between tenants. Remove the 'uuid'")
		}
	}
	// vLLM also accepts a number as a JSON string.
	hasMinTokens := isSet(body.Get("min_tokens")) && body.Get("min_tokens").Raw != "0"
	return cmp.Or(
		validateSamplerLimits(httpworker.ReadCount(body.Get("logit_bias").Get("@keys.#")), httpworker.ReadCount(body.Get("stop_token_ids").Get("#")), hasMinTokens),
		validateTokenCount("allowed_token_ids", httpworker.ReadCount(body.Get("allowed_token_ids").Get("#")), maxAllowedIDs),
	)
}

// hasMediaUUID reports whether any content part has a uuid. vLLM uses that as the multimodal cache key, ignoring cache_salt.
func hasMediaUUID(messages string) bool {
	for path, token := range rawjson.ScanMembers(messages) {
		if len(path) == 4 && path[3] == "uuid" && (path[1] == "content" || path[1] == "output") && token != "null" {
			return true
		}
	}
	return false
}
