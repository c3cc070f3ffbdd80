package hub_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"kvrelay/internal/hub"
)

func TestDownloadResumesAfterRepeatedDisconnects(t *testing.T) {
	fake := newFakeHub(t)
	fake.injectFault(func(w http.ResponseWriter, r recordedRequest) bool {
		if r.isCDN {
			fake.sendTruncatedResponse(w, r, 10_000)
		}
		return r.isCDN
	})
	fake.resolveAndVerify(testModelID, hub.Options{})
	if actual := fake.takeCDNRanges(); len(actual) != 10 || actual[9] != "bytes=90000-" {
		t.Errorf("actual ranges %q, expected 10 that end with bytes=90000-", actual)
	}
}

func TestStalledDownloadIsResumed(t *testing.T) {
	fake := newFakeHub(t)
	t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0.3")
	fake.injectFault(func(w http.ResponseWriter, r recordedRequest) bool {
		if !r.isCDN || r.Header.Get("Range") != "" {
			return false
		}
		fake.sendTruncatedResponse(w, r, 500)
		<-r.Context().Done()
		return true
	})
	var log strings.Builder
	fake.resolveAndVerify(testModelID, hub.Options{Log: zerolog.New(&log)})
	if !slices.Contains(fake.takeCDNRanges(), "bytes=500-") || !strings.Contains(log.String(), "no data received for 300ms") {
		t.Errorf("expected a stall timeout and a request for bytes=500-; log: %s", &log)
	}
}

func TestPartialFileIsReusedIfChecksumMatches(t *testing.T) {
	content := generateRandomContent(100_000)
	for name, testCase := range map[string]struct {
		partialContent    string
		shouldIgnoreRange bool
		expected          []string
	}{
		"valid prefix":                {content[:700], false, []string{"bytes=700-"}},
		"valid prefix, Range ignored": {content[:700], true, []string{"bytes=700-"}},
		"complete file":               {content, false, nil},
		"corrupt prefix":              {"damaged", false, []string{"bytes=7-", ""}},
		"oversized file":              {content + "more", false, []string{""}},
	} {
		t.Run(name, func(t *testing.T) {
			fake := newFakeHub(t)
			writeFile(t, fake.getPartialPath(), testCase.partialContent)
			fake.injectFault(func(w http.ResponseWriter, r recordedRequest) bool {
				if r.isCDN && testCase.shouldIgnoreRange {
					_, _ = io.WriteString(w, content)
				}
				return r.isCDN && testCase.shouldIgnoreRange
			})
			fake.resolveAndVerify(testModelID, hub.Options{})
			if actual := fake.takeCDNRanges(); !slices.Equal(actual, testCase.expected) {
				t.Errorf("actual ranges %q, expected %q", actual, testCase.expected)
			}
		})
	}
}

func TestCorruptDownloadIsNotCached(t *testing.T) {
	for _, file := range []string{"tokenizer.json", weightsFile} {
		fake := newFakeHub(t)
		fake.injectFault(func(w http.ResponseWriter, r recordedRequest) bool {
			shouldCorrupt := r.file == file && r.Method == http.MethodGet
			if shouldCorrupt {
				_, _ = io.WriteString(w, "?"+fake.files[file][1:])
			}
			return shouldCorrupt
		})
		assertResolveFails(t, testModelID, file, "wrong checksum")
		if leftoverPaths, _ := filepath.Glob(fake.getCachePath("blobs", fake.computeETag(file)+"*")); len(leftoverPaths) > 0 {
			t.Errorf("corrupt files remain in the cache: %s", leftoverPaths)
		}
		fake.injectFault(nil)
		fake.resolveAndVerify(testModelID, hub.Options{})
	}
}

func TestTransientErrorsAreRetriedUpToMaxAttempts(t *testing.T) {
	for name, writeFailure := range map[string]func(http.ResponseWriter){
		"503":        func(w http.ResponseWriter) { w.WriteHeader(http.StatusServiceUnavailable) },
		"429":        func(w http.ResponseWriter) { w.WriteHeader(http.StatusTooManyRequests) },
		"disconnect": func(http.ResponseWriter) { panic(http.ErrAbortHandler) },
	} {
		t.Run(name, func(t *testing.T) {
			fake := newFakeHub(t)
			var requestCount atomic.Int32
			fake.injectFault(func(w http.ResponseWriter, r recordedRequest) bool {
				shouldFail := requestCount.Add(1) <= 2 || r.isCDN
				if shouldFail {
					writeFailure(w)
				}
				return shouldFail
			})
			assertResolveFails(t, testModelID, "check the network")
			if requestCount := len(fake.takeCDNRanges()); requestCount != 5 {
				t.Errorf("actual %d CDN requests, expected 5", requestCount)
			}
		})
	}
}

func TestUnresponsiveHubIsNotRetried(t *testing.T) {
	fake := newFakeHub(t)
	t.Setenv("HF_HUB_ETAG_TIMEOUT", "0.1")
	fake.injectFault(func(_ http.ResponseWriter, r recordedRequest) bool {
		<-r.Context().Done()
		return true
	})
	assertResolveFails(t, testModelID, "no data received for 100ms", "check the network")
	if requestCount := len(fake.takeRequests()); requestCount > 1 {
		t.Errorf("actual %d requests, expected at most 1", requestCount)
	}
}

