package engine

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"strings"

	"github.com/tidwall/gjson"
)

// The paths of the endpoints that generate tokens.
const (
	PathCompletions = "/v1/completions"
	PathChat        = "/v1/chat/completions"
	PathResponses   = "/v1/responses"
	PathMessages    = "/v1/messages"
)

// IsGenerationPath reports whether path is [PathCompletions], [PathChat], [PathResponses] or [PathMessages].
func IsGenerationPath(path string) bool {
	return path == PathCompletions || path == PathChat || path == PathResponses || path == PathMessages
}

// A Forwarder sends a client's JSON request to a worker that does its own templating and tokenization.
// It is safe for concurrent use.
type Forwarder interface {
	// Forward runs req while the caller ranges over the result. The response arrives in
	// [EventFrames] events. The last has a FinishReason and at least one frame, and its
	// last frame has the usage if the worker reported any. A failure ends the stream with one error.
	Forward(ctx context.Context, req ForwardRequest) iter.Seq2[*Event, error]
}

// A ForwardRequest is a client's request in passthrough mode.
type ForwardRequest struct {
	Path  string
	Body  []byte // a JSON object with no duplicate names
	Model string // the name that the response must report

	// RootHash isolates the tenant's cache, as in [Request].
	RootHash [32]byte
	// Share selects the tenant that the request is scheduled for.
	Share Share
	// RoutingKey approximates the prompt, at [RoutingKeyBytesPerToken] bytes per token.
	// Prompts with a common prefix have keys with a common prefix.
	RoutingKey []byte
	// PromptTokenCount, if not 0, replaces the estimate from RoutingKey.
	PromptTokenCount int
	// Pin, if not nil, binds the batches of one pooling request to one fingerprint.
	Pin *FingerprintPin

	// ReserveMemory, if not nil, is called with the memory that a large body or event needs,
	// before it is buffered, and with that of the output kept for a failover. It may block. Its error
	// ends the request or its ability to fail over, respectively, and is no fault of the worker.
	ReserveMemory func(byteCount int) error
}

// RoutingKeyBytesPerToken converts between a routing key's length and a token count.
const RoutingKeyBytesPerToken = 4

// EstimatePromptTokens returns the prompt length to assume until the worker reports its usage.
func (r *ForwardRequest) EstimatePromptTokens() int {
	return cmp.Or(r.PromptTokenCount, max(1, len(r.RoutingKey)/RoutingKeyBytesPerToken))
}

// IsGeneration reports whether r generates tokens, unlike a request to the tokenizer.
func (r *ForwardRequest) IsGeneration() bool { return IsGenerationPath(r.Path) }

// HasNamedEvents reports whether the streams of path have SSE event names and end without [DONE].
func HasNamedEvents(path string) bool { return path == PathResponses || path == PathMessages }

// HasNamedEvents is [HasNamedEvents] for r's path.
func (r *ForwardRequest) HasNamedEvents() bool { return HasNamedEvents(r.Path) }

// CountPrompts returns the length of a list of prompts in JSON, or 1 if prompt is a string, a list of token ids, or empty.
func CountPrompts(prompt string) int {
	if !strings.HasPrefix(prompt, "[") {
		return 1
	}
	if firstItem := gjson.Get(prompt, "0"); !firstItem.Exists() || firstItem.Type == gjson.Number {
		return 1
	}
	return int(gjson.Get(prompt, "#").Int())
}

// An UpstreamError is an [ErrInvalid] from a worker, with details to return to the client.
type UpstreamError struct {
	Status  int // HTTP status code
	Param   string
	Message string // It may quote the request, so Error omits it.
}

func (e *UpstreamError) Error() string { return fmt.Sprintf("%v: status %d", ErrInvalid, e.Status) }
func (e *UpstreamError) Unwrap() error { return ErrInvalid }
