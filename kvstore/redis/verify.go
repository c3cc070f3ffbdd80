package redis

import (
	"context"
	"errors"

	"kvrelay/kvstore"
)

// verifyBufferBytes is the size of Verify's read buffer, unless a single value is larger.
const verifyBufferBytes = 16 << 20

// VerifyOptions configure [Store.Verify].
type VerifyOptions struct {
	DeleteBad bool
	// OnBad is called for each block that fails verification.
	OnBad func(name string, reason error)
}

// A VerifyResult counts the blocks that [Store.Verify] checked. BadCount includes
// DeletedCount.
type VerifyResult struct {
	GoodCount, BadCount, DeletedCount int
}

// Verify reads every block and checks it with [kvstore.Verify], without renewing its TTL. A
// block that is deleted or resized during the scan is not counted.
func (s *Store) Verify(ctx context.Context, opts VerifyOptions, onProgress ProgressFunc) (VerifyResult, error) {
	var result VerifyResult
	verifier := verifier{store: s}
	err := s.scanKeys(ctx, onProgress, func(names []string) error {
		var badNames []string
		err := verifier.verifyBlocks(ctx, names, func(name string, reason error) {
			if reason == nil {
				result.GoodCount++
				return
			}
			result.BadCount++
			badNames = append(badNames, name)
			opts.OnBad(name, reason)
		})
		if err != nil || !opts.DeleteBad {
			return err
		}
		if _, err := s.unlinkKeys(ctx, badNames); err != nil {
			return err
		}
		result.DeletedCount += len(badNames)
		return nil
	})
	return result, err
}

// A verifier reads blocks of any size through one buffer.
type verifier struct {
	store          *Store
	buffer         []byte
	usedBytes      int
	pendingEntries []kvstore.Entry // whose values are in buffer[:used]
}

// verifyBlocks calls onResult for each key in names, with a nil reason for a valid block.
func (v *verifier) verifyBlocks(ctx context.Context, names []string, onResult func(name string, reason error)) error {
	sizes, err := v.store.fetchSizes(ctx, names, keepTTL)
	if err != nil {
		return err
	}
	for i, size := range sizes {
		if size == kvstore.Absent {
			continue
		}
		key, err := kvstore.ParseKey(names[i])
		if err != nil {
			onResult(names[i], errors.New("malformed block key name"))
			continue
		}
		paddedSize := size + kvstore.ReadPadding
		if v.usedBytes+paddedSize > len(v.buffer) {
			if err := v.verifyPending(ctx, onResult); err != nil {
				return err
			}
			if paddedSize > len(v.buffer) {
				v.buffer = make([]byte, max(paddedSize, verifyBufferBytes))
			}
		}
		v.pendingEntries = append(v.pendingEntries, kvstore.Entry{Key: key, Value: v.buffer[v.usedBytes : v.usedBytes+size]})
		v.usedBytes += paddedSize
	}
	return v.verifyPending(ctx, onResult)
}

func (v *verifier) verifyPending(ctx context.Context, onResult func(name string, reason error)) error {
	for i, err := range v.store.readValues(ctx, v.pendingEntries, keepTTL) {
		entry := v.pendingEntries[i]
		switch {
		case err == nil:
			_, reason := kvstore.Verify(entry.Key, entry.Value)
			onResult(entry.Key.String(), reason)
		case !errors.Is(err, kvstore.ErrVanished) && !errors.Is(err, kvstore.ErrSize):
			return err
		}
	}
	v.pendingEntries, v.usedBytes = v.pendingEntries[:0], 0
	return nil
}
