// Package tokenizer converts between text and the token ids of a BPE or Unigram vocabulary, either byte-level
// or SentencePiece-style. The ids equal those of Hugging Face's tokenizers library for the same tokenizer.json.
//
// Encoding has four stages: added tokens are extracted, the remaining text is normalized, it is split into
// words, and the model encodes each word.
package tokenizer

import (
	"context"
	"math"
)

// A Tokenizer is safe for concurrent use, except for [Tokenizer.RequireTrustedSpan].
type Tokenizer struct {
	rawTokens        addedTokenTrie // added tokens matched before normalization
	normalizers      []normalizer
	normalizedTokens addedTokenTrie // added tokens matched after normalization
	metaspace        *metaspace     // nil without a Metaspace pre-tokenizer
	splitters        []splitter
	model            wordModel

	prefixIDs, suffixIDs []int32 // the special tokens that the post-processor adds to a sequence
	tokenBytes           [][]byte
	isSpecial            []bool
	stripStart           func(firstToken []byte) []byte
	isRedundantByte      map[int32]bool
	digest               string
	protectedTokens      string // those that RequireTrustedSpan has changed, each followed by a zero byte
}

// A wordModel encodes the words that the pre-tokenizer produces.
type wordModel interface {
	// newWordEncoder returns a function that appends a word's tokens to output, and reports whether encoding can
	// continue.
	newWordEncoder(output *tokenBuffer) func(word string) bool
}

// A Span is the byte range [Start, End) of a text.
type Span struct{ Start, End int }

// Encode returns the token ids of text, in which special tokens are parsed. If shouldAddSpecial, it adds the
// post-processor's special tokens, such as BOS.
func (t *Tokenizer) Encode(text string, shouldAddSpecial bool) []int32 {
	ids, _ := t.WithLimit(context.Background(), math.MaxInt).Encode(text, shouldAddSpecial) // neither limit can be reached
	return ids
}

// EncodeWithTrustedSpans is Encode(text, false), except that a special token is parsed only if its span equals
// one of trustedSpans, which must be sorted by Start. Other occurrences are encoded as plain text.
func (t *Tokenizer) EncodeWithTrustedSpans(text string, trustedSpans []Span) []int32 {
	ids, _ := t.WithLimit(context.Background(), math.MaxInt).EncodeWithTrustedSpans(text, trustedSpans) // neither limit can be reached
	return ids
}

// RequireTrustedSpan makes EncodeWithTrustedSpans treat the added token with this content like a special one, and
// reports whether it does. It must be called before t is shared.
func (t *Tokenizer) RequireTrustedSpan(content string) bool {
	token := t.rawTokens.removeToken(content)
	if token == nil && t.normalizeText(content+" ", newUnlimitedBuffer()) == content+" " {
		token = t.normalizedTokens.removeToken(content) // Trusted spans are offsets in the unnormalized text.
	}
	if token != nil {
		token.Special = true
		t.rawTokens.insertToken(*token)
		t.protectedTokens += content + "\x00"
	}
	return token != nil
}

// Bytes returns the bytes that a token adds to a text, which the caller must not modify. The result is empty
// if id is not in the vocabulary, which occurs because models pad their vocabulary size.
func (t *Tokenizer) Bytes(id int32) []byte {
	if id < 0 || int(id) >= len(t.tokenBytes) {
		return nil
	}
	return t.tokenBytes[id]
}

// BytesAtStart is Bytes for the first token of a text, from which a SentencePiece-style decoder removes the
// space that encoding prepended.
func (t *Tokenizer) BytesAtStart(id int32) []byte {
	return t.stripStart(t.Bytes(id))
}

// IsRedundantByte reports whether id is a byte-fallback token, such as <0x41>, whose Bytes equal those of
// another token.
func (t *Tokenizer) IsRedundantByte(id int32) bool { return t.isRedundantByte[id] }

// IsSpecial reports whether tokenizer.json marks the token as special.
func (t *Tokenizer) IsSpecial(id int32) bool {
	return id >= 0 && int(id) < len(t.isSpecial) && t.isSpecial[id]
}

// Size returns the highest id plus one.
func (t *Tokenizer) Size() int { return len(t.tokenBytes) }

// Digest returns the SHA-256 of tokenizer.json, in hex.
func (t *Tokenizer) Digest() string { return t.digest }
