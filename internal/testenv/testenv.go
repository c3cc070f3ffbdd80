// Package testenv provides real test dependencies: servers, models and tokenizers. A
// missing dependency skips the test, or fails it when CI=true.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"testing"
)

// SkipMissingDependency skips the test with a formatted reason, or fails it when CI=true.
func SkipMissingDependency(tb testing.TB, format string, args ...any) {
	tb.Helper()
	reason := fmt.Sprintf(format, args...)
	if os.Getenv("CI") == "true" {
		tb.Fatal(reason)
	}
	tb.Skip(reason)
}

// FindProgram returns the path of a program that the test needs.
func FindProgram(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		SkipMissingDependency(tb, "this test needs %s on the PATH", name)
	}
	return path
}
