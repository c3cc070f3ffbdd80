package chat

import (
	"slices"
	"unicode/utf8"
	"unsafe"

	"kvrelay/internal/tokenizer"
)

// A Decoder converts one token stream to text. The text is valid UTF-8 and is independent of token boundaries.
type Decoder struct {
	tokenizer   *tokenizer.Tokenizer
	partialRune []byte // an incomplete UTF-8 sequence
	buffer      []byte // reused by Push
	isAtStart   bool   // no token with text precedes the next one
}

// NewDecoder returns a Decoder at the start of a stream.
func NewDecoder(modelTokenizer *tokenizer.Tokenizer) *Decoder {
	return &Decoder{tokenizer: modelTokenizer}
}

// SetPrompt sets the tokens that precede the stream. By default the stream continues a text, so its first token
// keeps a leading space. If no token of promptIDs has text, the stream starts the text, as in
// [tokenizer.Tokenizer.BytesAtStart].
func (d *Decoder) SetPrompt(promptIDs []int32) {
	d.isAtStart = !slices.ContainsFunc(promptIDs, func(id int32) bool { return !d.tokenizer.IsSpecial(id) && len(d.tokenizer.Bytes(id)) > 0 })
}

// Push decodes tokenID and returns the text that later tokens cannot change. Special tokens produce no text.
func (d *Decoder) Push(tokenID int32) string {
	if d.tokenizer.IsSpecial(tokenID) {
		return ""
	}
	rawBytes := d.tokenizer.Bytes(tokenID)
	if d.isAtStart && len(rawBytes) > 0 {
		rawBytes, d.isAtStart = d.tokenizer.BytesAtStart(tokenID), false
	}
	if len(d.partialRune) > 0 {
		rawBytes = append(d.partialRune, rawBytes...)
	} else if utf8.Valid(rawBytes) {
		return unsafe.String(unsafe.SliceData(rawBytes), len(rawBytes)) // A vocabulary is never modified.
	}
	d.buffer, rawBytes = appendValidUTF8(d.buffer[:0], rawBytes)
	d.partialRune = append(d.partialRune[:0], rawBytes...)
	return string(d.buffer)
}

// Flush ends the stream. It returns a replacement character if the stream ends inside a character.
func (d *Decoder) Flush() string {
	if len(d.partialRune) == 0 {
		return ""
	}
	d.partialRune = nil
	return string(utf8.RuneError)
}

// appendValidUTF8 appends rawBytes to text, and returns the result and the incomplete UTF-8 sequence at the
// end of rawBytes. Like Python's errors="replace", it writes one U+FFFD for each maximal invalid subsequence.
func appendValidUTF8(text, rawBytes []byte) (_, partialRune []byte) {
	if utf8.Valid(rawBytes) {
		return append(text, rawBytes...), nil
	}
	for utf8.FullRune(rawBytes) {
		r, size := utf8.DecodeRune(rawBytes)
		for !utf8.FullRune(rawBytes[:min(size+1, len(rawBytes))]) {
			size++
		}
		text, rawBytes = utf8.AppendRune(text, r), rawBytes[size:]
	}
	return text, rawBytes
}
