package main

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestKeysAreCheckedAndExpandedAtStartAndOnReload(t *testing.T) {
	t.Setenv("TEST_KEY", "s3cret,y")
	file := writeTempFile(t, `api-key: "s3cret,x"`)
	server := startTinyServe(t, "--config", file)
	assertAccepted := func(expected string) {
		t.Helper()
		for _, key := range []string{"s3cret,x", "s3cret,y", "s3cret", "x", "y", "${TEST_KEY}", "$TEST_KEY", ""} {
			server.Key = key
			if status := server.GetHTTPStatus("/v1/models"); (status == http.StatusOK) != (key == expected) {
				t.Errorf("the key %q gets status %d; expected only %q to be accepted", key, status, expected)
			}
		}
	}
	assertAccepted("s3cret,x")
	for _, step := range []struct{ content, message, key string }{
		{"api-key: $TEST_KEY", "unexpanded variable", "s3cret,x"},
		{"api-key: ${TEST_UNSET}", "TEST_UNSET is not set", "s3cret,x"},
		{"api-key: ${TEST_KEY}\nadmin-key: #s3cret", "missing or empty", "s3cret,x"},
		{"api-key: ${TEST_KEY}\nmodels: [{model: m}]", "only with a restart", "s3cret,x"},
		{"api-key: ${TEST_KEY}", "reloaded the settings", "s3cret,y"},
	} {
		writeFile(t, file, step.content)
		server.Signal("HUP")
		server.WaitForLog(step.message)
		assertAccepted(step.key)
	}
	if strings.Contains(server.ReadLog(), "s3cret") {
		t.Errorf("the log contains a key:\n%s", server.ReadLog())
	}
}

// Package config tests the key syntax. This test checks that each real flag has one of its credential types.
func TestEveryCredentialFlagValidatesItsKey(t *testing.T) {
	for _, args := range [][2]string{
		{"serve", "--api-key"},
		{"serve", "--admin-key"},
		{"serve", "--worker-secret"},
		{"gateway", "--api-key"},
		{"gateway", "--admin-key"},
		{"gateway", "--worker-secret"},
		{"worker", "--worker-secret"},
	} {
		for key, cause := range map[string]string{"": "is empty", " ": "is empty", "Bearer s3cret": "whitespace"} {
			_, err := parseArgs(&cli{}, []string{args[0], args[1], key})
			testenv.AssertError(t, err, args[1], cause)
		}
	}
}

func TestEmptyTenantListRequiresAPIKey(t *testing.T) {
	for _, content := range []string{"tenants:", "tenants: []"} {
		_, err := parseArgs(&cli{}, []string{"serve", "--config", writeTempFile(t, content)})
		testenv.AssertError(t, err, "every caller would be accepted")
	}
	access := mustParse(t, "serve", "--config", writeTempFile(t, "api-key: a\ntenants: []")).Serve.toAccessConfig()
	if !slices.Equal(access.APIKeys, []string{"a"}) || len(access.Tenants) > 0 {
		t.Errorf("actual %+v, expected only the key a", access)
	}
}
