package testenv

import (
	"strings"
	"testing"
)

// AssertError expects a one-line error that contains each of substrings, and not
// "s3cret", which marks the secrets in tests.
func AssertError(t *testing.T, err error, substrings ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("no error; expected one that contains %q", substrings)
	}
	for _, substring := range substrings {
		if !strings.Contains(err.Error(), substring) {
			t.Errorf("the error does not contain %q: %v", substring, err)
		}
	}
	if strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("the error has several lines or contains a secret: %v", err)
	}
}
