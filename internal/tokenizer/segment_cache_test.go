package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// assertCacheChangesNoToken encodes conversations whose segments recur at other positions and with other trusted spans.
func assertCacheChangesNoToken(t *testing.T, tokenizer *Tokenizer, texts []string) {
	rng, cache := rand.New(rand.NewPCG(1, 2)), NewSegmentCache(64<<10)
	var specialTokens, messages []string
	for id := range int32(tokenizer.Size()) {
		if tokenizer.IsSpecial(id) && len(specialTokens) < 4 {
			specialTokens = append(specialTokens, string(tokenizer.Bytes(id)))
		}
	}
	if len(specialTokens) == 0 {
		specialTokens = []string{"\n"}
	}
	for range 12 {
		message := ""
		for len(message) < minCachedSegmentBytes {
			text := texts[rng.IntN(len(texts))]
			message += text[:min(len(text), rng.IntN(200))]
		}
		messages = append(messages, message)
	}
	for range 100 {
		text, trustedSpans := "", []Span(nil)
		for range 1 + rng.IntN(10) {
			if rng.IntN(2) == 0 {
				text += messages[rng.IntN(len(messages))]
			}
			specialToken := specialTokens[rng.IntN(len(specialTokens))]
			if text += specialToken; rng.IntN(5) > 0 {
				trustedSpans = append(trustedSpans, Span{len(text) - len(specialToken), len(text)})
			}
		}
		expected := tokenizer.EncodeWithTrustedSpans(text, trustedSpans)
		actual, err := tokenizer.WithLimit(t.Context(), len(expected)).WithCache(CacheScope{Cache: cache}).EncodeWithTrustedSpans(text, trustedSpans)
		if err != nil || !slices.Equal(actual, expected) {
			t.Fatalf("%q with trusted spans %v: actual %v and error %v, expected %v", text, trustedSpans, actual, err, expected)
		}
		_, err = tokenizer.WithLimit(t.Context(), len(expected)-1).WithCache(CacheScope{Cache: cache}).EncodeWithTrustedSpans(text, trustedSpans)
		if !errors.Is(err, ErrTooManyTokens) {
			t.Fatalf("%q with a limit of %d tokens: actual error %v, expected ErrTooManyTokens", text, len(expected)-1, err)
		}
	}
}

// A countingModel counts the bytes that reach its model.
type countingModel struct {
	wordModel
	byteCount int
}

func (m *countingModel) newWordEncoder(output *tokenBuffer) func(string) bool {
	encodeWord := m.wordModel.newWordEncoder(output)
	return func(word string) bool {
		m.byteCount += len(word)
		return encodeWord(word)
	}
}

func TestCacheSkipsOnlyRecentSegmentsOfSameScope(t *testing.T) {
	const limitBytes, messageBytes = 64 << 10, 100
	tokenizer, cache := loadTestTokenizer(t), NewSegmentCache(limitBytes)
	model := &countingModel{wordModel: tokenizer.model}
	tokenizer.model = model
	assertEncodedCount := func(scopeID byte, expected int, messageIndexes ...int) {
		t.Helper()
		var text strings.Builder
		for _, index := range messageIndexes {
			fmt.Fprintf(&text, "%0*d<|im_end|>", messageBytes, index)
		}
		model.byteCount = 0
		must(tokenizer.WithLimit(t.Context(), math.MaxInt).WithCache(CacheScope{cache, [32]byte{scopeID}}).Encode(text.String(), false))
		if model.byteCount != expected*messageBytes {
			t.Fatalf("scope %d, messages %v: actual %d encoded bytes, expected %d", scopeID, messageIndexes, model.byteCount, expected*messageBytes)
		}
	}
	assertEncodedCount(1, 2, 0, 1)
	assertEncodedCount(1, 1, 0, 1, 2)
	assertEncodedCount(2, 3, 0, 1, 2)
	for index := 3; index < limitBytes/messageBytes; index++ {
		assertEncodedCount(1, 1, 0, index)
	}
	assertEncodedCount(1, 1, 0, 1)
}

// Two models can have one tokenizer file and chat templates with different turn tokens.
func TestCacheSeparatesTokenizersThatTrustDifferentTokens(t *testing.T) {
	path := writeModifiedTokenizer(t, `{"added_tokens":[{"id":319,"content":"<|im_end|>","normalized":true}]}`)
	unprotected, protected := must(Load(path)), must(Load(path))
	if !protected.RequireTrustedSpan("<|im_end|>") {
		t.Fatal("RequireTrustedSpan did not find the added token")
	}
	text, scope := strings.Repeat("a", minCachedSegmentBytes)+"<|im_end|>", CacheScope{Cache: NewSegmentCache(64 << 10)}
	for _, tokenizer := range []*Tokenizer{unprotected, protected} {
		actual := must(tokenizer.WithLimit(t.Context(), math.MaxInt).WithCache(scope).EncodeWithTrustedSpans(text, nil))
		if expected := tokenizer.EncodeWithTrustedSpans(text, nil); !slices.Equal(actual, expected) {
			t.Errorf("actual tokens %v, expected %v", actual, expected)
		}
	}
}
