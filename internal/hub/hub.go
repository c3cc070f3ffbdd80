// Package hub resolves a model name to a directory of model files. If the name is not a
// local directory, the files are downloaded from the Hugging Face hub.
//
// Downloads use the standard Hugging Face cache and the HF_* variables, so this package
// shares files with the Python tools. A fully cached model is used without checking the hub
// for a newer commit, unless [Options.ShouldRefresh] is set.
package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/rs/zerolog"
)

// DefaultModel is small enough to download in seconds and to run on any CPU.
const DefaultModel = "HuggingFaceTB/SmolLM2-135M-Instruct"

// ErrUnreachable indicates a network or hub failure, as opposed to an error response about
// the model.
var ErrUnreachable = errors.New("cannot reach the hub")

// Options configure [Resolve]. The zero value logs nothing and accepts any model.
type Options struct {
	Log zerolog.Logger
	// Progress receives a progress bar for each large file. Nil disables progress bars.
	Progress io.Writer
	// CheckConfig is called with config.json before any other file is downloaded, and rejects
	// the model by returning an error. It may be called more than once.
	CheckConfig func(configJSON []byte) error
	// NoWeights skips the weights: they are neither required nor downloaded.
	NoWeights bool
	// IsOffline uses only the cache, like HF_HUB_OFFLINE. An uncached model gives [ErrUnreachable].
	IsOffline bool
	// ShouldRefresh asks the hub for the current commit of a cached branch or tag. If the hub is unreachable, the cached commit is used.
	ShouldRefresh bool

	initialRetryDelay time.Duration // before the first retry; 0 means the default
}

// Resolve returns the absolute path of a directory that contains the model's configuration,
// tokenizer and safetensors weights. model is a directory, or a hub id with an optional
// "@revision". A directory takes precedence over an identical hub id. Concurrent calls from
// any number of processes are safe.
func Resolve(ctx context.Context, model string, opts Options) (directory string, err error) {
	directory, err = resolveModel(ctx, strings.TrimSpace(model), opts)
	if err != nil {
		return "", fmt.Errorf("model %q: %w", model, err)
	}
	return directory, nil
}

func resolveModel(ctx context.Context, model string, opts Options) (string, error) {
	if model == "" {
		return "", errors.New("specify a directory, or a hub id such as " + DefaultModel)
	}
	directory, err := expandPath(model)
	if err != nil {
		return "", err
	}
	info, err := os.Stat(directory)
	if err == nil && info.IsDir() {
		return directory, collectFiles(directory, opts, func(name string) (bool, error) {
			return fileExists(filepath.Join(directory, name))
		})
	}
	if err == nil {
		return "", errors.New("the path is a file; specify the directory that contains config.json and the safetensors weights")
	}
	if id, revision, ok := parseID(model); ok {
		return resolveID(ctx, id, revision, opts)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return "", errors.New("no such directory; specify an existing directory, or a hub id such as " + DefaultModel)
	}
	return "", err
}

var (
	idPattern       = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*$`)
	revisionPattern = regexp.MustCompile(`^\w[\w.+-]*(/\w[\w.+-]*)*$`)
	commitPattern   = regexp.MustCompile(`^[0-9a-f]{40}$`)
)

// parseID splits "owner/name@revision", which may also be the URL of the model's page. If
// ok is true, id and revision are safe to use in a path.
func parseID(model string) (id, revision string, ok bool) {
	id, revision, hasRevision := strings.Cut(strings.TrimPrefix(model, defaultEndpoint+"/"), "@")
	if !hasRevision {
		revision = "main"
	}
	id = strings.TrimSuffix(id, "/")
	// The cache encodes an id's slash as "--", so the hub forbids "--" in names.
	ok = idPattern.MatchString(id) && !strings.Contains(id, "--") && revisionPattern.MatchString(revision)
	return id, revision, ok
}

// resolveID returns the cached snapshot if it is complete and needs no refresh. Otherwise it downloads the
// commit that revision currently resolves to on the hub.
func resolveID(ctx context.Context, id, revision string, opts Options) (string, error) {
	env, err := readEnvironment()
	if err != nil {
		return "", err
	}
	repo := newRepo(env.cacheDirectory, id)
	cachedSnapshot, isCached := repo.findCachedSnapshot(revision)
	cacheErr := errNotCached
	if isCached {
		shouldRefresh := opts.ShouldRefresh && !opts.IsOffline && !env.isOffline && !commitPattern.MatchString(revision)
		if cacheErr = collectFiles(cachedSnapshot.getDirectory(), opts, cachedSnapshot.lookUpFile); cacheErr == nil && !shouldRefresh {
			return cachedSnapshot.getDirectory(), nil
		}
	}

	directory, err := downloadSnapshot(ctx, env, repo, revision, opts)
	if !isCached || !errors.Is(err, ErrUnreachable) {
		return directory, annotateDiskError(err, env.cacheDirectory)
	}
	if cacheErr == nil {
		opts.Log.Warn().Str("model", id).Err(err).Msg("using the cached commit, which may not be the latest")
		return cachedSnapshot.getDirectory(), nil
	}
	if !errors.Is(cacheErr, errNotCached) {
		return "", cacheErr // The cached commit's validation error is more specific than the network error.
	}
	if collectFiles(cachedSnapshot.getDirectory(), opts, cachedSnapshot.hasFile) != nil {
		return "", err
	}
	opts.Log.Warn().Str("model", id).
		Msg("using the cached model without the hub, which may have more of its optional files, such as a chat template")
	return cachedSnapshot.getDirectory(), nil
}

// expandPath makes path absolute and expands a leading "~", which the shell does not expand
// in a config file or after "=".
func expandPath(path string) (string, error) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("cannot expand %s: %w", path, err)
		}
		path = home + path[1:]
	}
	return filepath.Abs(path)
}

// fileExists follows symlinks, so it returns false for a symlink whose blob was deleted.
func fileExists(path string) (bool, error) {
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
