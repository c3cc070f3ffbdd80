package proxy

import (
	"kvrelay/engine"
	"kvrelay/internal/optional"
	"kvrelay/internal/rawjson"

	"github.com/tidwall/gjson"
)

// countSequences returns how many sequences a worker generates for body, and the maximum tokens of each.
func countSequences(body rawjson.Object, fields *passthroughRequest, path string, contextLen int) (sequenceCount, maxTokens int) {
	const defaultCompletionTokens = 16 // OpenAI's and vLLM's, on /v1/completions
	sequenceCount = int(optional.GetOrDefault(fields.ChoicesPerPrompt, 1))
	if path == engine.PathCompletions {
		sequenceCount *= engine.CountPrompts(body.GetRaw("prompt"))
	}
	if sequenceCount <= 1 {
		return 1, contextLen
	}
	limit := body.Get("max_tokens")
	if path == engine.PathCompletions && !limit.Exists() {
		return sequenceCount, defaultCompletionTokens
	}
	if chatLimit := body.Get("max_completion_tokens"); path == engine.PathChat && chatLimit.Type != gjson.Null {
		limit = chatLimit
	}
	if limit.Type != gjson.Number {
		return sequenceCount, contextLen
	}
	return sequenceCount, int(min(max(limit.Num, 0), float64(contextLen)))
}
