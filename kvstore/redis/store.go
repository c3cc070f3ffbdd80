// Package redis stores blocks in a standalone Redis, a Sentinel deployment or a Cluster.
//
// Every call is a series of pipelines of single-key commands, each with a size limit and a
// timeout. While the [redisclient.Client] is down, calls return [kvstore.ErrDown]
// immediately.
//
// If a master has no maxmemory, saves pause before it exhausts its host's memory. The store
// stays up, and loads continue.
package redis

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"kvrelay/internal/redisclient"
	"kvrelay/kvstore"

	goredis "github.com/redis/go-redis/v9"
)

// DefaultTTL is the default value of [Options.TTL].
const DefaultTTL = time.Hour

// Options configure a [Store].
type Options struct {
	// Options.Log also receives events for paused saves. [Open] sets DownMessage.
	redisclient.Options
	// TTL is the time from a block's last access to its expiry. Zero means [DefaultTTL].
	TTL time.Duration

	hostFraction float64 // zero means defaultHostFraction
}

// Store is a [kvstore.Store] in Redis. A call whose context is cancelled returns
// when the pipeline in flight ends, since its buffers are in use until then.
type Store struct {
	client     *redisclient.Client
	ttl        time.Duration
	guard      *memoryGuard
	cancel     context.CancelFunc
	goroutines sync.WaitGroup
}

// Open connects as [redisclient.Open] does: if the server does not respond, the store is
// initially down.
func Open(ctx context.Context, opts Options) (*Store, error) {
	ttl := cmp.Or(opts.TTL, DefaultTTL)
	if ttl < time.Millisecond {
		return nil, fmt.Errorf("--store-ttl is %v: it must be at least 1ms, such as 1h", opts.TTL)
	}
	opts.DownMessage = "the store is down; blocks are recomputed until it is back"
	client, err := redisclient.Open(ctx, opts.Options)
	if err != nil {
		return nil, err
	}
	s := &Store{client: client, ttl: ttl}
	s.guard = newMemoryGuard(s, cmp.Or(opts.hostFraction, defaultHostFraction), opts.Log.With().Stringer("store", client).Logger())
	s.guard.checkMemory(ctx)
	ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	s.goroutines.Go(func() { s.guard.runChecks(ctx) })
	return s, nil
}

// Close closes the store's connections and interrupts in-flight calls. Later calls return
// [kvstore.ErrDown]. The error is always nil.
func (s *Store) Close() error {
	s.cancel()
	s.client.Close() // interrupts a memory check in flight
	s.goroutines.Wait()
	return nil
}

// IsUp reports whether calls are sent to the server.
func (s *Store) IsUp() bool {
	return s.client.IsUp()
}

// Err returns the cause of the outage, or nil while the store is up.
func (s *Store) Err() error {
	return s.client.Err()
}

// AreSavesPaused reports whether Put is rejected because a master with no maxmemory has
// reached its memory threshold.
func (s *Store) AreSavesPaused() bool {
	return s.guard.isPaused()
}

// String returns the store's URL without its credentials.
func (s *Store) String() string {
	return s.client.String()
}

// Lookup implements [kvstore.Store]. It renews the TTL of each existing key.
func (s *Store) Lookup(ctx context.Context, keys []kvstore.Key) ([]int, error) {
	return s.fetchSizes(ctx, formatKeys(keys), renewTTL)
}

// Get implements [kvstore.Store]. It renews the TTL of each existing key.
func (s *Store) Get(ctx context.Context, entries []kvstore.Entry) []error {
	return s.readValues(ctx, entries, renewTTL)
}

// Put implements [kvstore.Store].
func (s *Store) Put(ctx context.Context, entries []kvstore.Entry) error {
	var byteCount int64
	for _, entry := range entries {
		byteCount += int64(len(entry.Value))
	}
	if s.IsUp() && !s.guard.admitSave(byteCount) {
		return errSavesPaused
	}
	setCommands := make([]*goredis.StatusCmd, len(entries))
	_, err := s.runBatch(ctx, batch{
		keyCount:     len(entries),
		getValueSize: func(i int) int { return len(entries[i].Value) },
		queueCommands: func(ctx context.Context, pipeline goredis.Pipeliner, i int) {
			setCommands[i] = pipeline.Set(ctx, entries[i].Key.String(), entries[i].Value, s.ttl)
		},
		handleReplies: func(i int) error { return setCommands[i].Err() },
	})
	return err
}

// Delete removes keys. Absent keys are ignored.
func (s *Store) Delete(ctx context.Context, keys []kvstore.Key) error {
	_, err := s.unlinkKeys(ctx, formatKeys(keys))
	return err
}

