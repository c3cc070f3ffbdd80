package hub_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

const shardFile = "shard.safetensors"

// serveBothCheckpoints serves a real model whose model.safetensors and whose only
// shard differ in one weight. configuredName is transformers_weights, or "" for none.
func serveBothCheckpoints(t *testing.T, configuredName string) *fakeHub {
	t.Helper()
	fake, directory := newFakeHub(t), testenv.CreateTinyModel(t, "llama")
	for _, name := range []string{"config.json", weightsFile} {
		data, err := os.ReadFile(filepath.Join(directory, name))
		assertNoError(t, err)
		fake.files[name] = string(data)
	}
	fake.files[shardFile] = fake.files[weightsFile][:len(fake.files[weightsFile])-2] + "\x00\x40"
	fake.files[indexFile] = "\ufeff" + `{"weight_map": {"a": "` + shardFile + `"}}`
	if configuredName != "" {
		fake.files["config.json"] = strings.Replace(fake.files["config.json"], "{", `{"transformers_weights": "`+configuredName+`",`, 1)
	}
	return fake
}

func loadDigest(t *testing.T, directory string) string {
	t.Helper()
	model, err := cpu.Load(t.Context(), directory, 1, kernel.None)
	assertNoError(t, err)
	defer model.Close()
	return model.Digest
}

// The precedence is that of _get_resolved_checkpoint_files in transformers 5.27.
func TestWeightFileSelectionMatchesTransformers(t *testing.T) {
	for name, testCase := range map[string]struct {
		configuredName string
		cachedFiles    []string
		expected       string
	}{
		"empty cache":                        {"", nil, weightsFile},
		"cached index without its shard":     {"", []string{indexFile}, weightsFile},
		"cached index and shard":             {"", []string{indexFile, shardFile}, weightsFile},
		"cached single file and index":       {"", []string{weightsFile, indexFile}, weightsFile},
		"everything cached":                  {"", []string{weightsFile, indexFile, shardFile}, weightsFile},
		"configured index":                   {indexFile, nil, shardFile},
		"configured index, cached single":    {indexFile, []string{weightsFile}, shardFile},
		"configured file, everything cached": {shardFile, []string{weightsFile, indexFile, shardFile}, shardFile},
	} {
		t.Run(name, func(t *testing.T) {
			fake := serveBothCheckpoints(t, testCase.configuredName)
			referenceDirectory := testenv.CreateTinyModel(t, "llama")
			writeFile(t, filepath.Join(referenceDirectory, weightsFile), fake.files[testCase.expected])
			expectedDigest := loadDigest(t, referenceDirectory)
			writeFile(t, fake.getCachePath("refs", "main"), testCommit)
			for _, file := range testCase.cachedFiles {
				writeFile(t, fake.getCachePath("snapshots", testCommit, file), fake.files[file])
			}

			directory, err := hub.Resolve(t.Context(), testModelID, hub.Options{})
			assertNoError(t, err)
			if actual := loadDigest(t, directory); actual != expectedDigest {
				t.Errorf("the model digest is %s, expected that of %s, %s", actual, testCase.expected, expectedDigest)
			}
			for _, r := range fake.takeRequests() {
				if r.isCDN && (r.file != testCase.expected || slices.Contains(testCase.cachedFiles, r.file)) {
					t.Errorf("%s was downloaded", r.file)
				}
			}
			if _, err := hub.Resolve(t.Context(), directory, hub.Options{}); err != nil {
				t.Errorf("Resolve rejected the snapshot as a local directory: %v", err)
			}
		})
	}
}

func TestInvalidTransformersWeightsValueIsReported(t *testing.T) {
	for configuredName, expected := range map[string]string{
		"other.safetensors":    "other.safetensors is missing",
		"../model.safetensors": "plain file name",
		"pytorch_model.bin":    "ends in .safetensors",
	} {
		serveBothCheckpoints(t, configuredName)
		assertResolveFails(t, testModelID, "transformers_weights", expected)
	}
}
