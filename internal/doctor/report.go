package doctor

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize/english"
)

// A Status is the result of a check.
type Status string

// The statuses.
const (
	StatusOK      Status = "ok"
	StatusSkipped Status = "skipped" // the check could not run, or does not apply
	StatusWarning Status = "warning"
	StatusFailed  Status = "failed"
)

// A Finding is the result of one check of one subject. Its JSON form is documented in docs/doctor.md.
type Finding struct {
	Status Status `json:"status"`
	Check  string `json:"check"`
	Model  string `json:"model,omitempty"`
	// Subject is the Redis server, the worker or the pair of workers that was checked.
	Subject string `json:"subject,omitempty"`
	// Observed describes the measured value, and Values has its numbers.
	Observed string             `json:"observed"`
	Values   map[string]float64 `json:"values,omitempty"`
	// Fix is the change to make. Every warning and failure has one.
	Fix string `json:"fix,omitempty"`
}

// withResult returns a copy of f with status, observed and fix.
func (f Finding) withResult(status Status, observed, fix string) Finding {
	f.Status, f.Observed, f.Fix = status, observed, fix
	return f
}

// withMessage is withResult for an error or a log message of the form "cause; remedy".
// defaultFix applies if message has no remedy.
func (f Finding) withMessage(status Status, message, defaultFix string) Finding {
	cause, remedy, _ := strings.Cut(message, "; ")
	return f.withResult(status, cause, cmp.Or(remedy, defaultFix))
}

// A Report holds the findings of a run.
type Report []Finding

// CountFindings returns the number of findings with status.
func (r Report) CountFindings(status Status) (count int) {
	for _, finding := range r {
		if finding.Status == status {
			count++
		}
	}
	return count
}

// WriteJSON writes r as one JSON object, whose status is that of the worst finding.
func (r Report) WriteJSON(w io.Writer) error {
	overallStatus := StatusOK
	for _, status := range []Status{StatusWarning, StatusFailed} {
		if r.CountFindings(status) > 0 {
			overallStatus = status
		}
	}
	data, err := json.Marshal(struct {
		Status   Status    `json:"status"`
		Findings []Finding `json:"findings"`
	}{overallStatus, r}, json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.WithIndent("  "))
	if err == nil {
		_, err = fmt.Fprintf(w, "%s\n", data)
	}
	return err
}

// WriteText writes a line for each finding and each fix, under a heading for each model.
func (r Report) WriteText(w io.Writer) error {
	const rowFormat = "%-8s %-16s %s\n"
	var text strings.Builder
	for i, finding := range r {
		if finding.Model != "" && (i == 0 || r[i-1].Model != finding.Model) {
			fmt.Fprintf(&text, "\nModel %s\n", finding.Model)
		}
		if finding.Subject != "" {
			finding.Observed = finding.Subject + ": " + finding.Observed
		}
		if finding.Status == StatusFailed {
			finding.Status = "FAILED"
		}
		fmt.Fprintf(&text, rowFormat, finding.Status, finding.Check, replaceControlCharacters(finding.Observed))
		if finding.Fix != "" {
			fmt.Fprintf(&text, rowFormat, "", "", "fix: "+replaceControlCharacters(finding.Fix))
		}
	}
	_, err := fmt.Fprintf(w, "%s\n%d ok, %d skipped, %s, %d failed\n", strings.TrimPrefix(text.String(), "\n"), r.CountFindings(StatusOK),
		r.CountFindings(StatusSkipped), english.Plural(r.CountFindings(StatusWarning), "warning", ""), r.CountFindings(StatusFailed))
	return err
}

// replaceControlCharacters keeps a server's message on one line, and out of the terminal's escape sequences.
func replaceControlCharacters(text string) string {
	return strings.Join(strings.FieldsFunc(text, unicode.IsControl), " ")
}