// A ttlPolicy selects whether reading a block renews its TTL. The PEXPIRE reply is ignored,
// so that reads succeed on a server that rejects writes.
type ttlPolicy bool

const (
	renewTTL ttlPolicy = true
	keepTTL  ttlPolicy = false
)

// fetchSizes needs EXISTS because STRLEN returns 0 for both a missing key and an empty
// value. EXISTS is sent first, so that a block written between the two commands is not
// reported as empty.
func (s *Store) fetchSizes(ctx context.Context, names []string, policy ttlPolicy) ([]int, error) {
	sizes := make([]int, len(names))
	replies := make([]struct{ exists, length *goredis.IntCmd }, len(names))
	_, err := s.runBatch(ctx, batch{
		keyCount: len(names),
		queueCommands: func(ctx context.Context, pipeline goredis.Pipeliner, i int) {
			replies[i].exists = pipeline.Exists(ctx, names[i])
			replies[i].length = pipeline.StrLen(ctx, names[i])
			if policy == renewTTL {
				pipeline.PExpire(ctx, names[i], s.ttl)
			}
		},
		handleReplies: func(i int) (err error) {
			length := replies[i].length
			sizes[i], err = parseSizeReplies(replies[i].exists, int(length.Val()), length.Err())
			return err
		},
	})
	if err != nil {
		return nil, err
	}
	return sizes, nil
}

// readValues uses GETRANGE to request one byte more than the expected size. GET would
// transfer an oversized value completely, which could exceed the timeout and fail the other
// commands in the pipeline.
func (s *Store) readValues(ctx context.Context, entries []kvstore.Entry, policy ttlPolicy) []error {
	errs := make([]error, len(entries))
	replies := make([]struct {
		exists *goredis.IntCmd
		value  *goredis.ZeroCopyStringCmd
	}, len(entries))
	handledCount, err := s.runBatch(ctx, batch{
		keyCount:     len(entries),
		getValueSize: func(i int) int { return len(entries[i].Value) },
		queueCommands: func(ctx context.Context, pipeline goredis.Pipeliner, i int) {
			name, value := entries[i].Key.String(), entries[i].Value
			replies[i].exists = pipeline.Exists(ctx, name)
			replies[i].value = goredis.NewZeroCopyStringCmd(ctx, value[:len(value)+kvstore.ReadPadding], "getrange", name, 0, len(value))
			_ = pipeline.Process(ctx, replies[i].value) // only queues
			if policy == renewTTL {
				pipeline.PExpire(ctx, name, s.ttl)
			}
		},
		handleReplies: func(i int) error {
			expectedSize := len(entries[i].Value)
			switch size, err := parseSizeReplies(replies[i].exists, replies[i].value.Val(), replies[i].value.Err()); {
			case err != nil:
				errs[i] = err
			case size == kvstore.Absent:
				errs[i] = kvstore.ErrVanished
			case size > expectedSize:
				errs[i] = fmt.Errorf("%w: more than %d bytes", kvstore.ErrSize, expectedSize)
			case size < expectedSize:
				errs[i] = fmt.Errorf("%w: %d bytes, expected %d", kvstore.ErrSize, size, expectedSize)
			}
			return nil
		},
	})
	for i := handledCount; i < len(errs); i++ {
		errs[i] = err
	}
	return errs
}

// parseSizeReplies returns a key's size as Lookup defines it, from the replies to EXISTS and
// to a string command.
func parseSizeReplies(exists *goredis.IntCmd, length int, err error) (int, error) {
	switch {
	case redisclient.IsWrongType(err):
		return 0, nil
	case err != nil || length > 0:
		return length, err
	case exists.Val() == 0:
		return kvstore.Absent, exists.Err()
	}
	return 0, nil
}

// unlinkKeys deletes the keys in names and returns the number that existed.
func (s *Store) unlinkKeys(ctx context.Context, names []string) (removedCount int, err error) {
	replies := make([]*goredis.IntCmd, len(names))
	_, err = s.runBatch(ctx, batch{
		keyCount: len(names),
		queueCommands: func(ctx context.Context, pipeline goredis.Pipeliner, i int) {
			replies[i] = pipeline.Unlink(ctx, names[i])
		},
		handleReplies: func(i int) error {
			removedCount += int(replies[i].Val())
			return replies[i].Err()
		},
	})
	return removedCount, err
}

func formatKeys(keys []kvstore.Key) []string {
	names := make([]string, len(keys))
	for i, key := range keys {
		names[i] = key.String()
	}
	return names
}
