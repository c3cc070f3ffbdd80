// Package fake has a scripted engine and a tiny model, for the tests of
// package inference and of the wire protocols.
package fake

import (
	"sync"

	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/inference"
	"kvrelay/internal/testenv"
)

// The properties of the model that [NewModel] returns.
const (
	ModelName  = "acme/tiny"
	ContextLen = 256
	VocabSize  = 330 // ten more than the tokenizer has
)

// GetProcessor returns the test tokenizer with its chat template.
var GetProcessor = sync.OnceValue(func() *chat.Processor {
	processor, err := chat.Load(testenv.GetTokenizerDirectory(), "")
	if err != nil {
		panic(err)
	}
	return processor
})

// NewModel returns a model that has the test tokenizer and the names [ModelName] and "alias".
func NewModel(backend engine.Engine) inference.Model {
	return inference.Model{
		Names: []string{ModelName, "alias"}, Text: GetProcessor(), Engine: backend,
		ContextLen: ContextLen, VocabSize: VocabSize, StopIDs: []int32{GetEOS()},
	}
}

// EncodeText tokenizes text without adding special tokens.
func EncodeText(text string) []int32 { return GetProcessor().Tokenizer.Encode(text, false) }

// EncodeBytes returns one token for each byte of text.
func EncodeBytes(text string) []int32 {
	ids := make([]int32, len(text))
	for i := range ids {
		ids[i] = int32(text[i])
	}
	return ids
}

// GetEOS returns the model's end-of-sequence token.
func GetEOS() int32 { return EncodeText("<|im_end|>")[0] }
