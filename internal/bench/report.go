package bench

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"strings"
)

// A Report is the result of [Run]. Token counts, rates and latencies cover only the successful requests.
// Its JSON form is documented in docs/bench.md.
type Report struct {
	URL          string  `json:"url"`
	Model        string  `json:"model"`
	Concurrency  int     `json:"concurrency"`
	Seconds      float64 `json:"seconds"`
	SuccessCount int     `json:"succeeded"`
	FailureCount int     `json:"failed"`

	PromptTokenCount int `json:"prompt_tokens"`
	CachedTokenCount int `json:"cached_tokens"`
	OutputTokenCount int `json:"output_tokens"`

	RequestRate     float64 `json:"requests_per_second"`
	PromptTokenRate float64 `json:"prompt_tokens_per_second"`
	OutputTokenRate float64 `json:"output_tokens_per_second"`

	// Each is nil if it has no sample.
	TimeToFirstToken  *Distribution `json:"time_to_first_token_ms"`
	InterTokenLatency *Distribution `json:"inter_token_latency_ms"`
	ChunkGap          *Distribution `json:"chunk_gap_ms"`
	RequestDuration   *Distribution `json:"request_duration_ms"`

	Errors []ErrorCount `json:"errors"` // by descending Count
	// Notes qualify the figures.
	Notes []string `json:"notes"`
}

// A Distribution is in milliseconds.
type Distribution struct {
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	Max  float64 `json:"max"`
}

// An ErrorCount is the number of requests that failed with one [RequestError.Cause].
type ErrorCount struct {
	Cause   string `json:"cause"`
	Count   int    `json:"count"`
	Example string `json:"example"` // the first one's message
}

// WriteJSON writes r as one JSON object.
func (r *Report) WriteJSON(w io.Writer) error {
	data, err := json.Marshal(r, jsontext.WithIndent("  "))
	if err == nil {
		_, err = fmt.Fprintf(w, "%s\n", data)
	}
	return err
}

// WriteText writes r as a summary and a table.
func (r *Report) WriteText(w io.Writer) error {
	var text strings.Builder
	fmt.Fprintf(&text, "Target      %q at %s\n", r.Model, r.URL)
	fmt.Fprintf(&text, "Requests    %d succeeded, %d failed, %d at a time, in %.1f s\n", r.SuccessCount, r.FailureCount, r.Concurrency, r.Seconds)
	if r.SuccessCount > 0 {
		computeMean := func(count int) float64 { return float64(count) / float64(r.SuccessCount) }
		fmt.Fprintf(&text, "Tokens      %.0f prompt (%.0f cached) and %.0f output per request\n", computeMean(r.PromptTokenCount), computeMean(r.CachedTokenCount), computeMean(r.OutputTokenCount))
		fmt.Fprintf(&text, "Throughput  %.1f output tokens/s, %.1f prompt tokens/s, %.2f requests/s\n", r.OutputTokenRate, r.PromptTokenRate, r.RequestRate)
		fmt.Fprintf(&text, "\n%-20s %9s %9s %9s %9s %9s\n", "Milliseconds", "mean", "p50", "p90", "p99", "max")
	}
	writeRow := func(name string, values *Distribution) {
		if values != nil {
			fmt.Fprintf(&text, "%-20s %9.1f %9.1f %9.1f %9.1f %9.1f\n", name, values.Mean, values.P50, values.P90, values.P99, values.Max)
		}
	}
	writeRow("time to first token", r.TimeToFirstToken)
	writeRow("inter-token latency", r.InterTokenLatency)
	writeRow("gap between chunks", r.ChunkGap)
	writeRow("request duration", r.RequestDuration)
	if len(r.Errors)+len(r.Notes) > 0 {
		text.WriteString("\n")
	}
	for _, errorCount := range r.Errors {
		fmt.Fprintf(&text, "Error       %d × %s: %s\n", errorCount.Count, errorCount.Cause, errorCount.Example)
	}
	for _, note := range r.Notes {
		fmt.Fprintf(&text, "Note        %s\n", note)
	}
	_, err := io.WriteString(w, text.String())
	return err
}
