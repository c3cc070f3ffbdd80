package config

import (
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

// A keySource is one way to give one credential to a command.
type keySource struct {
	command, flag string
	kind          string // "flag", "variable", "file", "tenant", or "reference" for ${NAME} in the file
}

func listKeySources() []keySource {
	sources := []keySource{{"serve", "api-key", "tenant"}}
	for _, kind := range []string{"flag", "variable", "file", "reference"} {
		sources = append(sources, keySource{"serve", "api-key", kind}, keySource{"gateway", "admin-key", kind},
			keySource{"gateway", "worker-secret", kind}, keySource{"worker", "worker-secret", kind})
	}
	return sources
}

// parseKeys returns every credential of a command line.
func parseKeys(args ...string) ([]string, error) {
	var root testCLI
	if _, err := parseArgs(&root, args); err != nil {
		return nil, err
	}
	keys := slices.Concat(root.Serve.APIKey, []string{
		string(root.Serve.AdminKey), string(root.Gateway.AdminKey), string(root.Gateway.WorkerSecret), string(root.Worker.WorkerSecret),
	})
	for _, tenant := range root.Serve.Tenants {
		keys = append(keys, tenant.keys...)
	}
	return slices.DeleteFunc(keys, func(key string) bool { return key == "" }), nil
}

// parseValue passes value to the command of s, and returns the parsed keys.
func (s keySource) parseValue(t *testing.T, value string) ([]string, error) {
	quotedValue, err := json.Marshal(strings.ReplaceAll(value, "${", "$${"))
	if err != nil {
		t.Fatal(err)
	}
	args := []string{s.command}
	switch s.kind {
	case "flag":
		args = append(args, "--"+s.flag+"="+value)
	case "variable":
		t.Setenv(formatVariableName(s.flag), value)
	case "file":
		args = append(args, "--config", writeTempFile(t, s.flag+": "+string(quotedValue)))
	case "tenant":
		args = append(args, "--config", writeTempFile(t, "tenants: [{name: team, api-key: "+string(quotedValue)+"}]"))
	case "reference":
		t.Setenv("TEST_KEY", value)
		args = append(args, "--config", writeTempFile(t, s.flag+": ${TEST_KEY}"))
	}
	return parseKeys(args...)
}

func assertKeys(t *testing.T, input string, actual []string, err error, expected ...string) {
	t.Helper()
	if err != nil || !slices.Equal(actual, expected) {
		t.Errorf("%q: actual keys %q, error %v; expected %q", input, actual, err, expected)
	}
}

func TestEverySourceValidatesKeysIdentically(t *testing.T) {
	for _, source := range listKeySources() {
		t.Run(fmt.Sprint(source), func(t *testing.T) {
			for _, key := range []string{"0123", "1e5", "#abc123", "-abc", "pa$$word", `a\b`, "a'b", "x${HOME", "YWJj+/==", "ädmin", "$2b$10$abc"} {
				for _, input := range []string{key, " " + key + "\r\n"} {
					actual, err := source.parseValue(t, input)
					assertKeys(t, input, actual, err, key)
				}
			}
			for input, cause := range map[string]string{
				"": "empty", " \r\n": "empty",
				"s3cret\ns3cret": "line break", "s3cret\rs3cret": "line break",
				"Bearer s3cret": "whitespace", "s3cret # production": "whitespace", "s3cret\u00a0b": "whitespace",
				"s3cret\x1b[0m": "control character", "\ufeffs3cret": "invisible", "s3cret\u200b": "invisible",
				`"s3cret"`: "quotes", `'s3cret'`: "quotes", "“s3cret”": "quotes", `""`: "quotes",
				`"s3cret-0123456789,s3cret-9876543210"`: "quotes",
				"$s3cret":                               "unexpanded", "${s3cret}": "unexpanded", "$(s3cret)": "unexpanded", "%s3cret%": "unexpanded", "null": "placeholder",
				"sk-${s3cret}": "unexpanded", "${s3cret}-${s3cret}-1": "unexpanded", "sk-$(s3cret)-1": "unexpanded", "None": "placeholder",
			} {
				_, err := source.parseValue(t, input)
				testenv.AssertError(t, err, source.flag, cause)
			}
		})
	}
}

func TestCommaSplittingNeverProducesShortKey(t *testing.T) {
	const firstKey, secondKey = "0123456789abcdef", "fedcba9876543210"
	for _, source := range listKeySources() {
		t.Run(fmt.Sprint(source), func(t *testing.T) {
			if source.flag != "api-key" || source.kind != "flag" && source.kind != "variable" {
				actual, err := source.parseValue(t, "Zk39fjq,x")
				assertKeys(t, "Zk39fjq,x", actual, err, "Zk39fjq,x")
				return
			}
			for input, expected := range map[string][]string{
				firstKey + "," + secondKey:        {firstKey, secondKey},
				firstKey + ", " + secondKey + ",": {firstKey, secondKey},
				`["a", "b"]`:                      {"a", "b"},
				`["Zk39fjq,x"]`:                   {"Zk39fjq,x"},
				`Zk39fjq\,x`:                      {"Zk39fjq,x"},
			} {
				actual, err := source.parseValue(t, input)
				assertKeys(t, input, actual, err, expected...)
			}
			for input, cause := range map[string]string{
				"s3cret,x": "at least 16", firstKey + "," + secondKey[1:]: "at least 16", "s3cret,": "at least 16",
				firstKey + ",," + secondKey: "item 2: the key is empty", "[]": "empty", `["s3cret",null]`: "item 2",
				"[s3cret-" + firstKey + ", " + secondKey + "]": "JSON array",
			} {
				_, err := source.parseValue(t, input)
				testenv.AssertError(t, err, "--api-key", cause)
			}
		})
	}
}

func TestMissingOrAmbiguousKeyInFileIsRejected(t *testing.T) {
	t.Setenv("TEST_KEY", "s3cret")
	for content, cause := range map[string]string{
		"api-key:":                          "missing or empty",
		"api-key: ~":                        "missing or empty",
		"api-key: #s3cret":                  "starts with #",
		"admin-key: #s3cret":                "starts with #",
		"api-key: []":                       "empty",
		"api-key:\n# - s3cret":              "missing or empty",
		"api-key:\n- s3cret\n- #s3cret":     "item 2",
		"api-key: s3cret,x":                 "comma is ambiguous",
		"api-key: '${TEST_KEY},${HOME}'":    "comma is ambiguous",
		"{api-key: Zk39fjq,s3cret}":         "contains a comma",
		"api-key:\n  s3cret\n  s3cret":      "whitespace",
		"api-key: |\n  s3cret\n  s3cret":    "line break",
		"api-key: $TEST_KEY":                "with braces",
		"api-key: [${TEST_KEY}]":            "${NAME} inside [ ]",
		"tenants:\n- name: a\n  api-key: #": "starts with #",
	} {
		_, err := parseKeys("serve", "--config", writeTempFile(t, content))
		testenv.AssertError(t, err, cause)
	}
}

func TestErrorOmitsMisplacedKeyArgument(t *testing.T) {
	for args, cause := range map[string]string{
		"serve --api-key a s3cret":        "several arguments",
		"serve --admin-key=a s3cret":      "several arguments",
		"serve --api-key -s3cret":         `with "="`,
		"worker --worker-secret --s3cret": `with "="`,
		"serve --api-key":                 "expected a key",
		"serve --api-key s3cret\xff":      "invalid UTF-8",
	} {
		_, err := parseKeys(strings.Split(args, " ")...)
		testenv.AssertError(t, err, cause)
	}
}
