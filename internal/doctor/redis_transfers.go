package doctor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"kvrelay/internal/redisclient"
	"kvrelay/kvstore"
)

// ProbeTTL is the TTL that a [StoreConfig] must give its store, so that probe keys that cannot be deleted expire.
const ProbeTTL = time.Minute

// The bandwidth probe transfers one value on each connection repeatedly, so its memory does not grow with its duration.
const (
	probeConnectionCount = 4
	probeValueBytes      = 1 << 20
	// Each direction ends at the first of these limits.
	maxProbeRoundCount = 16
	maxProbeDuration   = time.Second
	// minProbeFreeBytes covers each value, its replacement, its query and reply buffers, and the allocator's rounding.
	minProbeFreeBytes = 6 * probeConnectionCount * probeValueBytes
)

// A bandwidth is in bytes per second.
type bandwidth struct{ write, read float64 }

// checkTransfers checks that the store accepts a write, and measures its bandwidth if that evicts no key.
func (c *storeChecker) checkTransfers(ctx context.Context) []Finding {
	keys, namespace := make([]kvstore.Key, probeConnectionCount), kvstore.NewNamespace("doctor", rand.Text())
	for i := range keys {
		keys[i] = kvstore.Key{Namespace: namespace, Hash: kvstore.BlockHash{byte(i)}}
	}
	defer c.deleteKeys(ctx, keys)
	writeFinding := c.checkWrite(ctx, keys[0])
	if writeFinding.Status != StatusOK {
		return []Finding{writeFinding}
	}
	return []Finding{writeFinding, c.checkBandwidth(ctx, keys)}
}

// deleteKeys also runs after ctx is cancelled. If it fails, the keys expire.
func (c *storeChecker) deleteKeys(ctx context.Context, keys []kvstore.Key) {
	_ = c.store.Delete(context.WithoutCancel(ctx), keys)
}

// checkWrite writes one byte to key.
func (c *storeChecker) checkWrite(ctx context.Context, key kvstore.Key) Finding {
	finding := Finding{Check: checkRedisWrites, Subject: c.store.String()}
	err := c.store.Put(ctx, []kvstore.Entry{{Key: key, Value: []byte{0}}})
	if err == nil {
		return finding.withResult(StatusOK, "a write succeeded", "")
	}
	fix := "check Redis's log, its load and the network"
	switch {
	case goredis.IsPermissionError(err): // A gateway's user needs no access to blocks.
		return finding.withResult(StatusSkipped, "this user may not write blocks", "run doctor with the workers' credentials in --store; their ACL is in docs/store.md")
	case errors.Is(err, kvstore.ErrSavesPaused):
		fix = formatConfigFix("maxmemory", "SIZE")
	case goredis.IsReadOnlyError(err):
		fix = "give the master's address as --store, or a redis+sentinel:// URL, which follows failovers"
	case goredis.IsOOMError(err):
		fix = "set maxmemory-policy volatile-lru; if it is set, keys without a TTL fill Redis, so raise maxmemory or delete them"
	case goredis.HasErrorPrefix(err, "NOREPLICAS"):
		fix = "restore the replicas, or " + formatConfigFix("min-replicas-to-write", "0")
	case goredis.HasErrorPrefix(err, "MISCONF"):
		fix = "repair Redis's disk; blocks need no snapshots, so if Redis holds no other data, " + formatConfigFix("save", `""`)
	}
	return finding.withResult(StatusFailed, fmt.Sprintf("a write failed: %.200s", err), fix)
}

func (c *storeChecker) checkBandwidth(ctx context.Context, keys []kvstore.Key) Finding {
	finding := Finding{Check: checkRedisBandwidth, Subject: c.store.String()}
	servers, err := c.store.FetchServers(ctx)
	if err == nil && len(servers) == 0 {
		return finding.withResult(StatusSkipped, "the free memory is unknown, so the probe could evict keys", "grant +info in the user's ACL")
	}
	for _, server := range servers {
		if freeBytes := server.MaxBytes - server.UsedBytes; server.MaxBytes > 0 && freeBytes < minProbeFreeBytes {
			return finding.withResult(StatusSkipped, fmt.Sprintf("%s has %s free, and the probe needs %s to evict no key",
				server.Addr, formatBytes(max(0, freeBytes)), formatBytes(minProbeFreeBytes)), "")
		}
	}
	if err == nil {
		c.bandwidth, err = c.measureBandwidth(ctx, keys)
	}
	if err != nil {
		return finding.withResult(StatusFailed, fmt.Sprintf("transferring values of %s failed: %v", formatBytes(probeValueBytes), err),
			fmt.Sprintf("check Redis's CPU and the network; workers also time out after about %v", redisclient.BaseTimeout))
	}
	finding.Values = map[string]float64{"write_bytes_per_second": c.bandwidth.write, "read_bytes_per_second": c.bandwidth.read}
	return finding.withResult(StatusOK, fmt.Sprintf("writes %s/s and reads %s/s from this host", formatBytes(c.bandwidth.write), formatBytes(c.bandwidth.read)), "")
}

// measureBandwidth writes and then reads valid blocks, so that a concurrent "kv verify" reports none as bad.
func (c *storeChecker) measureBandwidth(ctx context.Context, keys []kvstore.Key) (bandwidth, error) {
	shape := kvstore.Shape{Layers: 1, Heads: 1, Tokens: 1, HeadSize: (probeValueBytes - kvstore.HeaderSize) / 4, DType: kvstore.BF16}
	entries := make([]kvstore.Entry, len(keys))
	for i, key := range keys {
		value := make([]byte, shape.Size(), shape.Size()+kvstore.ReadPadding)
		rand.Read(value) // A tunnel or a proxy could compress zeros.
		shape.WriteHeader(key, value)
		entries[i] = kvstore.Entry{Key: key, Value: value}
	}
	writeRate, err := measureTransferRate(entries, func(entry []kvstore.Entry) error { return c.store.Put(ctx, entry) })
	if err != nil {
		return bandwidth{}, err
	}
	readRate, err := measureTransferRate(entries, func(entry []kvstore.Entry) error { return c.store.Get(ctx, entry)[0] })
	if err != nil {
		return bandwidth{}, err
	}
	return bandwidth{writeRate, readRate}, nil
}

// measureTransferRate calls transfer repeatedly with each entry, on a goroutine per entry, and returns bytes per second.
func measureTransferRate(entries []kvstore.Entry, transfer func([]kvstore.Entry) error) (float64, error) {
	var group errgroup.Group
	var byteCount atomic.Int64
	startTime := time.Now()
	for i, entry := range entries {
		group.Go(func() error {
			for round := 0; round == 0 || round < maxProbeRoundCount && time.Since(startTime) < maxProbeDuration; round++ {
				if err := transfer(entries[i : i+1]); err != nil {
					return err
				}
				byteCount.Add(int64(len(entry.Value)))
			}
			return nil
		})
	}
	err := group.Wait()
	return float64(byteCount.Load()) / time.Since(startTime).Seconds(), err
}
