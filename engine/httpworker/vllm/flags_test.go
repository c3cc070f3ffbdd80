package vllm

import (
	"regexp"
	"slices"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/tokenizer"
)

func TestFlagWarningsNameTheFlagToChange(t *testing.T) {
	const wrongFlags = `{"flags":{"shutdown_timeout":0,"enable_prompt_tokens_details":false,"reasoning_parser":"qwen3"}}`
	tokensMode := Dialect{Tokenizer: new(tokenizer.Tokenizer)}
	for _, test := range []struct {
		dialect  Dialect
		report   string
		expected []string
	}{
		{tokensMode, `{}`, nil},
		{tokensMode, `{"flags":{"shutdown_timeout":120,"enable_prompt_tokens_details":true,"reasoning_parser":""}}`, nil},
		{tokensMode, wrongFlags, []string{"--shutdown-timeout", "--enable-prompt-tokens-details", "--reasoning-parser"}},
		{Dialect{}, wrongFlags, []string{"--shutdown-timeout", "--enable-prompt-tokens-details"}},
	} {
		var actual []string
		for _, warning := range test.dialect.listFlagWarnings(gjson.Parse(test.report)) {
			actual = append(actual, regexp.MustCompile(`--[a-z-]+`).FindString(warning))
		}
		if !slices.Equal(actual, test.expected) {
			t.Errorf("%s: actual %q, expected %q", test.report, actual, test.expected)
		}
	}
}
