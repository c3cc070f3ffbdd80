package redis_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"

	goredis "github.com/redis/go-redis/v9"
)

type deletableStore interface {
	kvstore.Store
	Delete(context.Context, []kvstore.Key) error
}

func TestMemoryStoreContract(t *testing.T) {
	t.Parallel()
	testContract(t, kvstore.NewMemory(256<<20), nil)
}

func TestStandalone(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	store := openStore(t, redis.Options{URL: server.URL})
	testContract(t, store, server.Client)
	testScans(t, store, server.Client, 1)
}

func TestCluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	store := openStore(t, redis.Options{URL: cluster.URL})
	testContract(t, store, cluster.Client)
	testScans(t, store, cluster.Client, 3)

	entries := newEntries("spread", smallShape, 60)
	assertRoundTrip(t, store, entries)
	for i, node := range cluster.Nodes {
		if node.Client.DBSize(t.Context()).Val() < 10 {
			t.Errorf("node %d has fewer than 10 of the 60 blocks", i)
		}
	}

	t.Run("nonzero database number is rejected", func(t *testing.T) {
		assertOpenFails(t, redis.Options{URL: cluster.URL + "/1"}, "only database 0")
	})
	t.Run("seed node failover", func(t *testing.T) {
		cluster.Failover()
		waitUntil(t, "the new master to serve", func() bool { return errors.Join(loadEntries(t, store, entries)...) == nil })
		assertRoundTrip(t, store, newEntries("after", smallShape, 60))
		stats, err := store.CollectStats(t.Context(), func(int) {})
		if err != nil || stats.Total.BlockCount != 120 {
			t.Errorf("CollectStats returned %+v, %v, expected 120 blocks", stats.Total, err)
		}
	})
	t.Run("slot migration", func(t *testing.T) {
		ctx, name := t.Context(), entries[0].Key.String()
		nodes := cluster.Nodes[1:]
		ownerIndex := slices.IndexFunc(nodes, func(node *testenv.RedisServer) bool { return node.Client.Exists(ctx, name).Val() == 1 })
		owner, newOwner := nodes[ownerIndex].Client, nodes[(ownerIndex+1)%len(nodes)]
		slot, newOwnerID := owner.ClusterKeySlot(ctx, name).Val(), newOwner.Client.ClusterMyID(ctx).Val()
		assertNoError(t, owner.Del(ctx, name).Err())
		assertNoError(t, newOwner.Client.Do(ctx, "cluster", "setslot", slot, "importing", owner.ClusterMyID(ctx).Val()).Err())
		for _, node := range []*testenv.RedisServer{newOwner, nodes[ownerIndex]} {
			assertNoError(t, node.Client.Do(ctx, "cluster", "setslot", slot, "node", newOwnerID).Err())
		}
		assertNoError(t, newOwner.Client.Set(ctx, name, entries[0].Value, 0).Err())
		assertNoError(t, errors.Join(loadEntries(t, store, entries)...))
	})
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	sentinelSet := testenv.StartRedisSentinel(t)
	store := openStore(t, redis.Options{URL: sentinelSet.URL})
	testContract(t, store, sentinelSet.Master.Client)
	testScans(t, store, sentinelSet.Master.Client, 1)

	t.Run("invalid URLs return descriptive errors", func(t *testing.T) {
		assertOpenFails(t, redis.Options{URL: sentinelSet.Sentinel.URL}, "is a Sentinel: write redis+sentinel://")
		assertOpenFails(t, redis.Options{URL: sentinelSet.URL + "x"}, `no master named "blocksx"`)
		assertOpenFails(t, redis.Options{URL: "redis+sentinel://" + sentinelSet.Master.Addr + "/blocks"}, "is not a Sentinel")
	})
	t.Run("unresponsive Sentinel address is skipped", func(t *testing.T) {
		suspendedServer := testenv.StartRedis(t)
		suspendedServer.Suspend()
		url := fmt.Sprintf("redis+sentinel://%s,%s/%s", suspendedServer.Addr, sentinelSet.Sentinel.Addr, testenv.SentinelName)
		assertRoundTrip(t, openStore(t, redis.Options{URL: url}), newEntries("listed", smallShape, 2))
	})
	t.Run("master failover", func(t *testing.T) {
		entriesBefore, entriesAfter := newEntries("before", smallShape, 4), newEntries("after", smallShape, 4)
		assertRoundTrip(t, store, entriesBefore)
		sentinelSet.Failover()
		waitUntil(t, "the new master to serve", func() bool { return store.Put(t.Context(), entriesAfter) == nil })
		assertPresent(t, store, slices.Concat(entriesBefore, entriesAfter))
	})
	t.Run("separate Sentinel password", func(t *testing.T) {
		assertNoError(t, sentinelSet.Sentinel.Client.Do(t.Context(), "acl", "setuser", "default", "resetpass", ">"+testPassword).Err())
		assertOpenFails(t, redis.Options{URL: sentinelSet.URL}, "sentinel_password")
		assertRoundTrip(t, openStore(t, redis.Options{URL: sentinelSet.URL + "?sentinel_password=" + testPassword}), newEntries("guarded", smallShape, 2))
	})
}

