package inference

import (
	"testing"

	"kvrelay/internal/chat"
	"kvrelay/internal/testenv"
)

func TestEstimateOfOneTokenIsAtMostOne(t *testing.T) {
	processor, err := chat.Load(testenv.GetTokenizerDirectory(), "")
	if err != nil {
		t.Fatal(err)
	}
	estimator := newTokenCountEstimator(processor.Tokenizer)
	for id := range int32(processor.Tokenizer.Size()) {
		if actual := estimator.estimateText(string(processor.Tokenizer.Bytes(id))); actual > 1.000001 {
			t.Errorf("estimate of token %d: actual %g, expected at most 1", id, actual)
		}
	}
}
