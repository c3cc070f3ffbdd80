package bench

import (
	"context"
	"math"
	"math/rand/v2"
	"strings"
)

// promptWords are one token each in common vocabularies. Their lengths are equal, so that
// a prompt's length varies little with any other.
const promptWords = "area back bank body book call card care case city cost data door face fact farm film fire fish food form game gold hand " +
	"head hill home hour idea kind lake land life line list mind name note page park part plan rain road rock room rule ship side " +
	"snow song star step team test time town tree unit view wall week wind word"

// generatePrompt returns random words, so that no two prompts share a cached block.
func generatePrompt(wordCount int) string {
	vocabulary, words := strings.Fields(promptWords), make([]string, wordCount)
	for i := range words {
		words[i] = vocabulary[rand.IntN(len(vocabulary))]
	}
	return strings.Join(words, " ")
}

// calibratePrompt returns the number of words for which the server counts about cfg.PromptTokenCount tokens. It fits a line
// to the usage of two short requests, whose intercept is the chat template. The requests also warm the server up.
func (c *Client) calibratePrompt(ctx context.Context, cfg Config) (wordCount int, _ error) {
	const minSampleWordCount, maxSampleWordCount, outputTokenCount = 8, 128, 2
	// The second sample is short enough for a context that fits the prompt, even with a token per byte.
	wordCounts := [2]int{1, min(max(cfg.PromptTokenCount/8, minSampleWordCount), maxSampleWordCount)}
	var tokenCounts [2]int
	for i, wordCount := range wordCounts {
		stream, err := c.streamPrompt(ctx, cfg, wordCount, min(outputTokenCount, cfg.OutputTokenCount))
		if err != nil {
			return 0, err
		}
		tokenCounts[i] = stream.PromptTokenCount
	}
	if tokenCounts[1] <= tokenCounts[0] { // The server reports no usage.
		return cfg.PromptTokenCount, nil
	}
	tokensPerWord := float64(tokenCounts[1]-tokenCounts[0]) / float64(wordCounts[1]-wordCounts[0])
	return max(1, wordCounts[0]+int(math.Round(float64(cfg.PromptTokenCount-tokenCounts[0])/tokensPerWord))), nil
}

// streamPrompt sends a random prompt of wordCount words.
func (c *Client) streamPrompt(ctx context.Context, cfg Config, wordCount, outputTokenCount int) (*Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, cfg.RequestTimeout)
	defer cancel()
	fields, prompt := map[string]any{"max_tokens": outputTokenCount, "ignore_eos": true}, generatePrompt(wordCount)
	if cfg.Path == PathChat {
		fields["messages"] = []map[string]string{{"role": "user", "content": prompt}}
	} else {
		fields["prompt"] = prompt
	}
	return c.StreamRequest(ctx, cfg.Path, fields, nil)
}
