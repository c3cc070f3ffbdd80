package vllm_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/tidwall/sjson"
)

// buildRandomChatStream returns the recorded chat stream with tokenCount more tokens of random lengths.
// The delta of each is a format of deltaFormats with the token's text. The formats follow each other in order.
func buildRandomChatStream(rng *rand.Rand, tokenCount int, deltaFormats []string) fakeResponse {
	// With a short name, two events fit in the scanner's buffer, so that their offsets vary.
	stream := loadRecording("chat-stream").replaceText("HuggingFaceTB/SmolLM2-135M-Instruct", "m")
	events := strings.SplitAfter(stream.body, "\n\n")
	template := strings.TrimSpace(strings.TrimPrefix(events[1], "data: "))
	var body strings.Builder
	body.WriteString(events[0])
	for i := range tokenCount {
		delta := fmt.Sprintf(deltaFormats[i*len(deltaFormats)/tokenCount], fmt.Sprint(strings.Repeat("é", rng.IntN(4)), i))
		chunk := must(sjson.SetRaw(template, "choices.0.delta", delta))
		fmt.Fprintf(&body, "data: %s\n\n", must(sjson.Set(chunk, "choices.0.token_ids.0", rng.IntN(2000))))
	}
	stream.body = body.String() + strings.Join(events[1:], "")
	return stream
}

// The recorded streams are too short for a replay to reuse the read buffer.
func TestLongForwardedStreamSurvivesFailover(t *testing.T) {
	const tokenCount = 250 // more than the first read of 32 KiB returns
	const content, reasoning, arguments = `{"content":"%s"}`, `{"reasoning":"%s"}`, `{"tool_calls":[{"index":0,"function":{"arguments":"%s"}}]}`
	rng := rand.New(rand.NewPCG(1, 2))
	for _, deltaFormats := range [][]string{{content}, {reasoning, content}, {reasoning, arguments}} {
		for _, cfg := range []workerConfig{newStoreConfig(), newForcedPrefixConfig()} {
			for _, endIndex := range []int{20, tokenCount} {
				stream := buildRandomChatStream(rng, tokenCount, deltaFormats)
				expectedTexts := assembleClientView(stream.body).Texts
				delete(expectedTexts, "prompt_token_ids") // The client does not request them.
				runWithFixture(t, cfg, func(fixture *fixture) {
					fixture.decode.setResponse(chatPath, stream.sliceEvents(0, endIndex, endWithAbort))
					fixture.prefill.setResponse(chatPath, stream)
					response := fixture.sendPost("ann", chatPath, `{"stream":true,"messages":[]}`)
					description := fmt.Sprint(deltaFormats, " interrupted after ", endIndex, " events")
					fixture.assertEqual(description+": texts", assembleClientView(response.Body.String()).Texts, expectedTexts)
					fixture.assertEqual(description+": failovers", response.getLastFrame().Get("kvrelay.failovers").Raw, "1")
				})
			}
		}
	}
}