func TestRetryDelayFollowsHeadersAndIsCancellable(t *testing.T) {
	for name, testCase := range map[string]struct {
		status                          int
		rateLimit, retryAfter, expected string
	}{
		"no header":                   {429, "", "", "500ms"},
		"Retry-After":                 {429, "", "42", "42s"},
		"Retry-After as a date":       {429, "", "Wed, 21 Oct 2015 07:28:00 GMT", "500ms"},
		"negative Retry-After":        {429, "", "-3", "500ms"},
		"RateLimit":                   {429, `"resolvers";r=0;t=55`, "", "56s"},
		"RateLimit with spaces":       {429, `"api" ; r = 0 ; t = 55`, "", "56s"},
		"RateLimit of a whole window": {429, `"resolvers";r=0;t=300`, "", "5m1s"},
		"RateLimit takes precedence":  {429, `"resolvers";r=0;t=7`, "42", "8s"},
		"quota not exhausted":         {429, `"resolvers";r=10;t=200`, "42", "42s"},
		"several quotas":              {429, `"api";r=3;t=200, "resolvers";r=0;t=90, "pages";r=0;t=5`, "", "1m31s"},
		"malformed RateLimit":         {429, `"resolvers";r=0;t=soon`, "42", "42s"},
		"RateLimit on a 503":          {503, `"resolvers";r=0;t=55`, "42", "42s"},
		"excessive RateLimit":         {429, `"resolvers";r=0;t=99999999999999999999`, "", "5m1s"},
		"excessive Retry-After":       {503, "", "9999999999", "5m1s"},
	} {
		t.Run(name, func(t *testing.T) {
			fake := newFakeHub(t)
			fake.injectFault(func(w http.ResponseWriter, _ recordedRequest) bool {
				w.Header().Set("RateLimit", testCase.rateLimit)
				w.Header().Set("Retry-After", testCase.retryAfter)
				w.WriteHeader(testCase.status)
				return true
			})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var log strings.Builder
			cancelOnLog := zerolog.HookFunc(func(*zerolog.Event, zerolog.Level, string) { cancel() })
			_, err := hub.Resolve(ctx, testModelID, hub.Options{Log: zerolog.New(&log).Hook(cancelOnLog)})
			if !errors.Is(err, context.Canceled) || !strings.Contains(log.String(), `"pause":"`+testCase.expected+`"`) {
				t.Errorf("expected cancellation in a pause of %s; the error is %v and the log is %s", testCase.expected, err, &log)
			}
			if mentionsRateLimit := strings.Contains(log.String(), "rate limit"); mentionsRateLimit != (testCase.status == http.StatusTooManyRequests) {
				t.Errorf("the log for HTTP %d is %s", testCase.status, &log)
			}
		})
	}
}

// A file lock belongs to an open file description, so two calls contend as two processes
// do.
func TestConcurrentResolvesDownloadWeightsOnce(t *testing.T) {
	fake := newFakeHub(t)
	waitNotifier := &substringNotifier{substring: `"file":"` + weightsFile + `","message":"waiting`, matched: make(chan struct{})}
	fake.injectFault(func(_ http.ResponseWriter, r recordedRequest) bool {
		if r.isCDN {
			select {
			case <-waitNotifier.matched:
			case <-r.Context().Done():
			}
		}
		return false
	})
	var goroutines sync.WaitGroup
	for range 2 {
		goroutines.Go(func() {
			if _, err := hub.Resolve(t.Context(), testModelID, hub.WithShortRetryDelay(hub.Options{Log: zerolog.New(waitNotifier)})); err != nil {
				t.Error(err)
			}
		})
	}
	goroutines.Wait()
	fake.resolveAndVerify(testModelID, hub.Options{})
	if requestCount := len(fake.takeCDNRanges()); requestCount != 1 {
		t.Errorf("actual %d downloads of the weights, expected 1", requestCount)
	}
}

func TestLargeDownloadShowsProgressBar(t *testing.T) {
	fake := newFakeHub(t)
	fake.files[weightsFile] = generateRandomContent(5 << 20)
	writeFile(t, fake.getPartialPath(), fake.files[weightsFile][:1<<20])
	var progressOutput strings.Builder
	fake.resolveAndVerify(testModelID, hub.Options{Progress: &progressOutput})
	if actual := progressOutput.String(); !strings.Contains(actual, weightsFile+" 100%") || strings.Count(actual, "\n") != 1 {
		t.Errorf("actual progress output %q, expected one line that reaches 100%%", actual)
	}
}

func TestUnwritableCacheIsReported(t *testing.T) {
	fake := newFakeHub(t)
	writeFile(t, fake.getCachePath("blobs"), "a file instead of the directory")
	assertResolveFails(t, testModelID, "set HF_HOME to a directory that this user can write")
}

func TestFullDiskIsReported(t *testing.T) {
	const fullDevice = "/dev/full"
	if _, err := os.Stat(fullDevice); err != nil {
		t.Skip("this system has no " + fullDevice)
	}
	fake := newFakeHub(t)
	assertNoError(t, os.MkdirAll(fake.getCachePath("blobs"), 0o755))
	assertNoError(t, os.Symlink(fullDevice, fake.getPartialPath()))
	assertResolveFails(t, testModelID, "is full; free some space")
}
