package openai

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"iter"
	"net/http"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
)

// A choiceFormatter converts deltas to the choice objects of Completions or Chat Completions.
type choiceFormatter interface {
	// getObjectNames returns the prefix of a response's "id", and its "object".
	getObjectNames(isStreamed bool) (idPrefix, object string)
	// formatChoice returns a complete choice of a non-streamed response.
	formatChoice(choice inference.Delta) any
	// formatChunks returns one choice object for each chunk that streams delta.
	// It may defer them to a later call, unless delta is the request's last.
	formatChunks(delta inference.Delta) []any
	// getPromptFields returns those of a non-streamed response as a whole.
	getPromptFields() promptFields
	// hasStarted reports whether formatChunks no longer defers the chunks of a choice.
	hasStarted(choiceIndex int) bool
}

// A completionResponse is a non-streamed response, or one chunk of a stream.
type completionResponse struct {
	ID                string `json:"id"`
	Object            string `json:"object"`
	Created           int64  `json:"created"`
	Model             string `json:"model"`
	SystemFingerprint string `json:"system_fingerprint,omitzero"`
	// Choices is a []any in a chunk, and otherwise a choiceList.
	Choices any `json:"choices"`
	// Usage is omitted if it is nil, and null if it is a nil *completionUsage.
	Usage         any                   `json:"usage,omitzero"`
	RelayMetadata *httpio.RelayMetadata `json:"kvrelay,omitzero"`
	promptFields
}

// A choiceList formats each choice only when it is encoded.
type choiceList struct {
	choices   iter.Seq[inference.Delta]
	formatter choiceFormatter
}

func (l choiceList) MarshalJSONTo(encoder *jsontext.Encoder) error {
	return encodeArray(encoder, l.choices, l.formatter.formatChoice)
}

// encodeArray encodes the result of format for each of items, and keeps none of the results.
func encodeArray[T any](encoder *jsontext.Encoder, items iter.Seq[T], format func(T) any) error {
	if err := encoder.WriteToken(jsontext.BeginArray); err != nil {
		return err
	}
	for item := range items {
		if err := json.MarshalEncode(encoder, format(item)); err != nil {
			return err
		}
	}
	return encoder.WriteToken(jsontext.EndArray)
}

type completionUsage struct {
	PromptTokens        int `json:"prompt_tokens"`
	CompletionTokens    int `json:"completion_tokens"`
	TotalTokens         int `json:"total_tokens"`
	PromptTokensDetails struct {
		CachedTokens int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
	CompletionTokensDetails struct {
		outputTokensDetails
		AcceptedPredictionTokens int `json:"accepted_prediction_tokens"`
		RejectedPredictionTokens int `json:"rejected_prediction_tokens"`
	} `json:"completion_tokens_details"`
}

type outputTokensDetails struct {
	ReasoningTokens int `json:"reasoning_tokens"`
}

func newCompletionUsage(result inference.Result) *completionUsage {
	usage := &completionUsage{
		PromptTokens: result.PromptTokens, CompletionTokens: result.CompletionTokens, TotalTokens: result.PromptTokens + result.CompletionTokens,
	}
	usage.PromptTokensDetails.CachedTokens, usage.CompletionTokensDetails.ReasoningTokens = result.Counters.CachedTokens, result.ReasoningTokens
	details := &usage.CompletionTokensDetails
	details.AcceptedPredictionTokens, details.RejectedPredictionTokens = result.Counters.AcceptedProposals, result.Counters.RejectedProposals
	return usage
}

// generateCompletion runs req and sends its output in the format of formatter.
func (h *Handlers) generateCompletion(w *httpio.ResponseWriter, r *http.Request, req *inference.Request, params *generationParams, formatter choiceFormatter) error {
	idPrefix, object := formatter.getObjectNames(req.IsStreamed())
	body := &completionResponse{ID: idPrefix + w.GeneratedID(), Object: object, Created: h.service.Now().Unix(), Model: params.getModelName(req)}
	if req.IsStreamed() {
		return httpio.Generate(w, r, h.service, req, newChunkEncoder(w.Events(), formatter, body, req.CountChoices(), params.StreamOptions.IncludeUsage))
	}
	return httpio.Generate(w, r, h.service, req, inference.NewAccumulator(req, func(choices iter.Seq[inference.Delta], result inference.Result) error {
		response := *body
		response.Choices = choiceList{choices, formatter}
		response.SystemFingerprint, response.promptFields = result.FingerprintID, formatter.getPromptFields()
		response.Usage, response.RelayMetadata = newCompletionUsage(result), httpio.NewRelayMetadata(result)
		return w.WriteJSON(http.StatusOK, &response)
	}))
}
