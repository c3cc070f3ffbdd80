// Package modelspec reads a model directory's configuration files: the
// architecture and sizes in config.json, and the stop tokens and sampling
// defaults in generation_config.json. It imports no engine package.
package modelspec

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	configFileName           = "config.json"
	generationConfigFileName = "generation_config.json"
)

// DecodeJSON decodes data, the contents of the file fileName, into target. It accepts
// a byte order mark, and duplicate names, of which the last wins as in Python.
func DecodeJSON(fileName string, data []byte, target any) error {
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), target, jsontext.AllowDuplicateNames(true)); err != nil {
		return fmt.Errorf("%s is invalid: %w", fileName, err)
	}
	return nil
}

// readOptionalFile decodes a JSON file into target, which stays unchanged if the file does not exist.
func readOptionalFile(directory, fileName string, target any) error {
	data, err := os.ReadFile(filepath.Join(directory, fileName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return DecodeJSON(fileName, data, target)
}
