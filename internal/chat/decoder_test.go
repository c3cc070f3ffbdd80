package chat

import (
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"kvrelay/internal/testenv"
	"kvrelay/internal/tokenizer"

	"pgregory.net/rapid"
)

func loadTestTokenizer() *tokenizer.Tokenizer {
	return must(Load(testenv.GetTokenizerDirectory(), "")).Tokenizer
}

// encodeBytes encodes text as one token per byte.
func encodeBytes(text string) (ids []int32) {
	for _, b := range []byte(text) {
		ids = append(ids, int32(b))
	}
	return ids
}

// decodeTokens returns the result of each Push, followed by the result of Flush, as a StopFilter releases them.
func decodeTokens(testTokenizer *tokenizer.Tokenizer, ids []int32, stopStrings ...string) (chunks []string, isStopped bool) {
	decoder, filter := NewDecoder(testTokenizer), NewStopFilter(stopStrings)
	joinText := func(segments []Segment) (text string) {
		for _, segment := range segments {
			text += segment.Text
		}
		return text
	}
	for _, id := range ids {
		segments, stopString := filter.Apply([]Segment{{Kind: Content, Text: decoder.Push(id)}}, true)
		chunks, isStopped = append(chunks, joinText(segments)), isStopped || stopString != ""
	}
	segments, _ := filter.Apply([]Segment{{Kind: Content, Text: decoder.Flush()}}, true)
	return append(chunks, joinText(segments)+joinText(filter.Flush())), isStopped
}

func TestDecoderBuffersOnlyPartialRunesAndStopPrefixes(t *testing.T) {
	testTokenizer := loadTestTokenizer()
	for _, testCase := range []struct {
		name        string
		ids         []int32
		stopStrings []string
		expected    string // the results of Push and Flush, separated by |
		isStopped   bool
	}{
		{"a character in three tokens", encodeBytes("a世"), nil, "a|||世|", false},
		{"special and padded ids inside a character", []int32{0xC3, 319, 400, 0xA9}, nil, "|||é|", false},
		{"incomplete UTF-8 sequence", encodeBytes("a\xE4\xB8"), nil, "a|||�", false},
		{"a stop inside a token", testTokenizer.Encode(" the world is", false), []string{"or"}, " the| w||", true},
		{"a stop across tokens", testTokenizer.Encode(" the world", false), []string{"e w"}, " th||", true},
		{"partial stop match that fails", encodeBytes("aaab"), []string{"aac"}, "||a|aab|", false},
		{"stop prefix at the end of the stream", encodeBytes("xab"), []string{"abc"}, "x|||ab", false},
		{"a special token inside a stop", []int32{'a', 319, 'b'}, []string{"ab"}, "|||", true},
		{"earliest completed stop takes precedence", encodeBytes("abcd"), []string{"abcd", "bc"}, "||a||", true},
		{"longest stop with the same end offset", encodeBytes("abc"), []string{"c", "bc"}, "a|||", true},
		{"empty and invalid stop strings", encodeBytes("é"), []string{"", "\xC3"}, "|é|", false},
	} {
		chunks, isStopped := decodeTokens(testTokenizer, testCase.ids, testCase.stopStrings...)
		if actual := strings.Join(chunks, "|"); actual != testCase.expected || isStopped != testCase.isStopped {
			t.Errorf("%s: actual %q, %v, expected %q, %v", testCase.name, actual, isStopped, testCase.expected, testCase.isStopped)
		}
	}
}

func TestInvalidUTF8IsReplacedAsInPython(t *testing.T) {
	testTokenizer := loadTestTokenizer()
	for rawText, expected := range map[string]string{ // from bytes.decode(errors="replace")
		"a\xF1\x80\x80\xE1\x80\xC2b\x80c\x80\xBFd": "a���b�c��d",
		"\xC0\xAF\xE0\x80\xBF\xF0\x81\x82A":        "��������A",
		"\xED\xA0\x80\xF4\x90\x80\x80\xFF":         "��������",
		"\xF0\x9F\x98\xF0\x9F\x98\x80\xEF\xBF":     "�😀�",
	} {
		if chunks, _ := decodeTokens(testTokenizer, encodeBytes(rawText)); strings.Join(chunks, "") != expected {
			t.Errorf("%q: actual %q, expected %q", rawText, chunks, expected)
		}
	}
}

