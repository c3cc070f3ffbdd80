package hub_test

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"kvrelay/internal/hub"
)

func TestCachedModelSendsNoRequests(t *testing.T) {
	fake := newFakeHub(t)
	directory := fake.resolveAndVerify(testModelID, hub.Options{})
	if expected := fake.getCachePath("snapshots", testCommit); directory != expected {
		t.Errorf("actual %s, expected %s", directory, expected)
	}
	for _, r := range fake.takeRequests()[1:] {
		if strings.Contains(r.URL.Path, "/main/") {
			t.Errorf("%s is not pinned to the commit", r.URL)
		}
	}
	for _, model := range []string{testModelID, testModelID + "/", " " + testModelID + "\r", testModelID + "@main", testModelID + "@" + testCommit, "https://huggingface.co/" + testModelID} {
		if actual := fake.resolveAndVerify(model, hub.Options{}); actual != directory {
			t.Errorf("Resolve(%q) returned %s, expected the cached snapshot", model, actual)
		}
	}
	if requests := fake.takeRequests(); len(requests) > 0 {
		t.Errorf("unexpected request for %s", requests[0].URL)
	}
}

func TestRevisionWithSlashesIsStoredAsNestedRef(t *testing.T) {
	fake := newFakeHub(t)
	fake.resolveAndVerify(testModelID+"@refs/pr/1", hub.Options{})
	if ref, err := os.ReadFile(fake.getCachePath("refs", "refs", "pr", "1")); string(ref) != testCommit {
		t.Errorf("actual ref %q (error: %v), expected testCommit", ref, err)
	}
}

func TestIndexedShardsAreDownloaded(t *testing.T) {
	fake := newFakeHub(t)
	delete(fake.files, weightsFile)
	fake.files[indexFile] = `{"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}`
	fake.files["one.safetensors"], fake.files["two.safetensors"] = generateRandomContent(1000), generateRandomContent(2000)
	fake.resolveAndVerify(testModelID, hub.Options{})
	if actual := fake.takeCDNRanges(); len(actual) != 2 {
		t.Errorf("actual %d downloads, expected 2", len(actual))
	}

	delete(fake.files, "two.safetensors")
	t.Setenv("HF_HOME", t.TempDir())
	assertResolveFails(t, testModelID, "two.safetensors", "complete copy")
}

func TestToolTemplateIsDownloadedFromSubdirectory(t *testing.T) {
	fake := newFakeHub(t)
	fake.files["additional_chat_templates/tool_use.jinja"] = "{{ tools }}"
	fake.resolveAndVerify(testModelID, hub.Options{})
}

func TestPartiallyCachedSnapshotIsCompleted(t *testing.T) {
	fake := newFakeHub(t)
	directory := fake.resolveAndVerify(testModelID, hub.Options{})
	fake.takeRequests()

	assertNoError(t, os.Remove(fake.getCachePath("blobs", fake.computeETag("tokenizer.json"))))
	assertNoError(t, os.Remove(filepath.Join(directory, weightsFile)))
	fake.resolveAndVerify(testModelID, hub.Options{})
	if len(fake.takeCDNRanges()) > 0 {
		t.Error("a valid blob was downloaded again")
	}

	assertNoError(t, os.Truncate(fake.getCachePath("blobs", fake.computeETag(weightsFile)), 10))
	assertNoError(t, os.Remove(filepath.Join(directory, weightsFile)))
	fake.resolveAndVerify(testModelID, hub.Options{})
}

func TestUnreachableHubFallsBackToCachedRequiredFiles(t *testing.T) {
	fake := newFakeHub(t)
	directory := fake.resolveAndVerify(testModelID, hub.Options{})
	assertNoError(t, os.RemoveAll(fake.getCachePath(".no_exist")))
	fake.hubServer.Close()

	var log strings.Builder
	fake.resolveAndVerify(testModelID, hub.Options{Log: zerolog.New(&log)})
	if !strings.Contains(log.String(), "optional files") {
		t.Errorf("no warning in %q", &log)
	}

	assertNoError(t, os.Remove(filepath.Join(directory, weightsFile)))
	assertResolveFails(t, testModelID, hub.ErrUnreachable.Error(), "check the network")
}

