package redis_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"testing"
	"time"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"

	goredis "github.com/redis/go-redis/v9"
)

var tinyShape = kvstore.Shape{Layers: 1, Heads: 1, Tokens: 2, HeadSize: 8, DType: kvstore.F16}

func ignoreProgress(int) {}

// testScans tests CollectStats, Verify and Purge. It removes all blocks from store.
func testScans(t *testing.T, store *redis.Store, rawClient goredis.UniversalClient, masterCount int) {
	t.Run("stats, verify and purge", func(t *testing.T) {
		ctx := t.Context()
		_, err := store.Purge(ctx, ignoreProgress)
		assertNoError(t, err)
		tinyEntries, largeEntries := newEntries("many", tinyShape, 1800), newEntries("big", largeShape, 3)
		assertNoError(t, store.Put(ctx, slices.Concat(tinyEntries, largeEntries)))
		unrelatedKeys := []string{"session:1", "kvrelay:limit:1", "kvrelay:kv", "x" + tinyEntries[0].Key.String()}
		for _, name := range unrelatedKeys {
			assertNoError(t, rawClient.Set(ctx, name, "unrelated", 0).Err())
		}

		scannedCount := 0
		stats, err := store.CollectStats(ctx, func(keyCount int) { scannedCount += keyCount })
		assertNoError(t, err)
		expected := map[kvstore.Namespace]redis.Usage{
			tinyEntries[0].Key.Namespace:  {BlockCount: 1800, ByteCount: 1800 * 128},
			largeEntries[0].Key.Namespace: {BlockCount: 3, ByteCount: 3 * 368704},
		}
		if !maps.Equal(stats.Namespaces, expected) || stats.Total.BlockCount != 1803 || stats.Other.BlockCount != 0 || scannedCount != 1803 {
			t.Errorf("CollectStats returned %+v after scanning %d keys, expected 1803 blocks in two namespaces", stats, scannedCount)
		}
		servers, err := store.FetchServers(ctx)
		if err != nil || len(servers) != masterCount || servers[0].Policy != "noeviction" || servers[0].UsedBytes == 0 {
			t.Errorf("FetchServers returned %+v, %v", servers, err)
		}

		getName := func(i int) string { return tinyEntries[i].Key.String() }
		assertNoError(t, errors.Join(
			rawClient.SetRange(ctx, getName(0), 100, "flip").Err(),
			rawClient.Set(ctx, getName(1), tinyEntries[0].Value, 0).Err(),
			rawClient.SetRange(ctx, getName(2), 4, "\x02").Err(),
			rawClient.Set(ctx, getName(3), "", 0).Err(),
			rawClient.Append(ctx, getName(4), "more").Err(),
			rawClient.Del(ctx, getName(5)).Err(), rawClient.HSet(ctx, getName(5), "a", "b").Err(),
			rawClient.Set(ctx, "kvrelay:kv:stray", "x", 0).Err(),
		))
		expectedReasons := map[string]string{
			getName(0): "checksum", getName(1): "checksum", getName(2): "header", getName(3): "size", getName(4): "size", getName(5): "size",
			"kvrelay:kv:stray": "error",
		}
		assertVerifyResult := func(shouldDelete bool, expected redis.VerifyResult) {
			t.Helper()
			actualReasons := map[string]string{}
			onBad := func(name string, reason error) { actualReasons[name] = kvstore.ClassifyError(reason) }
			actual, err := store.Verify(ctx, redis.VerifyOptions{DeleteBad: shouldDelete, OnBad: onBad}, ignoreProgress)
			if err != nil || actual != expected || expected.BadCount > 0 && !maps.Equal(actualReasons, expectedReasons) {
				t.Errorf("Verify returned %+v, %v with reasons %v, expected %+v", actual, err, actualReasons, expected)
			}
		}
		assertVerifyResult(false, redis.VerifyResult{GoodCount: 1797, BadCount: 7})
		assertVerifyResult(true, redis.VerifyResult{GoodCount: 1797, BadCount: 7, DeletedCount: 7})
		assertVerifyResult(false, redis.VerifyResult{GoodCount: 1797})

		if removedCount, err := store.Purge(ctx, ignoreProgress); removedCount != 1797 || err != nil {
			t.Errorf("Purge returned %d, %v, expected 1797", removedCount, err)
		}
		assertAbsent(t, store, slices.Concat(tinyEntries, largeEntries))
		for _, name := range unrelatedKeys {
			if rawClient.Get(ctx, name).Val() != "unrelated" {
				t.Errorf("unrelated key %s was modified or deleted", name)
			}
		}
	})
}