// assertStopsMatchReference compares the Decoder with a naive substring search, for two tokenizations of rawText.
func assertStopsMatchReference(t *testing.T, testTokenizer *tokenizer.Tokenizer, rawText string, stopStrings []string) {
	chunks, _ := decodeTokens(testTokenizer, encodeBytes(rawText))
	fullText := strings.Join(chunks, "")
	if !utf8.ValidString(fullText) || utf8.ValidString(rawText) && fullText != rawText {
		t.Fatalf("%q decoded to %q, expected valid UTF-8 that preserves valid input", rawText, fullText)
	}
	expected, stopEnd := fullText, len(fullText)+1
	for _, stop := range stopStrings {
		if stopStart := strings.Index(fullText, stop); stopStart >= 0 && stop != "" && utf8.ValidString(stop) {
			if stopStart+len(stop) < stopEnd || stopStart+len(stop) == stopEnd && stopStart < len(expected) {
				expected, stopEnd = fullText[:stopStart], stopStart+len(stop)
			}
		}
	}
	for _, ids := range [][]int32{encodeBytes(rawText), testTokenizer.EncodeWithTrustedSpans(rawText, nil)} {
		chunks, isStopped := decodeTokens(testTokenizer, ids, stopStrings...)
		hasInvalidChunk := slices.ContainsFunc(chunks, func(s string) bool { return !utf8.ValidString(s) })
		// Push does not report a stop string that only Flush completes.
		if strings.Join(chunks, "") != expected || hasInvalidChunk || stopEnd != len(fullText) && isStopped != (stopEnd < len(fullText)) {
			t.Fatalf("%q with stops %q: actual %q, %v, expected %q", rawText, stopStrings, chunks, isStopped, expected)
		}
	}
}

func TestDecodedTextIsIndependentOfTokenBoundaries(t *testing.T) {
	testTokenizer := loadTestTokenizer()
	newTextGenerator := func(maxFragmentCount int) *rapid.Generator[string] {
		fragmentGenerator := rapid.SampledFrom([]string{"l", "l", "o", " the", "he", " ", "é", "世", "\xE4\xB8", "\xA9", "�"})
		return rapid.Map(rapid.SliceOfN(fragmentGenerator, 0, maxFragmentCount), func(fragments []string) string { return strings.Join(fragments, "") })
	}
	for seed := range 3000 {
		assertStopsMatchReference(t, testTokenizer, newTextGenerator(40).Example(seed), rapid.SliceOfN(newTextGenerator(4), 0, 4).Example(-seed))
	}
}

func FuzzDecoder(f *testing.F) {
	testTokenizer := loadTestTokenizer()
	f.Add("Hello the 世\xE4\xB8 world", "o t", "\uFFFD w")
	f.Fuzz(func(t *testing.T, rawText, firstStop, secondStop string) {
		assertStopsMatchReference(t, testTokenizer, rawText, []string{firstStop, secondStop})
	})
}

// A per-token cost proportional to len(pendingText) would exceed the test timeout.
func TestLongUnmatchedStopStringPreservesText(t *testing.T) {
	repeatedText := strings.Repeat("a", 1<<19)
	if chunks, isStopped := decodeTokens(loadTestTokenizer(), encodeBytes(repeatedText+repeatedText), repeatedText+"b"); isStopped || strings.Join(chunks, "") != repeatedText+repeatedText {
		t.Error("expected the complete input text and no stop match")
	}
}

func TestWholeCharactersNeedNoAllocation(t *testing.T) {
	decoder, text := NewDecoder(loadTestTokenizer()), ""
	id := decoder.tokenizer.Encode(" the", false)[0]
	allocationCount := testing.AllocsPerRun(100, func() { text = decoder.Push(id) })
	if expected := string(decoder.tokenizer.Bytes(id)); allocationCount != 0 || text != expected || len(text) < 2 { // Go allocates no string of one byte.
		t.Errorf("token %d has %v allocations and the text %q, expected 0 and %q, of 2 or more bytes", id, allocationCount, text, expected)
	}
}
