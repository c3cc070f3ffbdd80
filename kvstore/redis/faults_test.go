package redis_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"

	"github.com/rs/zerolog"
)

func TestStoreRecoversFromInitialOutageAndRestart(t *testing.T) {
	t.Parallel()
	server, entries := testenv.StartRedis(t, "maxmemory 1gb"), newEntries("restart", smallShape, 4)
	server.Stop()
	var log logBuffer
	store := openStore(t, redis.Options{URL: server.URL, Log: zerolog.New(&log)})
	assertDown(t, store)

	server.Start()
	waitUntil(t, "recovery with no traffic", store.IsUp)
	assertRoundTrip(t, store, entries)

	server.Stop()
	for _, err := range loadEntries(t, store, entries) {
		if err == nil || errors.Is(err, kvstore.ErrVanished) {
			t.Errorf("Get from a stopped server returned %v, expected a connection error", err)
		}
	}
	waitUntilDown(t, store)
	assertDown(t, store)

	server.Start()
	waitUntil(t, "recovery with no traffic", store.IsUp)
	assertAbsent(t, store, entries)
	assertRoundTrip(t, store, entries)
	if lineCount, warningCount, recoveryCount := log.countOccurrences("\n"), log.countOccurrences(`"warn"`), log.countOccurrences("is up"); lineCount != 4 || warningCount != 2 || recoveryCount != 2 {
		t.Errorf("actual %d log lines, %d warnings and %d recoveries, expected 4, 2 and 2", lineCount, warningCount, recoveryCount)
	}
}

func TestClusterModeIsDetectedAfterInitialOutage(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	cluster.Nodes[0].Stop()
	store := openStore(t, redis.Options{URL: cluster.URL})
	assertDown(t, store)
	cluster.Nodes[0].Start()
	waitUntil(t, "recovery", store.IsUp)
	assertRoundTrip(t, store, newEntries("late", smallShape, 60))

	cluster.Nodes[2].Stop()
	waitUntilDown(t, store)
	assertDown(t, store)
}

func TestSuspendedServerCausesOneTimeout(t *testing.T) {
	t.Parallel()
	server, entries := testenv.StartRedis(t), newEntries("frozen", largeShape, 30)
	store := openStore(t, redis.Options{URL: server.URL})
	idleStore := openStore(t, redis.Options{URL: server.URL})
	assertRoundTrip(t, store, entries)

	server.Suspend()
	openedStores := make(chan *redis.Store)
	go func() {
		lateStore, err := redis.Open(t.Context(), redis.Options{URL: server.URL})
		if err != nil {
			t.Error(err)
		}
		openedStores <- lateStore
	}()
	for _, err := range loadEntries(t, store, entries) {
		if kvstore.ClassifyError(err) != "timeout" {
			t.Errorf("actual %v, expected a timeout", err)
		}
	}
	assertDown(t, store)
	lateStore := <-openedStores
	defer lateStore.Close()
	assertDown(t, lateStore)
	waitUntilDown(t, idleStore)

	server.Resume()
	for _, store := range []*redis.Store{store, idleStore, lateStore} {
		waitUntil(t, "recovery with no traffic", store.IsUp)
		assertPresent(t, store, entries)
	}
}

func TestSlowServerTimesOutAndDelaysReconnect(t *testing.T) {
	t.Parallel()
	proxy, entries := testenv.StartRedis(t).StartProxy(), newEntries("slow", largeShape, 4)
	store := openStore(t, redis.Options{URL: proxy.URL})
	assertNoError(t, store.Put(t.Context(), entries))

	proxy.LimitRate(10 << 20)
	assertPresent(t, store, entries)

	// At this rate, probes finish within their timeout and block reads do not.
	proxy.LimitRate(100 << 10)
	startTime := time.Now()
	if err := loadEntries(t, store, entries)[3]; kvstore.ClassifyError(err) != "timeout" {
		t.Errorf("actual %v, expected a timeout", err)
	}
	assertDown(t, store)

	proxy.ClearFault()
	waitUntil(t, "recovery", store.IsUp)
	if time.Since(startTime) < 3*time.Second {
		t.Error("the store reconnected before the timeout and the backoff had elapsed")
	}
	assertPresent(t, store, entries)
}