func TestTreeListingAvoidsRequestsForAbsentFiles(t *testing.T) {
	fake := newFakeHub(t)
	directory := fake.resolveAndVerify(testModelID, hub.Options{})
	assertNoError(t, os.RemoveAll(fake.getCachePath(".no_exist")))
	writeFile(t, fake.getCachePath("trees", testCommit+".json"), `{"format_version": 1, "files": {"chat_template.jinja": {"size": 14}}}`)
	fake.takeRequests()
	fake.resolveAndVerify(testModelID, hub.Options{})
	if len(fake.takeRequests()) > 0 {
		t.Error("unexpected request for a file that is absent from the tree listing")
	}
	assertNoError(t, os.Remove(filepath.Join(directory, "chat_template.jinja")))
	fake.resolveAndVerify(testModelID, hub.Options{})
}

func TestOfflineModeSendsNoRequests(t *testing.T) {
	fake := newFakeHub(t)
	t.Setenv("HF_HUB_OFFLINE", "true")
	assertResolveFails(t, testModelID, "unset HF_HUB_OFFLINE")
	if len(fake.takeRequests()) > 0 {
		t.Error("unexpected request in offline mode")
	}
}

func TestCheckConfigErrorAbortsDownload(t *testing.T) {
	fake := newFakeHub(t)
	errUnsupported := errors.New("unsupported architecture")
	assertRejected := func(model string) {
		t.Helper()
		_, err := hub.Resolve(t.Context(), model, hub.Options{CheckConfig: func(config []byte) error {
			if string(config) != fake.files["config.json"] {
				t.Errorf("CheckConfig received %q, expected the content of config.json", config)
			}
			return errUnsupported
		}})
		if !errors.Is(err, errUnsupported) {
			t.Errorf("%s: actual %v, expected the error of CheckConfig", model, err)
		}
	}
	assertRejected(testModelID)
	if slices.ContainsFunc(fake.takeRequests(), func(r recordedRequest) bool { return r.file != "config.json" }) {
		t.Error("a file other than config.json was requested")
	}
	assertRejected(fake.resolveAndVerify(testModelID, hub.Options{}))
	fake.hubServer.Close()
	assertRejected(testModelID)
}

func TestTokenIsSentToHubAndNotToCDN(t *testing.T) {
	for variable, expected := range map[string]string{"": "from-file", "from-variable": "from-variable"} {
		fake := newFakeHub(t)
		writeFile(t, filepath.Join(fake.hfHome, "token"), "\ufefffrom-file\r\n")
		t.Setenv("HF_TOKEN", variable)
		fake.resolveAndVerify(testModelID, hub.Options{})
		for _, r := range fake.takeRequests() {
			if actual := r.Header.Get("Authorization"); r.isCDN && actual != "" || !r.isCDN && actual != "Bearer "+expected {
				t.Errorf("%s received the unexpected Authorization header %q", r.URL, actual)
			}
		}
	}
}

func TestCacheDirectoryFollowsEnvironment(t *testing.T) {
	fake := newFakeHub(t)
	t.Setenv("HOME", fake.hfHome)
	t.Setenv("HF_HOME", "")
	for _, testCase := range []struct{ variable, value, expected string }{ // Each variable overrides the preceding ones.
		{"XDG_CACHE_HOME", "", ".cache/huggingface/hub"},
		{"XDG_CACHE_HOME", fake.hfHome + "/xdg", "xdg/huggingface/hub"},
		{"HF_HOME", "~/hf/", "hf/hub"},
		{"HF_HUB_CACHE", fake.hfHome + "/flat", "flat"},
	} {
		t.Setenv(testCase.variable, testCase.value)
		expected := filepath.Join(fake.hfHome, testCase.expected, "models--acme--tiny", "snapshots", testCommit)
		if actual := fake.resolveAndVerify(testModelID, hub.Options{}); actual != expected {
			t.Errorf("%s=%s: actual %s, expected %s", testCase.variable, testCase.value, actual, expected)
		}
	}
}

