package modelspec

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func writeModelDirectory(t *testing.T, files map[string]string) string {
	t.Helper()
	directory := t.TempDir()
	for name, contents := range files {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(contents), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return directory
}

func TestStopIDsAreReadFromBothConfigFiles(t *testing.T) {
	directory := writeModelDirectory(t, map[string]string{"config.json": `{"eos_token_id": 0}`, generationConfigFileName: `{"eos_token_id": [7, 9]}`})
	if actual, err := ReadStopIDs(directory); err != nil || !slices.Equal(actual, []int32{0, 7, 9}) {
		t.Errorf("actual %v, %v", actual, err)
	}
	if actual, err := ReadStopIDs(writeModelDirectory(t, map[string]string{"config.json": `{"eos_token_id": null}`})); err != nil || len(actual) > 0 {
		t.Errorf("for null: actual %v, %v", actual, err)
	}
}

func TestSamplingDefaultsContainOnlyKeysSetInFile(t *testing.T) {
	for contents, expected := range map[string]SamplingDefaults{
		`{"do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95}`:   {Temperature: new(float32(0.6)), TopK: new(20), TopP: new(float32(0.95))},
		"\ufeff{\"temperature\": 0,\r\n\"top_k\": null, \"max_new_tokens\": 9}": {Temperature: new(float32(0)), MaxNewTokens: new(9)},
		`{"do_sample": false, "max_length": 20}`:                                {},
	} {
		actual, err := ReadSamplingDefaults(writeModelDirectory(t, map[string]string{generationConfigFileName: contents}))
		if diff := cmp.Diff(expected, actual); err != nil || diff != "" {
			t.Errorf("%s: %v %s", contents, err, diff)
		}
	}
}

func TestInvalidSamplingDefaultErrorNamesTheKey(t *testing.T) {
	for key, value := range map[string]string{"temperature": "-1", "top_p": "95", "top_k": `"many"`, "repetition_penalty": "0", "max_new_tokens": "0"} {
		_, err := ReadSamplingDefaults(writeModelDirectory(t, map[string]string{generationConfigFileName: `{"` + key + `":` + value + `}`}))
		if err == nil || !strings.Contains(err.Error(), key) || !strings.Contains(err.Error(), generationConfigFileName) {
			t.Errorf("%s: %v", key, err)
		}
	}
}
