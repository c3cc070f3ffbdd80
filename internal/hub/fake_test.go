package hub_test

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"kvrelay/internal/hub"
)

const (
	testModelID = "acme/tiny"
	testCommit  = "0123456789abcdef0123456789abcdef01234567"
	weightsFile = "model.safetensors"
	indexFile   = "model.safetensors.index.json"
)

// A fakeHub serves acme/tiny as the hub does: small files through a relative redirect, and
// weights through a redirect to a CDN whose ETag is not a checksum.
type fakeHub struct {
	t         *testing.T
	files     map[string]string
	hfHome    string // HF_HOME
	hubServer *httptest.Server
	cdnServer *httptest.Server

	mu       sync.Mutex
	requests []recordedRequest
	fault    faultHandler
}

// A faultHandler either handles r and returns true, or returns false to run the normal
// handler.
type faultHandler func(w http.ResponseWriter, r recordedRequest) bool

type recordedRequest struct {
	*http.Request
	file  string
	isCDN bool
}

// newFakeHub starts a fake hub, and sets HF_ENDPOINT to it and HF_HOME to an empty
// directory.
func newFakeHub(t *testing.T) *fakeHub {
	t.Helper()
	fake := &fakeHub{t: t, hfHome: t.TempDir(), files: map[string]string{
		"config.json":           `{"model_type": "llama"}`,
		"tokenizer.json":        `{"model": {}}`,
		"tokenizer_config.json": `{"eos_token": "</s>"}`,
		"chat_template.jinja":   `{{ messages }}`,
		"pytorch_model.bin":     "never read",
		weightsFile:             generateRandomContent(100_000),
	}}
	fake.cdnServer = fake.startServer(true, func(w http.ResponseWriter, r recordedRequest) {
		w.Header().Set("ETag", `"`+strings.Repeat("c", 64)+`"`)
		http.ServeContent(w, r.Request, "", time.Time{}, strings.NewReader(fake.files[r.file]))
	})
	fake.hubServer = fake.startServer(false, fake.serveHub)
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if strings.HasPrefix(name, "HF_") || strings.HasPrefix(name, "HUGGING") || name == "TRANSFORMERS_OFFLINE" {
			t.Setenv(name, "") // to restore it afterwards
			os.Unsetenv(name)
		}
	}
	t.Setenv("HF_HOME", fake.hfHome)
	t.Setenv("HF_ENDPOINT", fake.hubServer.URL+"/")
	return fake
}

func generateRandomContent(byteCount int) string {
	data := make([]byte, byteCount)
	_, _ = rand.NewChaCha8([32]byte{byte(byteCount)}).Read(data)
	return string(data)
}

// filePrefixPattern matches the URL path before a file name. Its group captures the
// revision if the model is testModelID.
var filePrefixPattern = regexp.MustCompile(`^/(?:` + testModelID + `/resolve/([^/]+)/|api/resolve-cache/)?`)

func (fake *fakeHub) startServer(isCDN bool, handler func(http.ResponseWriter, recordedRequest)) *httptest.Server {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, httpRequest *http.Request) {
		r := recordedRequest{httpRequest, filePrefixPattern.ReplaceAllString(httpRequest.URL.EscapedPath(), ""), isCDN}
		fake.mu.Lock()
		fake.requests = append(fake.requests, r)
		fault := fake.fault
		fake.mu.Unlock()
		if fault == nil || !fault(w, r) {
			handler(w, r)
		}
	}))
	fake.t.Cleanup(server.Close)
	return server
}

func (fake *fakeHub) serveHub(w http.ResponseWriter, r recordedRequest) {
	content, isFound := fake.files[r.file]
	revision := filePrefixPattern.FindStringSubmatch(r.URL.EscapedPath())[1]
	header := w.Header()
	header.Set("X-Repo-Commit", testCommit)
	switch {
	case strings.HasPrefix(r.URL.Path, "/api/resolve-cache/"):
		header.Set("ETag", `W/"`+fake.computeETag(r.file)+`"`)
		http.ServeContent(w, r.Request, "", time.Time{}, strings.NewReader(content))
	case revision == "":
		writeErrorResponse(w, http.StatusUnauthorized, "RepoNotFound")
	case !slices.Contains([]string{"main", "refs%2Fpr%2F1", testCommit}, revision):
		writeErrorResponse(w, http.StatusNotFound, "RevisionNotFound")
	case !isFound:
		writeErrorResponse(w, http.StatusNotFound, "EntryNotFound")
	case strings.HasSuffix(r.file, ".safetensors"):
		header.Set("X-Linked-Etag", `"`+fake.computeETag(r.file)+`"`)
		header.Set("X-Linked-Size", strconv.Itoa(len(content)))
		http.Redirect(w, r.Request, fake.cdnServer.URL+"/"+r.file+"?signature=s3cret", http.StatusFound)
	default:
		http.Redirect(w, r.Request, "/api/resolve-cache/"+r.file, http.StatusTemporaryRedirect)
	}
}

