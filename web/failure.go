package web

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"regexp"
	"strings"
	"sync"

	"kvrelay"
	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/quota"
)

// A failure describes a request's error. An error's message can quote the request, and
// so can its param, so a failure holds only text that is compiled into the binary.
type failure struct {
	Status int    `json:"status"`
	Code   string `json:"code"`
	Param  string `json:"param,omitzero"`
	Cause  string `json:"cause"`
	// IsMidStream means that the response had started with status 200, so Status was not sent.
	IsMidStream bool `json:"isMidStream,omitzero"`

	kind inference.ErrorKind // 0 for a successful request
}

// describeFailure describes err, whose [inference.ToError] is clientErr. sentStatus is 0 if there was no response.
func describeFailure(err error, clientErr *inference.Error, sentStatus int) failure {
	result := failure{
		Status: sentStatus, Code: clientErr.Code, Param: sanitizeParam(clientErr.Param), Cause: getCause(err, clientErr),
		IsMidStream: sentStatus == http.StatusOK, kind: clientErr.Kind,
	}
	if sentStatus < http.StatusBadRequest {
		result.Status = httpio.GetStandardStatus(clientErr)
	}
	return result
}

// describeSequenceError describes the end of a background request's sequence. err may be nil.
func describeSequenceError(err error) failure {
	switch {
	case err == nil:
		return failure{}
	case errors.Is(err, context.Canceled):
		return failure{kind: inference.KindCancelled}
	}
	return describeFailure(err, inference.ToError(err), 0)
}

// getOutcome distinguishes a request that the server refused from one that it could not complete.
func (f *failure) getOutcome(hasStage, hasOutput bool) outcome {
	switch {
	case f.kind == 0:
		return outcomeDone
	case f.kind == inference.KindCancelled:
		return outcomeCancelled
	case f.kind == inference.KindInternal, f.kind == inference.KindUnavailable && hasStage, f.kind == inference.KindOverloaded && hasOutput:
		return outcomeFailed
	}
	return outcomeRejected
}

type rejectionClass int

const (
	rejectedClientError rejectionClass = iota
	rejectedRateLimited
	rejectedUnavailable
	rejectionClassCount
)

func (f *failure) getRejectionClass() rejectionClass {
	switch {
	case f.Status == http.StatusTooManyRequests:
		return rejectedRateLimited
	case f.Status >= http.StatusInternalServerError:
		return rejectedUnavailable
	}
	return rejectedClientError
}

var causeByLimit = map[quota.Kind]string{
	quota.Requests:    "The tenant is over its limit of requests per minute.",
	quota.Tokens:      "The tenant is over its limit of tokens per minute.",
	quota.Concurrency: "The tenant is over its limit of concurrent requests.",
}

// engineCauses are in order of precedence, because an error can match several.
var engineCauses = []struct {
	err   error
	cause string
}{
	{engine.ErrDiverged, "Its worker was lost, and the replacement did not reproduce the output that was already sent."},
	{engine.ErrLost, "Its worker was lost, and no other worker could continue it."},
	{engine.ErrBusy, "The queue or the workers were full."},
	{engine.ErrStopped, "The gateway or its worker shut down before the response was complete."},
	{engine.ErrNoWorker, "No worker was in service, or none with a suitable fingerprint and context length."},
	{engine.ErrUnsupported, "The workers' release lacks a feature that the request needs."},
	{engine.ErrNoTokenAllowed, "allowed_token_ids and bad_words exclude every possible token."},
}

var causeByCode = map[string]string{
	"context_length_exceeded":    "The prompt and the completion exceed the model's context length.",
	"host_not_allowed":           "The server has no API key, so it accepts only a loopback Host header.",
	"invalid_api_key":            "The API key is missing or invalid.",
	"invalid_conversation":       "The chat template rejected the messages, or the model has none.",
	"invalid_json":               "The body is not one JSON object, or exceeds a JSON limit.",
	"invalid_request":            "The model's engine rejected the request.",
	"invalid_value":              "A field is missing, of the wrong type or out of range.",
	"loading":                    "The model was still loading.",
	"method_not_allowed":         "The path does not accept POST.",
	"model_not_found":            "The model is not served, or the tenant may not use it.",
	"origin_not_allowed":         "The Origin header is not in --allowed-origin.",
	"request_timeout":            "The client did not send the body in time.",
	"request_too_large":          "The request exceeds a size limit.",
	"response_not_found":         "No stored response has that id.",
	"response_store_unavailable": "The response store did not respond.",
	"unknown_url":                "No endpoint has this path. The client's base URL may be wrong.",
	"unsupported_parameter":      "A field is not supported.",
}

func getCause(err error, clientErr *inference.Error) string {
	if limit := clientErr.ExceededLimit; limit != "" {
		return cmp.Or(causeByLimit[limit], "The request does not fit the memory budget, or its tenant's share of it.")
	}
	for _, known := range engineCauses {
		if errors.Is(err, known.err) {
			return known.cause
		}
	}
	if clientErr.Code == "internal_error" {
		return "A worker or the gateway had an unexpected error. The gateway's log has its text, under the request's id."
	}
	return cmp.Or(causeByCode[clientErr.Code], "The response's error message has the details.")
}

// getFieldNames returns the set of the keys in the OpenAPI document, which include the API's field names.
var getFieldNames = sync.OnceValue(func() map[string]bool {
	names := map[string]bool{}
	for _, match := range regexp.MustCompile(`[\s{]([a-z][a-z0-9_]*):\s`).FindAllStringSubmatch(kvrelay.OpenAPI, -1) {
		names[match[1]] = true
	}
	return names
})

// sanitizeParam returns the top-level field of param if the API defines it. The
// rest of the path is dropped, because a client chooses the keys of maps and schemas.
func sanitizeParam(param string) string {
	if index := strings.IndexAny(param, ".["); index >= 0 {
		param = param[:index]
	}
	if param == "" || !getFieldNames()[param] {
		return ""
	}
	return strings.Clone(param)
}
