package vllm

import "github.com/tidwall/gjson"

// listFlagWarnings checks the flags in a worker's report. A flag that report lacks causes no warning.
func (d *Dialect) listFlagWarnings(report gjson.Result) (warnings []string) {
	flags := report.Get("flags")
	if timeout := flags.Get("shutdown_timeout"); timeout.Type == gjson.Number && timeout.Num == 0 {
		warnings = append(warnings, "the worker aborts its requests at SIGTERM; start vLLM with --shutdown-timeout 120")
	}
	if flags.Get("enable_prompt_tokens_details").Type == gjson.False {
		warnings = append(warnings, "the worker reports no cached tokens, so cached_tokens is always 0; start vLLM with --enable-prompt-tokens-details")
	}
	if isTokensMode := d.Tokenizer != nil; isTokensMode && flags.Get("reasoning_parser").Str != "" {
		warnings = append(warnings, "the worker's reasoning parser delays the enforcement of grammars in tokens mode; "+
			"start vLLM without --reasoning-parser, or use --mode passthrough")
	}
	return warnings
}
