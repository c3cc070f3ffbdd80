package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"kvrelay/internal/testenv"
)

// A fakeHub serves directories as models. The owner "private" requires the token "s3cret".
type fakeHub struct {
	*httptest.Server
	directories map[string]string // by model id

	mu          sync.Mutex
	commitIndex int      // of the commit that every branch points to
	downloads   []string // the model id, file name and range of each GET
	// onPartialWeights, if set, makes a response stall in the middle of the weights, and is then called.
	onPartialWeights func()
}

// startFakeHub also sets HF_ENDPOINT to the hub, and HF_HOME to an empty directory.
func startFakeHub(t *testing.T, directories map[string]string) *fakeHub {
	hub := &fakeHub{directories: directories}
	hub.Server = httptest.NewServer(hub)
	t.Cleanup(hub.Close)
	for name := range strings.FieldsSeq("HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_TOKEN HF_TOKEN_PATH HUGGING_FACE_HUB_TOKEN") {
		t.Setenv(name, "")
	}
	t.Setenv("HF_HOME", t.TempDir())
	t.Setenv("HF_ENDPOINT", hub.URL)
	return hub
}

func (h *fakeHub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mu.Lock()
	commit := fmt.Sprintf("%040d", h.commitIndex)
	h.mu.Unlock()
	id, path, _ := strings.Cut(r.URL.Path[1:], "/resolve/")
	revision, name, _ := strings.Cut(path, "/")
	data, err := os.ReadFile(filepath.Join(h.directories[id], name))
	writeError := func(status int, code string) {
		w.Header().Set("X-Error-Code", code)
		w.WriteHeader(status)
	}
	switch {
	case h.directories[id] == "", strings.HasPrefix(id, "private/") && r.Header.Get("Authorization") != "Bearer s3cret":
		writeError(http.StatusUnauthorized, "RepoNotFound")
		return
	case !slices.Contains([]string{"main", "v1", commit}, revision):
		writeError(http.StatusNotFound, "RevisionNotFound")
		return
	case err != nil:
		writeError(http.StatusNotFound, "EntryNotFound")
		return
	}
	w.Header().Set("X-Repo-Commit", commit)
	w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(data)))
	h.mu.Lock()
	onPartialWeights := h.onPartialWeights
	if r.Method == http.MethodGet {
		h.downloads = append(h.downloads, strings.TrimSpace(id+" "+name+" "+r.Header.Get("Range")))
	}
	h.mu.Unlock()
	if onPartialWeights == nil || r.Method != http.MethodGet || !strings.HasSuffix(name, ".safetensors") {
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(string(data)))
		return
	}
	_, _ = w.Write(data[:partialWeightBytes])
	_ = http.NewResponseController(w).Flush()
	onPartialWeights()
	<-r.Context().Done()
}

const partialWeightBytes = 1000

func (h *fakeHub) takeDownloads() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	downloads := strings.Join(h.downloads, "\n")
	h.downloads = nil
	return downloads
}

func mustPull(t *testing.T, args ...string) (directories []string) {
	t.Helper()
	status, stdout, stderr := runInProcess(t.Context(), append([]string{"pull"}, args...)...)
	if status != 0 {
		t.Fatalf("pull %q: %s", args, stderr)
	}
	return strings.Fields(stdout)
}

func TestPulledModelsAreServedWithoutTheHub(t *testing.T) {
	llama, qwen2, qwen3 := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "qwen2"), testenv.CreateTinyModel(t, "qwen3")
	writeFile(t, filepath.Join(llama, "pytorch_model.bin"), "unused")
	hub := startFakeHub(t, map[string]string{"acme/llama": llama, "acme/draft": qwen2, "acme/remote": qwen3})
	configPath := writeTempFile(t, fmt.Sprintf(`
api-key: ${TEST_API_KEY}
models:
  - {model: acme/llama@v1, served-model-name: m, draft-model: acme/draft}
  - {model: acme/remote, worker: "${TEST_WORKER_URL}"}
  - {model: acme/absent, engine: vllm, mode: passthrough, worker: "127.0.0.1:%[1]d"}
  - {model: absent, engine: openai, worker-api-key: "${TEST_API_KEY}", worker: "127.0.0.1:%[1]d"}
`, testenv.FindFreePort(t)))

	directories := mustPull(t, "--config", configPath) // It needs none of the variables.
	if downloads := hub.takeDownloads(); len(directories) != 3 || strings.Contains(downloads, ".bin") || strings.Contains(downloads, "acme/remote model") {
		t.Fatalf("actual directories %q, expected 3; the downloads must exclude unused files and a remote model's weights:\n%s", directories, downloads)
	}
	hub.Close()
	if actual := mustPull(t, "acme/draft", "acme/llama@v1"); !slices.Equal(actual, []string{directories[1], directories[0]}) {
		t.Errorf("a second pull printed %q, expected the first two of %q in reverse order", actual, directories)
	}

	expected := streamCompletion(t, newSDKClient(startTinyServe(t, "--served-model-name", "m")), buildLongRequest(8, 1))
	fromDirectory := startTinyServe(t, "--served-model-name", "m", "--model", directories[0])
	streamCompletion(t, newSDKClient(fromDirectory), buildLongRequest(8, 1)).assertEqual(t, expected)
	t.Setenv("TEST_API_KEY", "none")
	t.Setenv("TEST_WORKER_URL", startWorker(t, qwen3).URL)
	server := testenv.StartKvrelay(t, "serve", "--threads", "1", "--config", configPath).WaitForReady()
	streamCompletion(t, newSDKClient(server), buildLongRequest(8, 1)).assertEqual(t, expected)
	if strings.Contains(server.ReadLog(), "without the hub") {
		t.Error("serve tried to reach the hub, although the cache is complete")
	}
}

