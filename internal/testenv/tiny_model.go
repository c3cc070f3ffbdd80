package testenv

import (
	"os"
	"path/filepath"
	"testing"
)

// CreateTinyModel returns a new directory with a two-layer model of random weights and the
// files of [GetTokenizerDirectory]. architecture is "llama", "qwen2" or "qwen3".
func CreateTinyModel(tb testing.TB, architecture string) string {
	tb.Helper()
	directory := tb.TempDir()
	for _, source := range []string{getTinyModelPath(architecture), GetTokenizerDirectory()} {
		if err := os.CopyFS(directory, os.DirFS(source)); err != nil {
			tb.Fatal(err)
		}
	}
	return directory
}

// GetTinyReferencePath returns the path of a safetensors file with the reference logits
// that transformers computes for the model of [CreateTinyModel].
func GetTinyReferencePath(architecture string) string {
	return getTinyModelPath(architecture + ".safetensors")
}

func getTinyModelPath(name string) string {
	return filepath.Join(GetTokenizerDirectory(), "..", "models", name)
}
