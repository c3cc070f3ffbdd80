package bench

import (
	"context"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/tmaxmax/go-sse"
)

// The paths of the endpoints, after the base URL.
const (
	PathChat        = "/chat/completions"
	PathCompletions = "/completions"
)

// A Stream describes one complete response.
type Stream struct {
	StartTime time.Time
	// ChunkTimes are the arrival times of the chunks that have output. There is at least one.
	ChunkTimes []time.Time
	// FinishTime is the arrival time of the finish reason. Tokens without text may precede it.
	FinishTime time.Time
	// The counts are the server's if HasUsage. Otherwise OutputTokenCount is the number of ChunkTimes.
	PromptTokenCount, CachedTokenCount, OutputTokenCount int
	HasUsage                                             bool
}

// GetTimeToFirstToken returns the time until the first output of any kind, including reasoning.
func (s *Stream) GetTimeToFirstToken() time.Duration { return s.ChunkTimes[0].Sub(s.StartTime) }

// GetInterTokenLatency returns the mean time per token after the first. ok is false if all output arrived in one chunk.
func (s *Stream) GetInterTokenLatency() (latency time.Duration, ok bool) {
	if len(s.ChunkTimes) < 2 || s.OutputTokenCount < 2 {
		return 0, false
	}
	return s.FinishTime.Sub(s.ChunkTimes[0]) / time.Duration(s.OutputTokenCount-1), true
}

// ListChunkGaps returns the intervals between consecutive ChunkTimes.
func (s *Stream) ListChunkGaps() (gaps []time.Duration) {
	for i, chunkTime := range s.ChunkTimes[1:] {
		gaps = append(gaps, chunkTime.Sub(s.ChunkTimes[i]))
	}
	return gaps
}

// StreamRequest posts fields to path, and reads the response to its end. It calls onOutput, unless that
// is nil, after each chunk that has output. A failure of the request is a [*RequestError].
func (c *Client) StreamRequest(ctx context.Context, path string, fields map[string]any, onOutput func()) (*Stream, error) {
	body, err := c.encodeBody(fields)
	if err != nil {
		return nil, err
	}
	stream := &Stream{StartTime: time.Now()}
	resp, err := c.sendRequest(ctx, http.MethodPost, path, body)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	hasEvents := false
	for event, err := range sse.Read(resp.Body, &sse.ReadConfig{MaxEventSize: maxBodyBytes}) {
		if err != nil {
			return nil, c.newTransportError(ctx, causeTruncatedStream, err)
		}
		arrivalTime, chunk := time.Now(), gjson.Parse(event.Data)
		if hasEvents = true; strings.TrimSpace(event.Data) == "[DONE]" {
			_, _ = io.CopyN(io.Discard, resp.Body, maxBodyBytes) // The connection is reused only after the end of the body.
			break
		}
		if chunk.Get("error").Type != gjson.Null || event.Type == "error" {
			return nil, c.newServerError(causeErrorEvent, chunk, "the stream has an error without a message")
		}
		if stream.readUsage(chunk.Get("usage")); hasOutput(chunk) {
			if stream.ChunkTimes = append(stream.ChunkTimes, arrivalTime); onOutput != nil {
				onOutput()
			}
		}
		if chunk.Get("choices.0.finish_reason").Str != "" {
			stream.FinishTime = arrivalTime
		}
	}
	switch {
	case !hasEvents:
		return nil, c.newRequestError(causeInvalidResponse, "expected server-sent events, got Content-Type "+resp.Header.Get("Content-Type")+" with none")
	case stream.FinishTime.IsZero():
		return nil, c.newRequestError(causeTruncatedStream, "the stream ended without a finish_reason")
	case len(stream.ChunkTimes) == 0: // Every token was a special token, or a part of a character.
		stream.ChunkTimes = []time.Time{stream.FinishTime}
	}
	if !stream.HasUsage {
		stream.OutputTokenCount = len(stream.ChunkTimes)
	}
	return stream, nil
}

// hasOutput is false for a chunk that has only a role, a finish reason or usage.
func hasOutput(chunk gjson.Result) bool {
	choice := chunk.Get("choices.0")
	for name, value := range choice.Get("delta").ForEach { // Servers name reasoning differently.
		if name.Str != "role" && (value.Str != "" || value.IsArray() && value.Get("0").Exists()) {
			return true
		}
	}
	return choice.Get("text").Str != ""
}

// readUsage keeps the last usage of a stream, because some servers send cumulative counts in every chunk.
func (s *Stream) readUsage(usage gjson.Result) {
	if usage.Get("completion_tokens").Type != gjson.Number {
		return
	}
	s.HasUsage, s.PromptTokenCount, s.CachedTokenCount = true, int(usage.Get("prompt_tokens").Int()), int(usage.Get("prompt_tokens_details.cached_tokens").Int())
	// Some servers count reasoning tokens only in the total.
	s.OutputTokenCount = max(int(usage.Get("completion_tokens").Int()), int(usage.Get("total_tokens").Int())-s.PromptTokenCount)
}
