package config

import (
	"slices"
	"testing"

	"kvrelay/internal/testenv"
)

func TestPrecedenceIsFlagThenEnvironmentThenFile(t *testing.T) {
	assertResolved := func(expectedMaxSeqs int, keys []string, args ...string) {
		t.Helper()
		actual := mustParse(t, append([]string{"serve"}, args...)...).Serve
		if actual.MaxSeqs != expectedMaxSeqs || !slices.Equal(actual.APIKey, keys) {
			t.Errorf("actual %d and %q, expected %d and %q", actual.MaxSeqs, actual.APIKey, expectedMaxSeqs, keys)
		}
	}
	assertResolved(8, nil)

	t.Setenv("KVRELAY_CONFIG", writeTempFile(t, "max-seqs: 1\napi-key: [a, b]\n"))
	t.Setenv("KVRELAY_MAX_SEQS", "")
	assertResolved(1, []string{"a", "b"})
	assertResolved(5, nil, "--config", writeTempFile(t, "max-seqs: 5"))

	t.Setenv("KVRELAY_MAX_SEQS", "2\r")
	t.Setenv("KVRELAY_API_KEY", `["c","d"]`)
	assertResolved(2, []string{"c", "d"})

	t.Setenv("KVRELAY_MAX_SEQS", "wrong, but not used")
	assertResolved(3, []string{"e"}, "--max-seqs=3", "--api-key=e")
}

func TestStringListSyntaxVariants(t *testing.T) {
	for _, args := range [][]string{
		{"--no-auth", "api, admin,"},
		{"--no-auth", "api", "--no-auth", "admin\r"},
		{"--config", writeTempFile(t, "no-auth: api, admin")},
	} {
		if actual := mustParse(t, append([]string{"serve"}, args...)...).Serve.NoAuth; !slices.Equal(actual, []string{"api", "admin"}) {
			t.Errorf("%q: actual list %q", args, actual)
		}
	}
}

func TestNumbersAreDecimal(t *testing.T) {
	var root testCLI
	file := writeTempFile(t, "max-model-len: 1_024\nmodels: [{model: m, max-model-len: 0200}]")
	if _, err := parseArgs(&root, []string{"gateway", "--config", file}); err != nil || root.Gateway.MaxModelLen != 1024 || root.Gateway.Models[0].Flags.MaxModelLen != 200 {
		t.Errorf("actual %+v, %v", root.Gateway, err)
	}
	if actual := mustParse(t, "serve", "--max-seqs", "0100").Serve.MaxSeqs; actual != 100 {
		t.Errorf("0100 is parsed as %d, expected 100", actual)
	}
}

func TestFileSyntaxAndEncodingVariants(t *testing.T) {
	for name, content := range map[string]string{
		"plain":                 "log-level: warn\nlisten: 80\napi-key: ['0123']\necho: true\n",
		"Windows":               "\ufefflog-level: warn\r\nlisten: 80\r\napi-key:\r\n  - 0123\r\necho: True\r\n",
		"comments":              "# ours\n---\nlog-level: warn # quiet\n\nlisten: \"80\"\napi-key: [0123]\necho: yes\n...\n",
		"one value for a list":  "log-level: warn\nlisten: 80\napi-key: 0123\necho: true",
		"underscores":           "log_level: warn\nlisten: 80\napi_key: [0123]\necho: true\n",
		"keys with no value":    "log-level: warn\nlisten: 80\napi-key:\n- 0123\necho: true\nmax-seqs:\nno-auth:\n-\n",
		"another command's key": "log-level: warn\nlisten: 80\napi-key: 0123\necho: true\nready: true\n",
		"an anchor":             "log-level: warn\nlisten: 80\nadmin-key: &k 0123\napi-key: [*k]\necho: true\n",
		"JSON":                  `{"log-level": "warn", "listen": 80, "api-key": ["0123"], "echo": true}`,
	} {
		t.Run(name, func(t *testing.T) {
			root := mustParse(t, "serve", "--config", writeTempFile(t, content))
			if actual := root.Serve; root.LogLevel != "warn" || actual.Listen != "80" || !slices.Equal(actual.APIKey, []string{"0123"}) || !actual.Echo || actual.MaxSeqs != 8 {
				t.Errorf("actual %+v", root)
			}
		})
	}
	for _, empty := range []string{"", "\r\n", "\ufeff", "# nothing yet\n", "---\n"} {
		if actual := mustParse(t, "serve", "--config", writeTempFile(t, empty)).Serve.Listen; actual != "127.0.0.1:8000" {
			t.Errorf("%q set --listen to %q", empty, actual)
		}
	}
}

func TestInvalidSettingErrorNamesOrigin(t *testing.T) {
	for content, substrings := range map[string][]string{
		"listen: 80\nlisen: 81":          {"kvrelay.yaml line 2", `unknown key "lisen"`},
		"config: other.yaml":             {`unknown key "config"`},
		"max-seqs: 1\nmax_seqs: 2":       {"line 2", "set twice"},
		"max-seqs: 1\n---\nmax-seqs: 2":  {"line 3", "set twice"},
		"\nmax-seqs: many":               {"--max-seqs", `"many"`, "line 2"},
		"admin-key: [s3cret, b]":         {"--admin-key", "one value", "line 1"},
		"api-key:\n  team: s3cret":       {"line 1", "no keys below it"},
		"api-key: [[s3cret]]":            {"line 1", "a list of values"},
		"api-key:s3cret":                 {"line 1", "a space after the colon"},
		"listen: 80\napi-key: \"s3cret":  {"not valid YAML", "line 2"},
		"listen: 80\napi-key: *s3cret":   {"not valid YAML", "line 2"},
		"listen: 80\nadmin-key: !s3cret": {"line 2", "quotes"},
		"listen: 80\nadmin-key: &s3cret": {"line 2", "quotes"},
		"no-auth: [api, everything]":     {"--no-auth: must be one of", "line 1"},
	} {
		_, err := parseArgs(&testCLI{}, []string{"serve", "--config", writeTempFile(t, content)})
		testenv.AssertError(t, err, substrings...)
	}

	_, err := parseArgs(&testCLI{}, []string{"serve", "--config", "missing.yaml"})
	testenv.AssertError(t, err, "--config", "missing.yaml")

	t.Setenv("KVRELAY_MAX_SEQS", "many")
	_, err = parseArgs(&testCLI{}, []string{"serve"})
	testenv.AssertError(t, err, "--max-seqs", "from KVRELAY_MAX_SEQS")
}
