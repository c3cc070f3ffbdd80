package testenv

import (
	"testing"

	"kvrelay/internal/hub"
)

// DownloadDefaultModel returns the directory of the default model, and downloads the model
// into the Hugging Face cache if it is absent. Tests must not write to the directory.
func DownloadDefaultModel(tb testing.TB) string {
	tb.Helper()
	directory, err := hub.Resolve(tb.Context(), hub.DefaultModel, hub.Options{})
	if err != nil {
		SkipMissingDependency(tb, "this test needs the default model: %v", err)
	}
	return directory
}
