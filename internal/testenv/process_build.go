package testenv

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/gofrs/flock"
)

// BuildBinary builds the kvrelay command from this checkout and returns its path.
func BuildBinary(tb testing.TB) string {
	tb.Helper()
	FindProgram(tb, "go")
	sharedPath, err := buildOnce()
	if err != nil {
		tb.Fatalf("building kvrelay: %v", err)
	}
	// Each test gets a private link or copy, because another package's tests may rebuild
	// sharedPath.
	privatePath := filepath.Join(tb.TempDir(), filepath.Base(sharedPath))
	err = withFileLock(sharedPath, func() error {
		if os.Link(sharedPath, privatePath) == nil {
			return nil
		}
		return exec.Command("cp", sharedPath, privatePath).Run() // A concurrent fork could inherit a write descriptor opened in this process.
	})
	if err != nil {
		tb.Fatal(err)
	}
	return privatePath
}

// buildOnce builds into the user's cache directory, so that the next run can skip linking.
var buildOnce = sync.OnceValues(func() (string, error) {
	repositoryRoot := filepath.Join(GetTokenizerDirectory(), "..", "..", "..", "..")
	cacheDirectory, err := os.UserCacheDir()
	if err != nil {
		cacheDirectory = os.TempDir()
	}
	rootHash := sha256.Sum256([]byte(repositoryRoot))
	path := filepath.Join(cacheDirectory, "kvrelay-tests", fmt.Sprintf("%x", rootHash[:8]), "kvrelay")
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return "", err
	}
	// go test invalidates a cached result only if a file that the test accessed has changed.
	_ = fs.WalkDir(os.DirFS(repositoryRoot), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		return nil
	})
	return path, withFileLock(path, func() error {
		buildCommand := exec.Command("go", "build", "-buildvcs=false", "-o", path, "./cmd/kvrelay")
		buildCommand.Dir = repositoryRoot
		if output, err := buildCommand.CombinedOutput(); err != nil {
			return fmt.Errorf("%w\n%s", err, output)
		}
		return nil
	})
})

func withFileLock(path string, action func() error) error {
	lock := flock.New(path + ".lock")
	if err := lock.Lock(); err != nil {
		return err
	}
	defer lock.Close()
	return action()
}
