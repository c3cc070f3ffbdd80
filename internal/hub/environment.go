package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	defaultEndpoint = "https://huggingface.co"
	defaultTimeout  = 10 * time.Second
)

// An environment contains the HF_* variables, interpreted as in huggingface_hub.
type environment struct {
	cacheDirectory string
	tokenFile      string
	endpoint       *url.URL
	isOffline      bool
	headTimeout    time.Duration // for a metadata request
	stallTimeout   time.Duration // for each read of a download
}

func readEnvironment() (environment, error) {
	hfHome := cmp.Or(os.Getenv("HF_HOME"), filepath.ToSlash(filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface")))
	cacheDirectory, err := expandPath(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), hfHome+"/hub"))
	if err != nil {
		return environment{}, fmt.Errorf("%w; set HF_HOME to a directory for the model cache", err)
	}
	// Without a home directory, tokenFile is empty, which means that there is no token file.
	tokenFile, _ := expandPath(cmp.Or(os.Getenv("HF_TOKEN_PATH"), hfHome+"/token"))

	endpoint, err := url.Parse(strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), defaultEndpoint), "/"))
	if err != nil || endpoint.Host == "" || (endpoint.Scheme != "http" && endpoint.Scheme != "https") {
		return environment{}, errors.New("HF_ENDPOINT is not a valid URL; use the form " + defaultEndpoint)
	}
	offlineValue := cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE"))
	return environment{
		cacheDirectory: cacheDirectory,
		tokenFile:      tokenFile,
		endpoint:       endpoint,
		isOffline:      slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(offlineValue)),
		headTimeout:    readTimeoutVariable("HF_HUB_ETAG_TIMEOUT"),
		stallTimeout:   readTimeoutVariable("HF_HUB_DOWNLOAD_TIMEOUT"),
	}, nil
}

// readTimeoutVariable parses the environment variable name as seconds. It returns
// defaultTimeout unless the value is a positive number.
func readTimeoutVariable(name string) time.Duration {
	if timeout, err := time.ParseDuration(os.Getenv(name) + "s"); err == nil && timeout > 0 {
		return timeout
	}
	return defaultTimeout
}

// readToken returns the user's access token, or "" if there is none.
func (e environment) readToken() (string, error) {
	if token := strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))); token != "" {
		return token, nil
	}
	data, err := os.ReadFile(e.tokenFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	return strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff")), nil
}
