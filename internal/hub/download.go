package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/schollz/progressbar/v3"
)

const (
	maxAttempts       = 5 // consecutive attempts that receive no bytes
	defaultRetryDelay = 500 * time.Millisecond
	maxRetryDelay     = 5*time.Minute + time.Second // the hub's rate limit window, and a second for rounding
	largeFileBytes    = 4 << 20                     // minimum size for a log message and a progress bar
)

// A downloader downloads the files of one snapshot.
type downloader struct {
	Options
	client   *client
	snapshot snapshot
}

// downloadSnapshot downloads the missing files of the commit that revision resolves to. The
// ref is written last, so that a failure leaves the previous snapshot in use.
func downloadSnapshot(ctx context.Context, env environment, repo repo, revision string, opts Options) (string, error) {
	if env.isOffline || opts.IsOffline {
		return "", fmt.Errorf("%w in offline mode, and %s lacks some of the model's files; unset HF_HUB_OFFLINE to download them, or copy a cache that kvrelay pull has filled", ErrUnreachable, env.cacheDirectory)
	}
	token, err := env.readToken()
	if err != nil {
		return "", err
	}
	downloader := &downloader{Options: opts, client: newClient(env, repo.id, token)}
	defer downloader.client.httpClient.CloseIdleConnections()

	configMetadata, err := downloader.fetchMetadata(ctx, revision, configFile)
	if errors.Is(err, errFileNotFound) {
		return "", fmt.Errorf("not a local directory, and the hub has no %s for it at revision %q; check the spelling, and choose a model in the transformers format", configFile, revision)
	}
	if err != nil {
		return "", err
	}
	downloader.snapshot = snapshot{repo, configMetadata.commit}
	err = collectFiles(downloader.snapshot.getDirectory(), opts, func(name string) (bool, error) { return downloader.fetchFile(ctx, name) })
	if err != nil {
		return "", err
	}
	return downloader.snapshot.getDirectory(), downloader.snapshot.setRef(revision)
}

// fetchFile is a [fileSource] that downloads the file name if it is not cached.
func (d *downloader) fetchFile(ctx context.Context, name string) (bool, error) {
	if isFound, err := d.snapshot.lookUpFile(name); !errors.Is(err, errNotCached) {
		return isFound, err
	}
	file, err := d.fetchMetadata(ctx, d.snapshot.commit, name)
	if errors.Is(err, errFileNotFound) {
		// The marker only avoids a later request, so a write error, as on a read-only cache, is
		// ignored.
		_ = writeFileAtomically(d.snapshot.getAbsenceMarkerPath(name), "")
		return false, nil
	}
	if err != nil {
		return false, err
	}

	lock, err := d.snapshot.lockBlob(ctx, file.etag, func() {
		d.Log.Info().Str("file", name).Msg("waiting for another process that is downloading this file")
	})
	if err != nil {
		return false, err
	}
	defer lock.Close()
	if blobPath := d.snapshot.getBlobPath(file.etag); verifyChecksum(blobPath, file) != nil {
		if err := d.fetchBlob(ctx, file, blobPath); err != nil {
			return false, err
		}
	}
	return true, d.snapshot.linkBlob(name, file.etag)
}

func (d *downloader) fetchMetadata(ctx context.Context, revision, name string) (file remoteFile, err error) {
	err = d.runWithRetries(ctx, name, func() (bool, error) {
		file, err = d.client.fetchMetadata(ctx, revision, name)
		return false, err
	})
	return file, err
}