func TestTruncatedReplyFailsOnlyOneCall(t *testing.T) {
	t.Parallel()
	proxy, entries := testenv.StartRedis(t).StartProxy(), newEntries("cut", largeShape, 12)
	store := openStore(t, redis.Options{URL: proxy.URL})
	assertNoError(t, store.Put(t.Context(), entries))
	for _, byteCount := range []int{1000, largeShape.Size(), 3 * largeShape.Size() / 2} {
		proxy.DisconnectAfter(byteCount)
		if err := loadEntries(t, store, entries)[11]; err == nil || kvstore.ClassifyError(err) != "error" {
			t.Errorf("disconnect after %d bytes: actual %v, expected a connection error", byteCount, err)
		}
		proxy.ClearFault()
		assertPresent(t, store, entries)
	}
}

func TestCallerCancellationDoesNotMarkStoreDown(t *testing.T) {
	t.Parallel()
	proxy, entries := testenv.StartRedis(t, "maxmemory 1gb").StartProxy(), newEntries("impatient", largeShape, 12)
	var log logBuffer
	store := openStore(t, redis.Options{URL: proxy.URL, Log: zerolog.New(&log)})
	assertNoError(t, store.Put(t.Context(), entries))
	proxy.LimitRate(20 << 20)

	for range 20 {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		err := store.Get(ctx, newReadBuffers(entries))[11]
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("actual %v, expected context.DeadlineExceeded", err)
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer time.AfterFunc(5*time.Millisecond, cancel).Stop()
	if err := store.Get(ctx, newReadBuffers(entries))[11]; !errors.Is(err, context.Canceled) {
		t.Errorf("actual %v, expected context.Canceled", err)
	}

	proxy.ClearFault()
	assertPresent(t, store, entries)
	if log.countOccurrences("\n") != 0 {
		t.Error("the store logged an outage")
	}
}

func TestCloseInterruptsInFlightCalls(t *testing.T) {
	t.Parallel()
	server, entries := testenv.StartRedis(t), newEntries("close", smallShape, 1)
	proxy := server.StartProxy()
	store := openStore(t, redis.Options{URL: proxy.URL})
	proxy.DropReplies()
	result := make(chan error)
	go func() { result <- store.Put(t.Context(), entries) }()
	waitUntil(t, "the write to arrive", func() bool { return server.Client.DBSize(t.Context()).Val() == 1 })
	assertNoError(t, store.Close())
	if err := <-result; err == nil || kvstore.ClassifyError(err) == "timeout" {
		t.Errorf("actual %v, expected a closed-connection error", err)
	}
	assertDown(t, store)
}

func TestReadsSucceedWhenServerRejectsWrites(t *testing.T) {
	t.Parallel()
	stoppedServer := testenv.StartRedis(t)
	stoppedServer.Stop()
	host, port, _ := strings.Cut(stoppedServer.Addr, ":")
	for errorCode, command := range map[string][]any{
		"OOM":        {"config", "set", "maxmemory", "1"},
		"READONLY":   {"replicaof", host, port},
		"NOPERM":     {"acl", "setuser", "default", "-@write"},
		"NOREPLICAS": {"config", "set", "min-replicas-to-write", "1"},
	} {
		t.Run(errorCode, func(t *testing.T) {
			server, storedEntries, unstoredEntries := testenv.StartRedis(t), newEntries("old", smallShape, 4), newEntries("fresh", smallShape, 4)
			store := openStore(t, redis.Options{URL: server.URL})
			assertRoundTrip(t, store, storedEntries)
			assertNoError(t, server.Client.Do(t.Context(), command...).Err())
			for _, store := range []*redis.Store{store, openStore(t, redis.Options{URL: server.URL})} {
				for range 10 {
					if err := store.Put(t.Context(), unstoredEntries); err == nil || !strings.HasPrefix(err.Error(), errorCode) {
						t.Fatalf("Put returned %v, expected %s", err, errorCode)
					}
					assertPresent(t, store, storedEntries)
				}
				assertAbsent(t, store, unstoredEntries)
			}
		})
	}
}

func TestEvictedBlocksAreMisses(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "maxmemory 12mb", "maxmemory-policy volatile-lru")
	store, entries := openStore(t, redis.Options{URL: server.URL}), newEntries("evicted", largeShape, 60)
	assertNoError(t, store.Put(t.Context(), entries))
	retainedCount := 0
	for _, err := range loadEntries(t, store, entries) {
		if err == nil {
			retainedCount++
		} else if !errors.Is(err, kvstore.ErrVanished) {
			t.Error(err)
		}
	}
	if retainedCount < 15 || retainedCount == len(entries) {
		t.Errorf("%d of %d blocks were read, expected about 28 to fit in maxmemory", retainedCount, len(entries))
	}
}