func TestPullUpdatesCachedBranchButNotCommit(t *testing.T) {
	llama := testenv.CreateTinyModel(t, "llama")
	hub := startFakeHub(t, map[string]string{"acme/llama": llama})
	oldDirectory := mustPull(t, "acme/llama")[0]
	hub.takeDownloads()

	const newTemplate = "{{ messages[0].content }}"
	writeFile(t, filepath.Join(llama, "chat_template.jinja"), newTemplate)
	hub.mu.Lock()
	hub.commitIndex++
	hub.mu.Unlock()
	newDirectory := mustPull(t, "acme/llama")[0]
	if actual := hub.takeDownloads(); actual != "acme/llama chat_template.jinja" || readFileText(t, newDirectory, "chat_template.jinja") != newTemplate {
		t.Errorf("actual downloads %q, expected only the changed file", actual)
	}
	// The hub no longer has the old commit, so a request for it would fail.
	if actual := mustPull(t, "acme/llama@"+filepath.Base(oldDirectory))[0]; actual != oldDirectory {
		t.Errorf("actual directory of the old commit %s, expected %s", actual, oldDirectory)
	}
	t.Setenv("HF_HUB_OFFLINE", "1")
	if status, stdout, stderr := runInProcess(t.Context(), "pull", "acme/llama"); status != 0 || stdout != newDirectory+"\n" || stderr != "" {
		t.Errorf("offline: status %d, stdout %q, stderr %q, expected only %s", status, stdout, stderr, newDirectory)
	}
}

func TestPullErrorsNameTheCause(t *testing.T) {
	llama, mamba := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "llama")
	writeFile(t, filepath.Join(mamba, "config.json"), strings.NewReplacer("llama", "mamba", "Llama", "Mamba").Replace(readFileText(t, mamba, "config.json")))
	hub := startFakeHub(t, map[string]string{"private/llama": llama, "acme/mamba": mamba})
	for _, testCase := range []struct{ model, token, expected string }{
		{"private/llama", "", "set HF_TOKEN if the model is private"},
		{"private/llama@v1", "s3cret-of-another-account", "set HF_TOKEN if the model is private"},
		{"private/llama@v2", "s3cret", `no revision "v2"`},
		{"acme/mamba", "", "add --no-weights"},
	} {
		t.Setenv("HF_TOKEN", testCase.token)
		status, stdout, stderr := runInProcess(t.Context(), "pull", testCase.model)
		if status != 1 || stdout != "" || !strings.Contains(stderr, testCase.model) || !strings.Contains(stderr, testCase.expected) || strings.Contains(stderr, "s3cret") {
			t.Errorf("%s: status %d, stdout %q, stderr %q, expected an error with %q", testCase.model, status, stdout, stderr, testCase.expected)
		}
	}
	t.Setenv("HF_TOKEN", "s3cret")
	if directories := mustPull(t, "--no-weights", "acme/mamba", "private/llama@v1"); len(directories) != 2 || strings.Contains(hub.takeDownloads(), "safetensors") {
		t.Errorf("actual directories %q, expected 2 and no download of weights", directories)
	}
}

func TestInterruptedPullIsUnusableAndResumes(t *testing.T) {
	hub := startFakeHub(t, map[string]string{"acme/llama": testenv.CreateTinyModel(t, "llama")})
	ctx, cancel := context.WithCancel(t.Context())
	hub.onPartialWeights = sync.OnceFunc(func() {
		defer cancel()
		for ticks := time.Tick(time.Millisecond); ctx.Err() == nil; <-ticks {
			paths, _ := filepath.Glob(filepath.Join(os.Getenv("HF_HOME"), "hub/*/blobs/*.incomplete"))
			if info, err := os.Stat(strings.Join(paths, "")); err == nil && info.Size() == partialWeightBytes {
				return
			}
		}
	})
	if status, stdout, stderr := runInProcess(ctx, "pull", "acme/llama"); status != 1 || stdout != "" || stderr != "kvrelay: interrupted\n" {
		t.Fatalf("status %d, stdout %q, stderr %q", status, stdout, stderr)
	}
	t.Setenv("HF_HUB_OFFLINE", "1")
	if status, _, stderr := runInProcess(t.Context(), "worker", "--model", "acme/llama", "--listen", "0"); status != 1 || !strings.Contains(stderr, "lacks some of the model's files") {
		t.Errorf("a worker on the partial download: status %d, stderr %q", status, stderr)
	}

	t.Setenv("HF_HUB_OFFLINE", "")
	hub.takeDownloads()
	hub.mu.Lock()
	hub.onPartialWeights = nil
	hub.mu.Unlock()
	mustPull(t, "acme/llama")
	if downloads := hub.takeDownloads(); !strings.HasSuffix(strings.Split(downloads, "\n")[0], fmt.Sprintf(".safetensors bytes=%d-", partialWeightBytes)) {
		t.Errorf("the second pull did not start with the rest of the weights:\n%s", downloads)
	}
	t.Setenv("HF_HUB_OFFLINE", "1")
	startWorker(t, "acme/llama").WaitForReady()
}
