package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/tidwall/gjson"
)

// The causes of failures, other than an HTTP status.
const (
	causeTimeout         = "timeout"
	causeConnection      = "connection failed"
	causeTruncatedStream = "truncated stream"
	causeErrorEvent      = "error event"
	causeInvalidResponse = "invalid response"
)

// A RequestError is the failure of one request. Requests that fail in the same way have the same Cause.
type RequestError struct{ Cause, Message string }

func (e *RequestError) Error() string { return e.Cause + ": " + e.Message }

// newRequestError makes both texts single lines without the API key, which some servers quote.
func (c *Client) newRequestError(cause, message string) *RequestError {
	sanitize := func(text string) string {
		if c.apiKey != "" {
			text = strings.ReplaceAll(text, c.apiKey, "[key]")
		}
		return fmt.Sprintf("%.300s", strings.Join(strings.FieldsFunc(strings.ToValidUTF8(text, "?"), unicode.IsControl), " "))
	}
	return &RequestError{sanitize(cause), sanitize(message)}
}

// newTransportError replaces cause if ctx has timed out.
func (c *Client) newTransportError(ctx context.Context, cause string, err error) *RequestError {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return c.newRequestError(causeTimeout, "the response was not complete within --request-timeout")
	}
	return c.newRequestError(cause, err.Error())
}

// newServerError appends the error's code to cause. It reads OpenAI's error object, and the
// flatter forms of vLLM, Ollama and FastAPI.
func (c *Client) newServerError(cause string, response gjson.Result, defaultMessage string) *RequestError {
	errorObject := response.Get("error")
	if code := cmp.Or(errorObject.Get("code").Str, errorObject.Get("type").Str); code != "" {
		cause += " " + code
	}
	return c.newRequestError(cause, cmp.Or(errorObject.Get("message").Str, errorObject.Str, response.Get("message").Str, response.Get("detail").Str, defaultMessage))
}
