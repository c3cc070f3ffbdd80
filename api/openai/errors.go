package openai

import (
	"net/http"
	"strings"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
	"kvrelay/internal/optional"
	"kvrelay/internal/quota"
)

type errorEnvelope struct {
	Error errorBody `json:"error"`
}

type errorBody struct {
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

func newErrorBody(err *inference.Error) errorBody {
	body := errorBody{
		Message: strings.ToValidUTF8(err.Message, "\uFFFD"), // It may quote a URL, which can contain any bytes.
		Type:    "invalid_request_error",
		Param:   optional.FromString(err.Param),
		Code:    err.Code,
	}
	switch {
	case httpio.GetStandardStatus(err) >= http.StatusInternalServerError:
		body.Type = "server_error"
	case err.ExceededLimit == quota.Tokens:
		body.Type = "tokens"
	case err.Kind == inference.KindRateLimited:
		body.Type = "requests"
	}
	return body
}

// ErrorEncoder is the [httpio.ErrorEncoder] of every endpoint except /v1/responses.
type ErrorEncoder struct{}

// EncodeError returns the standard status and OpenAI's error envelope.
func (ErrorEncoder) EncodeError(err *inference.Error) (status int, body any) {
	return httpio.GetStandardStatus(err), errorEnvelope{newErrorBody(err)}
}

// WriteErrorEvent replaces the unsent chunks, of which the last may be incomplete, by the error envelope.
func (ErrorEncoder) WriteErrorEvent(events *httpio.EventWriter, err *inference.Error) error {
	events.Discard()
	return events.WriteJSON("", errorEnvelope{newErrorBody(err)})
}

// ResponsesErrorEncoder is the [httpio.ErrorEncoder] of /v1/responses.
type ResponsesErrorEncoder struct{ ErrorEncoder }

// An errorEvent has the fields of OpenAI's specification, and also the "error"
// member, without which the SDKs do not raise an exception.
type errorEvent struct {
	Type           string    `json:"type"`
	SequenceNumber int       `json:"sequence_number"`
	Code           string    `json:"code"`
	Message        string    `json:"message"`
	Param          *string   `json:"param"`
	Error          errorBody `json:"error"`
}

// WriteErrorEvent appends an "error" event to the unsent events, so that the sequence numbers have no gap.
func (ResponsesErrorEncoder) WriteErrorEvent(events *httpio.EventWriter, err *inference.Error) error {
	body := newErrorBody(err)
	return events.WriteJSON("error", errorEvent{"error", events.EventCount(), body.Code, body.Message, body.Param, body})
}
