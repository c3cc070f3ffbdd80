package main

import (
	"context"
	"errors"
	"fmt"

	"kvrelay/engine/native/kernel"
	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/hub"
)

// speculationFlags select the proposers of speculative decoding.
type speculationFlags struct {
	Speculation config.Keyword `name:"speculation" enum:"auto,off" default:"auto" help:"auto computes several tokens in one step where that is measured to be faster; off does not. Answers are identical."`
	DraftModel  string         `name:"draft-model" placeholder:"MODEL" help:"Hub id or directory of a smaller model with the same tokenizer, which proposes tokens for --speculation."`
}

func (f *speculationFlags) validateSpeculation() error {
	if f.DraftModel != "" && f.Speculation == "off" {
		return errors.New("--draft-model has no effect with --speculation off: remove one of them")
	}
	return nil
}

// draftQuantization halves the draft model's time per token, and changes few proposals.
const draftQuantization = kernel.Int8

// loadDraftMetadata returns the metadata of --draft-model, or nil if that flag is not set.
func (f *speculationFlags) loadDraftMetadata(ctx context.Context, target *gateway.ModelMetadata, options hub.Options) (*gateway.ModelMetadata, error) {
	if f.DraftModel == "" {
		return nil, nil
	}
	draft, err := loadNativeMetadata(ctx, gateway.ModelSource{Model: f.DraftModel}, options)
	if err != nil {
		return nil, fmt.Errorf("--draft-model: %w", err)
	}
	if err := checkSameTokens(target, draft); err != nil {
		return nil, fmt.Errorf("--draft-model %s has another tokenizer than --model: %w. Choose a smaller model of the same family", f.DraftModel, err)
	}
	return draft, nil
}

// checkSameTokens compares the text of every token id. Only the target's tokenizer encodes
// text, and a model may add special tokens that the other lacks.
func checkSameTokens(target, draft *gateway.ModelMetadata) error {
	const maxAddedTokenCount = 128
	expected, actual := target.Processor.Tokenizer, draft.Processor.Tokenizer
	if max(expected.Size()-actual.Size(), actual.Size()-expected.Size()) > maxAddedTokenCount {
		return fmt.Errorf("it has %d tokens, expected %d", actual.Size(), expected.Size())
	}
	for id := range int32(min(expected.Size(), actual.Size())) {
		if actualText, expectedText := string(actual.Bytes(id)), string(expected.Bytes(id)); actualText != expectedText {
			return fmt.Errorf("token %d is %q, expected %q", id, actualText, expectedText)
		}
	}
	return nil
}