// fetchBlob renames the partial file to blobPath only after it is synced and verified. A
// checksum mismatch may come from an earlier run's partial file, so the download is
// restarted once.
func (d *downloader) fetchBlob(ctx context.Context, file remoteFile, blobPath string) error {
	if err := os.MkdirAll(filepath.Dir(blobPath), dirMode); err != nil {
		return err
	}
	partialPath := blobPath + ".incomplete"
	for range 2 {
		if err := d.resumeDownload(ctx, file, partialPath); err != nil {
			return err
		}
		err := verifyChecksum(partialPath, file)
		if err == nil {
			return os.Rename(partialPath, blobPath)
		}
		if !errors.Is(err, errChecksum) {
			return err
		}
		if err := os.Remove(partialPath); err != nil {
			return err
		}
	}
	return fmt.Errorf("%s was downloaded twice with the wrong checksum; check any proxy or mirror (HF_ENDPOINT) between this host and the hub", file.name)
}

// resumeDownload appends the remaining bytes of file to partialPath.
func (d *downloader) resumeDownload(ctx context.Context, file remoteFile, partialPath string) error {
	partialFile, err := os.OpenFile(partialPath, os.O_CREATE|os.O_WRONLY, fileMode)
	if err != nil {
		return err
	}
	defer partialFile.Close()
	offset, err := partialFile.Seek(0, io.SeekEnd)
	if err != nil || offset >= file.sizeInBytes {
		return err
	}

	var writer io.Writer = partialFile
	if file.sizeInBytes >= largeFileBytes {
		d.Log.Info().Str("model", d.snapshot.id).Str("file", file.name).
			Str("size", humanize.Bytes(uint64(file.sizeInBytes))).Msg("downloading")
		if d.Progress != nil {
			bar := newProgressBar(d.Progress, file, offset)
			defer fmt.Fprintln(d.Progress)
			writer = io.MultiWriter(partialFile, bar)
		}
	}
	err = d.runWithRetries(ctx, file.name, func() (bool, error) {
		previousOffset := offset
		copyErr := d.client.copyContent(ctx, writer, file, offset)
		if offset, err = partialFile.Seek(0, io.SeekCurrent); err != nil {
			return false, err
		}
		return offset > previousOffset, copyErr
	})
	if err != nil {
		return err
	}
	return partialFile.Sync()
}

func newProgressBar(writer io.Writer, file remoteFile, offset int64) *progressbar.ProgressBar {
	bar := progressbar.NewOptions64(file.sizeInBytes,
		progressbar.OptionSetWriter(writer),
		progressbar.OptionSetDescription(file.name),
		progressbar.OptionSetWidth(20),
		progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(100*time.Millisecond),
	)
	_ = bar.Set64(offset) // fails only if offset exceeds the size
	return bar
}

// runWithRetries repeats attempt, with exponential backoff, while it returns a
// transientError. An attempt that made progress resets failureCount, so that a long
// download tolerates any number of disconnects.
func (d *downloader) runWithRetries(ctx context.Context, name string, attempt func() (hasProgressed bool, err error)) error {
	for failureCount := 0; ; failureCount++ {
		hasProgressed, err := attempt()
		if err != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		transientErr, ok := errors.AsType[*transientError](err)
		if !ok {
			return err
		}
		if hasProgressed {
			failureCount = 0
		}
		if failureCount+1 == maxAttempts {
			return d.client.newUnreachableError(transientErr)
		}
		delay := min(max(cmp.Or(d.initialRetryDelay, defaultRetryDelay)<<failureCount, transientErr.retryAfter), maxRetryDelay)
		d.Log.Warn().Err(transientErr).Str("file", name).Stringer("pause", delay).Msg("the hub failed; trying again")
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

var errChecksum = errors.New("wrong checksum")

// verifyChecksum compares the hash of the file at path with file.etag.
func verifyChecksum(path string, file remoteFile) error {
	localFile, err := os.Open(path)
	if err != nil {
		return err
	}
	defer localFile.Close()
	hasher := sha256.New()
	if len(file.etag) == hex.EncodedLen(sha1.Size) {
		hasher = sha1.New()
		fmt.Fprintf(hasher, "blob %d\x00", file.sizeInBytes)
	}
	if _, err := io.Copy(hasher, localFile); err != nil {
		return err
	}
	if hex.EncodeToString(hasher.Sum(nil)) != file.etag {
		return errChecksum
	}
	return nil
}