func TestVerifyHandlesDataLargerThanBuffer(t *testing.T) {
	t.Parallel()
	store := openStore(t, redis.Options{URL: testenv.StartRedis(t).URL})
	hugeShape := largeShape
	hugeShape.Tokens *= 50
	assertNoError(t, store.Put(t.Context(), slices.Concat(newEntries("large", largeShape, 100), newEntries("huge", hugeShape, 1))))
	actual, err := store.Verify(t.Context(), redis.VerifyOptions{OnBad: func(name string, reason error) { t.Error(name, reason) }}, ignoreProgress)
	if err != nil || actual.GoodCount != 101 {
		t.Errorf("Verify returned %+v, %v, expected 101 valid blocks", actual, err)
	}
}

func TestCollectStatsLimitsNamespaceCount(t *testing.T) {
	t.Parallel()
	store := openStore(t, redis.Options{URL: testenv.StartRedis(t).URL})
	var entries []kvstore.Entry
	for i := range 1010 {
		entries = append(entries, newEntries(strconv.Itoa(i), tinyShape, 1)...)
	}
	assertNoError(t, store.Put(t.Context(), entries))
	stats, err := store.CollectStats(t.Context(), ignoreProgress)
	if err != nil || len(stats.Namespaces) != 1000 || stats.Other.BlockCount != 10 || stats.Total.BlockCount != 1010 {
		t.Errorf("actual %d namespaces, Other %+v, Total %+v, error %v; expected 1000 namespaces and 10 of 1010 blocks in Other", len(stats.Namespaces), stats.Other, stats.Total, err)
	}
}

func TestInterruptedScanReturnsError(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	store := openStore(t, redis.Options{URL: server.URL})
	assertNoError(t, store.Put(t.Context(), newEntries("many", tinyShape, 2000)))

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	removedCount, err := store.Purge(ctx, func(int) { cancel() })
	if remainingCount := int(server.Client.DBSize(t.Context()).Val()); !errors.Is(err, context.Canceled) || remainingCount == 0 || removedCount+remainingCount != 2000 {
		t.Errorf("Purge returned %d, %v with %d keys remaining, expected a partial purge and context.Canceled", removedCount, err, remainingCount)
	}
	if result, err := store.Verify(t.Context(), redis.VerifyOptions{}, func(int) { server.Stop() }); err == nil || result.BadCount != 0 {
		t.Errorf("Verify returned %+v, %v, expected an error and no bad blocks", result, err)
	}
}

func TestAccessRenewsTTLAndScansDoNot(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testenv.StartRedis(t)
	store := openStore(t, redis.Options{URL: server.URL, TTL: 5 * time.Hour})
	entries := newEntries("ttl", smallShape, 1)
	name := entries[0].Key.String()
	assertNoError(t, store.Put(ctx, entries))
	for _, step := range []struct {
		name      string
		operation func()
		expected  time.Duration
	}{
		{"Put", func() { _ = store.Put(ctx, entries) }, 5 * time.Hour},
		{"Lookup", func() { _, _ = store.Lookup(ctx, getKeys(entries)) }, 5 * time.Hour},
		{"Get", func() { loadEntries(t, store, entries) }, 5 * time.Hour},
		{"Stats", func() { _, _ = store.CollectStats(ctx, ignoreProgress) }, 2 * time.Hour},
		{"Verify", func() { _, _ = store.Verify(ctx, redis.VerifyOptions{}, ignoreProgress) }, 2 * time.Hour},
		{"Put with the default TTL", func() { _ = openStore(t, redis.Options{URL: server.URL}).Put(ctx, entries) }, time.Hour},
	} {
		assertNoError(t, server.Client.Expire(ctx, name, 2*time.Hour).Err())
		step.operation()
		if ttl := server.Client.TTL(ctx, name).Val(); ttl.Round(time.Hour) != step.expected {
			t.Errorf("TTL after %s: actual %v, expected %v", step.name, ttl, step.expected)
		}
	}
}