func writeErrorResponse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func (fake *fakeHub) computeETag(file string) string {
	content := fake.files[file]
	if strings.HasSuffix(file, ".safetensors") {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(content), content)))
}

func (fake *fakeHub) injectFault(fault faultHandler) {
	fake.mu.Lock()
	defer fake.mu.Unlock()
	fake.fault = fault
}

// takeRequests returns the requests since it was last called.
func (fake *fakeHub) takeRequests() []recordedRequest {
	fake.mu.Lock()
	defer fake.mu.Unlock()
	requests := fake.requests
	fake.requests = nil
	return requests
}

// takeCDNRanges returns the Range header of each CDN request in [fakeHub.takeRequests].
func (fake *fakeHub) takeCDNRanges() (ranges []string) {
	for _, r := range fake.takeRequests() {
		if r.isCDN {
			ranges = append(ranges, r.Header.Get("Range"))
		}
	}
	return ranges
}

// sendTruncatedResponse responds to a request for the weights with only the first byteCount
// bytes of the body.
func (fake *fakeHub) sendTruncatedResponse(w http.ResponseWriter, r recordedRequest, byteCount int) {
	fullResponse := httptest.NewRecorder()
	http.ServeContent(fullResponse, r.Request, "", time.Time{}, strings.NewReader(fake.files[weightsFile]))
	w.Header().Set("Content-Length", strconv.Itoa(fullResponse.Body.Len()))
	w.WriteHeader(fullResponse.Code)
	_, _ = w.Write(fullResponse.Body.Next(byteCount))
	w.(http.Flusher).Flush()
}

// getCachePath returns a path in the model's cache directory.
func (fake *fakeHub) getCachePath(parts ...string) string {
	return filepath.Join(fake.hfHome, "hub", "models--acme--tiny", filepath.Join(parts...))
}

func (fake *fakeHub) getPartialPath() string {
	return fake.getCachePath("blobs", fake.computeETag(weightsFile)+".incomplete")
}

// resolveAndVerify resolves model and checks that the directory contains exactly the files
// that kvrelay reads.
func (fake *fakeHub) resolveAndVerify(model string, opts hub.Options) string {
	fake.t.Helper()
	directory, err := hub.Resolve(fake.t.Context(), model, hub.WithShortRetryDelay(opts))
	assertNoError(fake.t, err)
	for name, expected := range fake.files {
		actual, err := os.ReadFile(filepath.Join(directory, name))
		if name == "pytorch_model.bin" {
			if err == nil {
				fake.t.Errorf("%s was downloaded", name)
			}
		} else if string(actual) != expected {
			fake.t.Errorf("%s differs from the hub's (error: %v)", name, err)
		}
	}
	return directory
}

// assertResolveFails checks that Resolve returns a single-line error that contains
// expectedSubstrings and no secret.
func assertResolveFails(t *testing.T, model string, expectedSubstrings ...string) {
	t.Helper()
	_, err := hub.Resolve(t.Context(), model, hub.WithShortRetryDelay(hub.Options{}))
	if err == nil {
		t.Fatalf("Resolve(%q) succeeded, expected an error", model)
	}
	for _, substring := range expectedSubstrings {
		if !strings.Contains(err.Error(), substring) {
			t.Errorf("the error does not contain %q: %v", substring, err)
		}
	}
	if strings.Contains(err.Error(), "\n") || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("the error has several lines or a secret: %v", err)
	}
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	assertNoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	assertNoError(t, os.WriteFile(path, []byte(content), 0o644))
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A substringNotifier is a writer that closes matched at the first write that contains
// substring.
type substringNotifier struct {
	substring string
	matched   chan struct{}
	once      sync.Once
}

func (w *substringNotifier) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte(w.substring)) {
		w.once.Do(func() { close(w.matched) })
	}
	return len(p), nil
}