func TestResolveAcceptsLocalDirectoryPathForms(t *testing.T) {
	fake := newFakeHub(t)
	directory := filepath.Join(fake.hfHome, "acme", "tiny")
	for _, name := range []string{"config.json", "tokenizer.json", weightsFile} {
		writeFile(t, filepath.Join(directory, name), "{}")
	}
	t.Setenv("HOME", fake.hfHome)
	t.Chdir(fake.hfHome)
	for _, model := range []string{directory, directory + "/", "~/acme/tiny", "./acme/tiny/", "acme/tiny"} {
		if actual, err := hub.Resolve(t.Context(), model, hub.Options{}); actual != directory {
			t.Errorf("Resolve(%q) returned %q, %v, expected the local directory", model, actual, err)
		}
	}
	assertResolveFails(t, "", "specify a directory")
	assertResolveFails(t, "./acme/typo", "no such directory")
	assertResolveFails(t, "acme", "no config.json")
	assertResolveFails(t, "acme/tiny/config.json", "is a file")
	assertNoError(t, os.Remove(filepath.Join(directory, weightsFile)))
	assertResolveFails(t, directory, "safetensors weights")
	if len(fake.takeRequests()) > 0 {
		t.Error("unexpected request for a local directory")
	}
}

func TestErrorMessagesIncludeRemedy(t *testing.T) {
	fake := newFakeHub(t)
	assertResolveFails(t, "acme/typo", "acme/typo", "check the spelling")
	assertResolveFails(t, testModelID+"@v9", `no revision "v9"`)

	for _, testCase := range []struct {
		status                  int
		header, value, expected string
	}{
		{401, "X-Error-Code", "GatedRepo", "accept its terms at " + fake.hubServer.URL + "/acme/tiny, and set HF_TOKEN"},
		{403, "X-Error-Code", "GatedRepo", "accept its terms"},
		{401, "X-Error-Message", "Invalid credentials in Authorization header", "correct or remove HF_TOKEN"},
		{403, "Server", "mirror", "check the spelling"},
		{404, "Server", "mirror", "check the spelling"},
		{200, "Server", "captive portal", "check the network"},
	} {
		fake.takeRequests()
		fake.injectFault(func(w http.ResponseWriter, _ recordedRequest) bool {
			w.Header().Set(testCase.header, testCase.value)
			w.WriteHeader(testCase.status)
			return true
		})
		assertResolveFails(t, testModelID, testCase.expected)
		if requestCount := len(fake.takeRequests()); requestCount != 1 {
			t.Errorf("HTTP %d %s: actual %d requests, expected 1", testCase.status, testCase.value, requestCount)
		}
	}

	fake.injectFault(nil)
	delete(fake.files, weightsFile)
	assertResolveFails(t, testModelID, "safetensors weights")
	t.Setenv("HF_ENDPOINT", "user:s3cret@mirror")
	assertResolveFails(t, testModelID, "HF_ENDPOINT is not a valid URL")
}

func TestPathTraversalIsRejected(t *testing.T) {
	for _, name := range []string{"../x.safetensors", "/x.safetensors", `..\\x.safetensors`, "..", "a/../../x", ""} {
		fake := newFakeHub(t)
		delete(fake.files, weightsFile)
		fake.files[indexFile] = `{"weight_map": {"a": "` + name + `"}}`
		assertResolveFails(t, testModelID, "not a plain file name")
	}

	fake := newFakeHub(t)
	for _, header := range []string{"X-Repo-Commit", "ETag"} {
		fake.injectFault(func(w http.ResponseWriter, _ recordedRequest) bool {
			w.Header().Set("Content-Length", "0")
			w.Header().Set("X-Repo-Commit", testCommit)
			w.Header().Set("ETag", testCommit)
			w.Header().Set(header, "../../../escaped")
			return true
		})
		assertResolveFails(t, testModelID, "no valid commit, checksum or size")
	}
	for _, model := range []string{testModelID + "@../../../escaped", testModelID + "@", "acme--tiny", "acme/../../no/such"} {
		assertResolveFails(t, model, "no such directory")
	}
	if writtenEntries, _ := os.ReadDir(fake.hfHome); len(writtenEntries) > 0 {
		t.Errorf("%s was written", writtenEntries[0].Name())
	}
}

func TestNoWeightsDefersWeightDownload(t *testing.T) {
	fake := newFakeHub(t)
	content := fake.files[weightsFile]
	delete(fake.files, weightsFile)
	fake.resolveAndVerify(testModelID, hub.Options{NoWeights: true})
	for _, r := range fake.takeRequests() {
		if strings.Contains(r.URL.Path, "safetensors") {
			t.Errorf("unexpected request for %s", r.URL)
		}
	}
	fake.files[weightsFile] = content
	fake.resolveAndVerify(testModelID, hub.Options{})
}