// testContract checks the [kvstore.Store] contract. rawClient accesses Redis directly, and
// is nil for the memory store.
func testContract(t *testing.T, store deletableStore, rawClient goredis.UniversalClient) {
	ctx := t.Context()

	t.Run("round trip across multiple pipelines", func(t *testing.T) {
		assertRoundTrip(t, store, slices.Concat(newEntries("large", largeShape, 13), newEntries("small", smallShape, 300)))
	})
	t.Run("value larger than the pipeline limit", func(t *testing.T) {
		hugeShape := largeShape
		hugeShape.Tokens *= 8
		assertRoundTrip(t, store, slices.Concat(newEntries("left", smallShape, 1), newEntries("huge", hugeShape, 1), newEntries("right", smallShape, 1)))
	})
	t.Run("large batch of absent keys", func(t *testing.T) {
		assertAbsent(t, store, newEntries("absent", kvstore.Shape{Layers: 1, Heads: 1, Tokens: 1, HeadSize: 8, DType: kvstore.F32}, 2500))
	})
	t.Run("empty batches succeed", func(t *testing.T) {
		assertRoundTrip(t, store, nil)
		assertNoError(t, store.Delete(ctx, nil))
	})
	t.Run("Delete removes only the specified keys", func(t *testing.T) {
		entries := newEntries("delete", smallShape, 8)
		assertNoError(t, store.Put(ctx, entries[1:]))
		assertNoError(t, store.Delete(ctx, getKeys(entries[:4])))
		assertAbsent(t, store, entries[:4])
		assertPresent(t, store, entries[4:])
	})
	t.Run("Put does not retain its arguments", func(t *testing.T) {
		entries := newEntries("kept", smallShape, 1)
		assertNoError(t, store.Put(ctx, entries))
		clear(entries[0].Value)
		assertPresent(t, store, newEntries("kept", smallShape, 1))
	})
	t.Run("Get does not write past ReadPadding", func(t *testing.T) {
		entries := newEntries("slack", smallShape, 1)
		assertNoError(t, store.Put(ctx, entries))
		for _, size := range []int{smallShape.Size(), smallShape.Size() - 1, 100} {
			buffer := bytes.Repeat([]byte{7}, smallShape.Size()+64)
			store.Get(ctx, []kvstore.Entry{{Key: entries[0].Key, Value: buffer[:size]}})
			if guardBytes := buffer[size+kvstore.ReadPadding:]; bytes.Count(guardBytes, []byte{7}) != len(guardBytes) {
				t.Errorf("a read of %d bytes wrote past ReadPadding", size)
			}
		}
	})
	t.Run("cancelled context returns context.Canceled", func(t *testing.T) {
		entries := newEntries("cancelled", smallShape, 1)
		cancelledCtx, cancel := context.WithCancel(ctx)
		cancel()
		_, err := store.Lookup(cancelledCtx, getKeys(entries))
		for _, err := range append(store.Get(cancelledCtx, newReadBuffers(entries)), err, store.Put(cancelledCtx, entries)) {
			if !errors.Is(err, context.Canceled) {
				t.Errorf("actual %v, expected context.Canceled", err)
			}
		}
		assertAbsent(t, store, entries)
	})
	t.Run("concurrent callers exceed the connection pool size", func(t *testing.T) {
		var callers sync.WaitGroup
		for i := range 40 {
			callers.Go(func() {
				entries := newEntries(fmt.Sprint("caller", i/2), smallShape, 8)
				if err := errors.Join(store.Put(ctx, entries), errors.Join(loadEntries(t, store, entries)...)); err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
	})
	testCorruption(t, store, rawClient)
}

// testCorruption applies each corruption to the first, a middle and the last block of a
// batch. Only the corrupted entry must fail, and Put must repair it.
func testCorruption(t *testing.T, store deletableStore, rawClient goredis.UniversalClient) {
	ctx := t.Context()
	type corruption struct {
		apply func(kvstore.Key) error
		size  int
		err   error
	}
	newResizeCorruption := func(size int) corruption {
		apply := func(key kvstore.Key) error {
			return store.Put(ctx, []kvstore.Entry{{Key: key, Value: make([]byte, size)}})
		}
		return corruption{apply, size, kvstore.ErrSize}
	}
	corruptions := map[string]corruption{
		"empty":                   newResizeCorruption(0),
		"one byte too short":      newResizeCorruption(smallShape.Size() - 1),
		"one byte too long":       newResizeCorruption(smallShape.Size() + 1),
		"too long by ReadPadding": newResizeCorruption(smallShape.Size() + kvstore.ReadPadding),
		"larger than a pipeline":  newResizeCorruption(3 << 20),
		"deleted":                 {func(key kvstore.Key) error { return store.Delete(ctx, []kvstore.Key{key}) }, kvstore.Absent, kvstore.ErrVanished},
	}
	if rawClient != nil {
		corruptions["a list"] = corruption{func(key kvstore.Key) error {
			return errors.Join(rawClient.Del(ctx, key.String()).Err(), rawClient.RPush(ctx, key.String(), "x").Err())
		}, 0, kvstore.ErrSize}
	}
	for name, corruption := range corruptions {
		t.Run("one value is "+name, func(t *testing.T) {
			entries := newEntries(name, smallShape, 9)
			assertNoError(t, store.Put(ctx, entries))
			for _, corruptIndex := range []int{0, 4, 8} {
				assertNoError(t, corruption.apply(entries[corruptIndex].Key))
				sizes, err := store.Lookup(ctx, getKeys(entries))
				assertNoError(t, err)
				for i, err := range loadEntries(t, store, entries) {
					expectedSize, expectedErr := smallShape.Size(), error(nil)
					if i == corruptIndex {
						expectedSize, expectedErr = corruption.size, corruption.err
					}
					if sizes[i] != expectedSize || !errors.Is(err, expectedErr) {
						t.Errorf("block %d corrupted: block %d has size %d and error %v, expected %d and %v", corruptIndex, i, sizes[i], err, expectedSize, expectedErr)
					}
				}
				assertRoundTrip(t, store, entries[corruptIndex:corruptIndex+1])
			}
		})
	}
}
