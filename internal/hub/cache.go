package hub

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// These modes are permissive, so that the umask controls access to the cache.
const (
	dirMode  = 0o777
	fileMode = 0o666
)

// A repo is one model's directory tree in the Hugging Face cache:
//
//	models--OWNER--NAME/
//	  refs/REVISION             the commit that a branch or tag resolves to
//	  blobs/ETAG                a file's content, named by its checksum
//	  snapshots/COMMIT/FILE     a relative symlink to a blob
//	  .no_exist/COMMIT/FILE     marks a file that the commit lacks
//	  trees/COMMIT.json         lists the commit's files; only Python writes it
//	.locks/models--OWNER--NAME/
//	  ETAG.lock                 held while the blob is written and linked
type repo struct {
	id            string
	rootDirectory string
	lockDirectory string
}

func newRepo(cacheDirectory, id string) repo {
	directoryName := "models--" + strings.ReplaceAll(id, "/", "--")
	return repo{id: id, rootDirectory: filepath.Join(cacheDirectory, directoryName), lockDirectory: filepath.Join(cacheDirectory, ".locks", directoryName)}
}

// findCachedSnapshot returns the snapshot that revision resolved to when it was last
// fetched.
func (r repo) findCachedSnapshot(revision string) (snapshot, bool) {
	commit := revision
	if ref, err := os.ReadFile(r.getRefPath(revision)); err == nil {
		commit = strings.TrimSpace(string(ref))
	}
	return snapshot{r, commit}, commitPattern.MatchString(commit)
}

func (r repo) getRefPath(revision string) string {
	return filepath.Join(r.rootDirectory, "refs", revision)
}

func (r repo) getBlobPath(etag string) string { return filepath.Join(r.rootDirectory, "blobs", etag) }

// lockBlob acquires the file lock of the blob etag. If another download holds the lock, it
// calls onWait and blocks.
func (r repo) lockBlob(ctx context.Context, etag string, onWait func()) (io.Closer, error) {
	if err := os.MkdirAll(r.lockDirectory, dirMode); err != nil {
		return nil, err
	}
	// Over NFS, an exclusive lock needs a file that is open for writing.
	lock := flock.New(filepath.Join(r.lockDirectory, etag+".lock"), flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(fileMode))
	isLocked, err := lock.TryLock()
	if err == nil && !isLocked {
		onWait()
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	return lock, err
}

// A snapshot is the cached files of one commit.
type snapshot struct {
	repo
	commit string
}

func (s snapshot) getDirectory() string { return filepath.Join(s.rootDirectory, "snapshots", s.commit) }

// hasFile is a [fileSource] that treats an uncached file as absent from the model.
func (s snapshot) hasFile(name string) (bool, error) {
	return fileExists(filepath.Join(s.getDirectory(), name))
}

var errNotCached = errors.New("file is not cached")

// lookUpFile is a [fileSource] that returns errNotCached unless the cache contains the
// file, or records that the commit does not have it.
func (s snapshot) lookUpFile(name string) (bool, error) {
	if isFound, err := s.hasFile(name); isFound || err != nil {
		return isFound, err
	}
	if hasMarker, _ := fileExists(s.getAbsenceMarkerPath(name)); hasMarker || s.isAbsentFromListing(name) {
		return false, nil
	}
	return false, errNotCached
}

func (s snapshot) isAbsentFromListing(name string) bool {
	var tree struct {
		Version int                 `json:"format_version"`
		Files   map[string]struct{} `json:"files"`
	}
	data, err := os.ReadFile(filepath.Join(s.rootDirectory, "trees", s.commit+".json"))
	if err != nil || json.Unmarshal(data, &tree) != nil || tree.Version != 1 {
		return false
	}
	_, isListed := tree.Files[name]
	return !isListed
}

func (s snapshot) getAbsenceMarkerPath(name string) string {
	return filepath.Join(s.rootDirectory, ".no_exist", s.commit, name)
}

// linkBlob links the blob etag into the snapshot as name. The caller holds the blob's lock.
func (s snapshot) linkBlob(name, etag string) error {
	if isFound, err := s.hasFile(name); isFound || err != nil {
		return err
	}
	path := filepath.Join(s.getDirectory(), name)
	target, err := filepath.Rel(filepath.Dir(path), s.getBlobPath(etag))
	if err != nil {
		return err
	}
	return replaceAtomically(path, func(tempPath string) error {
		if os.Symlink(target, tempPath) == nil {
			return nil
		}
		return os.Link(s.getBlobPath(etag), tempPath) // On Windows, most users cannot create symlinks.
	})
}

// setRef records that revision resolves to this snapshot's commit.
func (s snapshot) setRef(revision string) error {
	if cachedSnapshot, _ := s.findCachedSnapshot(revision); cachedSnapshot == s {
		return nil
	}
	return writeFileAtomically(s.getRefPath(revision), s.commit)
}

func writeFileAtomically(path, content string) error {
	return replaceAtomically(path, func(tempPath string) error { return os.WriteFile(tempPath, []byte(content), fileMode) })
}

// replaceAtomically calls createFile with a temporary path, and renames the result to path.
func replaceAtomically(path string, createFile func(tempPath string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), dirMode); err != nil {
		return err
	}
	tempPath := path + "." + rand.Text() + ".tmp"
	defer os.Remove(tempPath)
	if err := createFile(tempPath); err != nil {
		return err
	}
	return os.Rename(tempPath, path)
}

// annotateDiskError adds a remedy to err if it is a file system error.
func annotateDiskError(err error, cacheDirectory string) error {
	var pathErr *fs.PathError
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("the disk of the model cache %s is full; free some space and run the command again to resume, or set HF_HOME to a directory on another disk", cacheDirectory)
	case errors.As(err, &pathErr):
		return fmt.Errorf("%w; set HF_HOME to a directory that this user can write", err)
	}
	return err
}
