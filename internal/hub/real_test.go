package hub_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kvrelay/internal/hub"
	"kvrelay/internal/testenv"
)

// The test symlinks the weights blob into the new cache, so that it is verified against the
// hub's checksum without a second download.
func TestRealHubServesDefaultModel(t *testing.T) {
	blobPath, err := filepath.EvalSymlinks(filepath.Join(testenv.DownloadDefaultModel(t), weightsFile))
	assertNoError(t, err)
	cacheDirectory := t.TempDir()
	t.Setenv("HF_HUB_CACHE", cacheDirectory)
	blobDirectory := filepath.Join(cacheDirectory, "models--HuggingFaceTB--SmolLM2-135M-Instruct", "blobs")
	assertNoError(t, os.MkdirAll(blobDirectory, 0o755))
	assertNoError(t, os.Symlink(blobPath, filepath.Join(blobDirectory, filepath.Base(blobPath))))

	directory, err := hub.Resolve(t.Context(), hub.DefaultModel, hub.WithShortRetryDelay(hub.Options{}))
	if errors.Is(err, hub.ErrUnreachable) {
		testenv.SkipMissingDependency(t, "this test needs the hub: %v", err)
	}
	assertNoError(t, err)
	for name, expected := range map[string]string{"config.json": "LlamaForCausalLM", "tokenizer_config.json": "chat_template"} {
		if actual, err := os.ReadFile(filepath.Join(directory, name)); !strings.Contains(string(actual), expected) {
			t.Errorf("%s does not contain %q (error: %v)", name, expected, err)
		}
	}
}

func runPython(t *testing.T, script string) string {
	t.Helper()
	const prelude = "import sys\ntry:\n    import huggingface_hub as hf\nexcept ImportError:\n    sys.exit(77)\n"
	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "python3"), "-c", prelude+script)
	cmd.Env = append(os.Environ(), "HF_HUB_DISABLE_TELEMETRY=1")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if cmd.ProcessState.ExitCode() == 77 {
		testenv.SkipMissingDependency(t, "this test needs python3 with huggingface_hub")
	}
	if err != nil {
		t.Fatalf("%v: %s", err, &stderr)
	}
	return strings.TrimSpace(string(output))
}

func TestPythonReadsCacheWrittenByResolve(t *testing.T) {
	fake := newFakeHub(t)
	directory := fake.resolveAndVerify(testModelID, hub.Options{})
	t.Setenv("HF_HUB_OFFLINE", "1")
	actual := runPython(t, `
cache = hf.scan_cache_dir()
assert not cache.warnings, cache.warnings
assert [repo.nb_files for repo in cache.repos] == [5]
assert hf.try_to_load_from_cache("acme/tiny", "generation_config.json") is hf._CACHED_NO_EXIST
print(hf.hf_hub_download("acme/tiny", "model.safetensors"))`)
	if expected := filepath.Join(directory, weightsFile); actual != expected {
		t.Errorf("actual %s, expected %s", actual, expected)
	}
}

func TestResolveReadsCacheWrittenByPython(t *testing.T) {
	fake := newFakeHub(t)
	runPython(t, `
for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"]:
    hf.hf_hub_download("acme/tiny", name)`)
	t.Setenv("HF_HUB_OFFLINE", "1")
	fake.resolveAndVerify(testModelID, hub.Options{})
}
