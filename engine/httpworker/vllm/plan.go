package vllm

import (
	"math"
	"strconv"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/internal/rawjson"
)

// defaultCompletionTokenLimit is vLLM's default for max_tokens in /v1/completions.
const defaultCompletionTokenLimit = 16

// PlanRequest implements [httpworker.Dialect]. vLLM converts strings and floats to integers and
// booleans. A field with such a value is forwarded unchanged, and disables what depends on it.
func (d *Dialect) PlanRequest(req *engine.ForwardRequest) (httpworker.RequestPlan, error) {
	body := rawjson.ParseObject(req.Body)
	if err := d.validateBody(body); err != nil || !req.IsGeneration() {
		return httpworker.RequestPlan{}, err
	}
	hasPromptList := engine.CountPrompts(body.GetRaw("prompt")) > 1 || body.Get("prompt_embeds").Type != gjson.Null
	isSingleSequence := body.Get("n").Int() <= 1 && !body.Get("use_beam_search").Bool() && !hasPromptList
	// With NIXL, several sequences would share one set of hand-off parameters.
	plan := httpworker.RequestPlan{Patch: httpworker.JSONPatch{}, CanSplit: !d.UsesNIXL || isSingleSequence}
	if req.Path == engine.PathMessages { // It has no seed.
		// vLLM rejects a non-streamed message whose tool call is truncated, as a forced one is in a prefill stage.
		choiceType := body.Get("tool_choice").Get("type").Str
		plan.CanSplit = plan.CanSplit && choiceType != "any" && choiceType != "tool"
		return plan, nil
	}

	// vLLM gives all prompts of a list the same seed, so that with a seed, equal prompts would get equal samples.
	if seed, isInteger := readInteger(body.Get("seed"), noSeed); isInteger && !hasPromptList {
		if seed == noSeed {
			seed = generateSeed()
		}
		plan.Patch["seed"] = strconv.AppendInt(nil, seed, 10)
	}
	if !body.Get("stream").Bool() || req.HasNamedEvents() {
		return plan, nil
	}

	plan.HasNoTokenLimit = req.Path == engine.PathChat && body.Get("max_tokens").Type == gjson.Null && body.Get("max_completion_tokens").Type == gjson.Null

	// With return_token_ids, a completion omits the echoed prompt's text.
	isEchoing := !isUnset(body.Get("echo"))
	if isUnset(body.Get("return_token_ids")) && (req.Path == engine.PathChat || !isEchoing) {
		plan.Patch["return_token_ids"], plan.HidesTokenIDs = []byte("true"), true
	}
	plan.CanForcePrefix = plan.Patch["seed"] != nil && (plan.HidesTokenIDs || body.Get("return_token_ids").Type == gjson.True)
	// The prompt that truncate_prompt_tokens leaves can depend on the token limit.
	if plan.CanForcePrefix && !d.UsesNIXL && isSingleSequence && !isEchoing && body.Get("truncate_prompt_tokens").Type == gjson.Null {
		plan.ReservedTokenCount, plan.CanStreamPrefill = checkTokenLimits(req.Path, body)
	}
	return plan, nil
}

// checkTokenLimits checks the fields that a prefill stage replaces, so that vLLM cannot reject them after the
// response has started. It returns the number of tokens that the context must hold after the prompt.
func checkTokenLimits(path string, body rawjson.Object) (reservedTokenCount int, isValid bool) {
	const noLimit = math.MaxInt64
	limitField, defaultLimit := body.Get("max_tokens"), int64(defaultCompletionTokenLimit)
	if path == engine.PathChat {
		defaultLimit = noLimit
		if preferredField := body.Get("max_completion_tokens"); preferredField.Type != gjson.Null {
			if _, isInteger := readInteger(limitField, 0); !isInteger {
				return 0, false
			}
			limitField = preferredField
		}
	}
	limit, isLimitInteger := readInteger(limitField, defaultLimit)
	minTokens, isMinInteger := readInteger(body.Get("min_tokens"), 0)
	isValid = isLimitInteger && isMinInteger && limit >= max(2, minTokens)
	if limitField.Type == gjson.Null && limit == noLimit {
		return int(minTokens), isValid
	}
	return int(limit), isValid
}

// readInteger returns defaultValue for an absent or null value, and false for any other that is not an integer literal.
func readInteger(value gjson.Result, defaultValue int64) (integer int64, isInteger bool) {
	if value.Type == gjson.Null {
		return defaultValue, true
	}
	integer, err := strconv.ParseInt(value.Raw, 10, 64)
	return integer, err == nil
}

// isUnset reports whether a boolean field is absent, null or false.
func isUnset(value gjson.Result) bool { return value.Type == gjson.Null || value.Type == gjson.False }
