package config

import (
	"slices"
	"testing"

	"kvrelay/internal/testenv"
)

func TestVariablesAreExpandedInEveryConfigValue(t *testing.T) {
	for name, value := range map[string]string{"HOST": "a", "LIMIT": "60\n", "NAMES": "x,y", "NESTED": "n${HOST}: #'"} {
		t.Setenv("TEST_"+name, value)
	}
	var root testCLI
	_, err := parseArgs(&root, []string{"gateway", "--listen", "81", "--config", writeTempFile(t, `
listen: ${TEST_UNSET} # The flag takes precedence.
threads: ${TEST_UNSET} # Only other commands take this key.
model: $${TEST_HOST}/$TEST_HOST/$$/${TEST_NESTED}
requests-per-minute: ${TEST_LIMIT}
served-model-name: ${TEST_NAMES}, z
worker: ["http://${TEST_HOST}:${TEST_LIMIT}"]
models:
- model: org/${TEST_HOST}
  decode: ${TEST_NAMES}
  max-model-len: ${TEST_LIMIT}
tenants:
- name: team-${TEST_HOST}
  api-key: ${TEST_NAMES}
  tokens-per-minute: ${TEST_LIMIT}
`)})
	if err != nil {
		t.Fatal(err)
	}
	gateway := root.Gateway
	model, tenant := gateway.Models[0].Flags, gateway.Tenants[0]
	actual := slices.Concat[[]string]([]string{gateway.Model, model.Model, tenant.name}, gateway.ServedModelName, gateway.Worker, model.Decode, tenant.keys)
	expected := []string{"${TEST_HOST}/$TEST_HOST/$$/n${HOST}: #'", "org/a", "team-a", "x,y", "z", "http://a:60", "x,y", "x,y"}
	if !slices.Equal(actual, expected) {
		t.Errorf("actual %q, expected %q", actual, expected)
	}
	if limits := [3]int{int(gateway.RequestsPerMinute), model.MaxModelLen, int(tenant.limits["tokens-per-minute"])}; limits != [3]int{60, 60, 60} {
		t.Errorf("actual limits %v, expected 60 for each", limits)
	}
}

func TestInvalidVariableReferenceIsRejected(t *testing.T) {
	t.Setenv("TEST_EMPTY", "")
	for content, substrings := range map[string][]string{
		"\napi-key: ${TEST_UNSET}":                       {"--api-key", "TEST_UNSET is not set", "line 2"},
		"tls-cert: ${TEST_EMPTY}":                        {"--tls-cert", "TEST_EMPTY is empty"},
		"worker: [a, '${TEST_UNSET}']":                   {"--worker", "TEST_UNSET is not set"},
		"models:\n- model: ${TEST_UNSET}":                {"TEST_UNSET is not set", "line 2"},
		"tenants:\n- name: ${TEST_UNSET}":                {"name: ", "TEST_UNSET is not set", "line 2"},
		"tenants:\n- tokens-per-minute: ${TEST_EMPTY}":   {"tokens-per-minute", "TEST_EMPTY is empty"},
		"admin-key: ${TEST_UNSET:-s3cret}":               {"no default value"},
		"worker-secret: s3cret${s3cret":                  {"$${"},
		"store: redis://:s3cret@${TEST_UNSET}/${TEST_B}": {"TEST_UNSET is not set"},
	} {
		_, err := parseArgs(&testCLI{}, []string{"gateway", "--config", writeTempFile(t, content)})
		testenv.AssertError(t, err, substrings...)
	}
}
