package main

import (
	"maps"
	"strings"
	"testing"

	"kvrelay/internal/testenv"

	"github.com/rs/zerolog"
	"github.com/tidwall/gjson"
)

func TestServeRejectsTopLevelLoRA(t *testing.T) {
	file := writeTempFile(t, "lora: adapter")
	_, err := parseArgs(&cli{}, []string{"serve", "--config", file})
	testenv.AssertError(t, err, `"lora"`, "line 1")
	for _, command := range []string{"gateway", "worker", "health"} {
		if _, err := parseArgs(&cli{}, []string{command, "--config", file}); err != nil {
			t.Errorf("%s rejects the shared file: %v", command, err)
		}
	}
	if _, err := parseArgs(&cli{}, []string{"serve", "--config", writeTempFile(t, "models: []\nlora:")}); err != nil {
		t.Errorf("empty settings are rejected: %v", err)
	}
	t.Setenv("KVRELAY_MODELS", "a,b")
	_, err = parseArgs(&cli{}, []string{"serve"})
	testenv.AssertError(t, err, "KVRELAY_MODELS", "in the --config file")
}

func TestIgnoredSettingsOfSharedConfigAreLogged(t *testing.T) {
	for _, testCase := range []struct{ args, content, expected string }{
		{"serve", "engine: vllm\nworker: a:1\nworker-secret: k", `["engine","worker"]`},
		{"worker", "models: [{model: m}]", `["models"]`},
		{"drill", "models: [{model: m}]", `["models"]`},
		{"worker --model m", "models: [{model: m}]", ""},
		{"worker", "api-key: k\nadmin-key: k", `["api-key","admin-key"]`},
		{"worker", "api-key: k\nworker-secret: k", ""},
		{"gateway", "worker: a:1\nquantize: int8", ""},
	} {
		var root cli
		command, err := parseArgs(&root, append(strings.Fields(testCase.args), "--config", writeTempFile(t, testCase.content)))
		if err != nil {
			t.Fatal(err)
		}
		var log strings.Builder
		root.warnUnusedSettings(command, zerolog.New(&log))
		if actual := gjson.Get(log.String(), "settings").Raw; actual != testCase.expected {
			t.Errorf("%s with %q: actual %s, expected %s", testCase.args, testCase.content, actual, testCase.expected)
		}
	}
}

func TestUnknownVariablesAreLoggedByName(t *testing.T) {
	expected := map[string]string{ // the suggestion for each
		"KVRELAY_APIKEY": "KVRELAY_API_KEY", "KVRELAY_API_KEYS": "KVRELAY_API_KEY", "kvrelay_admin_key": "KVRELAY_ADMIN_KEY",
		"KVRELAY_WORKER_SECERT": "KVRELAY_WORKER_SECRET", "KVRELAY_ADMIN_PORT": "KVRELAY_ADMIN_KEY", "KVRELAY_XYZ": "",
	}
	for name := range expected {
		t.Setenv(name, "s3cret")
	}
	for name := range strings.FieldsSeq(`STORE STORE_TTL STORE_PASSWORD_FILE STORE_CA API_KEY
		SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT PORT_8000_TCP PORT_8000_TCP_ADDR GATEWAY_SERVICE_HOST GATEWAY_PORT`) {
		t.Setenv("KVRELAY_"+name, "s3cret")
	}
	status, _, stderr := runInProcess(t.Context(), "version")
	actual := map[string]string{}
	for line := range strings.Lines(stderr) {
		actual[gjson.Get(line, "variable").Str] = gjson.Get(line, "suggestion").Str
	}
	if status != 0 || !maps.Equal(actual, expected) || strings.Contains(stderr, "s3cret") {
		t.Errorf("status %d; expected warnings for %q, actual:\n%s", status, expected, stderr)
	}
}
