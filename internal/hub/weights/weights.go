// Package weights selects a model's safetensors files as transformers does. The
// downloader and the loader both use it, so they select the same files.
package weights

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"kvrelay/internal/modelspec"
)

const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
	indexFile   = weightsFile + indexSuffix
	indexSuffix = ".index.json"
)

// SelectFiles returns the names of the files that hold the weights of the model in
// directory. In order of precedence, they come from transformers_weights in config.json,
// model.safetensors, or the shard index. It does not check that the shards exist.
//
// ensureFile reports whether the model has a file, which must then be in directory.
func SelectFiles(directory string, ensureFile func(name string) (bool, error)) ([]string, error) {
	configuredName, err := readConfiguredName(directory)
	if err != nil {
		return nil, err
	}
	candidates := []string{weightsFile, indexFile}
	if configuredName != "" {
		candidates = []string{configuredName}
	}
	for _, name := range candidates {
		switch isFound, err := ensureFile(name); {
		case err != nil:
			return nil, err
		case isFound && strings.HasSuffix(name, indexSuffix):
			return readShardNames(filepath.Join(directory, name))
		case isFound:
			return []string{name}, nil
		}
	}
	if configuredName != "" {
		return nil, fmt.Errorf("%s is missing; transformers_weights in %s names it, so get a complete copy of the model", configuredName, configFile)
	}
	return nil, errors.New(weightsFile + " is missing, and there is no shard index; choose a model with safetensors weights (GGUF and PyTorch files are not read)")
}

// shardPattern matches the file names that are safe in a path and in a URL.
var shardPattern = regexp.MustCompile(`^\w[\w.-]*$`)

// readConfiguredName returns transformers_weights of config.json, or "" if it is not set.
func readConfiguredName(directory string) (string, error) {
	var config struct {
		Name string `json:"transformers_weights"`
	}
	if err := readJSON(filepath.Join(directory, configFile), &config); err != nil || config.Name == "" {
		return "", err
	}
	if !shardPattern.MatchString(config.Name) || !strings.HasSuffix(strings.TrimSuffix(config.Name, indexSuffix), ".safetensors") {
		return "", fmt.Errorf("transformers_weights in %s is %q; it must be a plain file name that ends in .safetensors or .safetensors%s", configFile, config.Name, indexSuffix)
	}
	return config.Name, nil
}

// readShardNames returns the distinct file names in the shard index at path.
func readShardNames(path string) ([]string, error) {
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := readJSON(path, &index); err != nil {
		return nil, err
	}
	if len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%s has no weight_map; get a fresh copy of the model", path)
	}
	shards := slices.Compact(slices.Sorted(maps.Values(index.WeightMap)))
	for _, shard := range shards {
		if !shardPattern.MatchString(shard) {
			return nil, fmt.Errorf("%s names the shard %q, which is not a plain file name; do not use this model", filepath.Base(path), shard)
		}
	}
	return shards, nil
}

// readJSON decodes the file at path into target.
func readJSON(path string, target any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := modelspec.DecodeJSON(path, data, target); err != nil {
		return fmt.Errorf("%w; get a fresh copy of the model", err)
	}
	return nil
}
