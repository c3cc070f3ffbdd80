package redis_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"

	"github.com/rs/zerolog"
)

func getMemoryField(t *testing.T, server *testenv.RedisServer, name string) int {
	t.Helper()
	value, err := strconv.Atoi(server.Client.InfoMap(t.Context(), "memory").Item("Memory", name))
	assertNoError(t, err)
	return value
}

// openWithMemoryBudget opens a store whose nodes may use budgetBytes of host memory in
// total. It reads the host's memory size from server.
func openWithMemoryBudget(t *testing.T, url string, server *testenv.RedisServer, budgetBytes int) (*redis.Store, *logBuffer) {
	t.Helper()
	log := new(logBuffer)
	hostFraction := float64(budgetBytes) / float64(getMemoryField(t, server, "total_system_memory"))
	return openStore(t, redis.WithHostFraction(redis.Options{URL: url, Log: zerolog.New(log)}, hostFraction)), log
}

// saveUntilPaused saves new blocks without a delay, up to 360 MiB.
func saveUntilPaused(t *testing.T, store *redis.Store, namespace string) {
	for i := 0; !store.AreSavesPaused(); {
		switch err := store.Put(t.Context(), newEntries(fmt.Sprint(namespace, i), largeShape, 1)); {
		case t.Context().Err() != nil || errors.Is(err, kvstore.ErrSavesPaused):
		case err != nil || i == 1024:
			t.Errorf("after %d blocks, saves are not paused and the error is %v", i, err)
			return
		default:
			i++
		}
	}
}

func assertPaused(t *testing.T, store *redis.Store) {
	t.Helper()
	entries := newEntries("refused", smallShape, 8)
	if err := store.Put(t.Context(), entries); !errors.Is(err, kvstore.ErrSavesPaused) || !store.AreSavesPaused() || !store.IsUp() {
		t.Fatalf("Put returned %v, AreSavesPaused %t and Err %v, expected paused saves on a store that is up", err, store.AreSavesPaused(), store.Err())
	}
	assertAbsent(t, store, entries)
}

func waitUntilResumed(t *testing.T, store *redis.Store) {
	t.Helper()
	waitUntil(t, "saves to resume", func() bool { return !store.AreSavesPaused() })
	assertRoundTrip(t, store, newEntries("resumed", smallShape, 8))
}

func TestSavesPauseAndResumeWithoutMaxmemory(t *testing.T) {
	t.Parallel()
	server, entries := testenv.StartRedis(t), newEntries("earlier", smallShape, 4)
	store, log := openWithMemoryBudget(t, server.URL, server, 16<<20)
	assertRoundTrip(t, store, entries)

	saveUntilPaused(t, store, "burst")
	assertPaused(t, store)
	assertPresent(t, store, entries)
	if usedBytes := getMemoryField(t, server, "used_memory"); usedBytes < 15<<20 || usedBytes > 19<<20 {
		t.Errorf("used_memory is %d, expected about 16 MiB", usedBytes)
	}

	assertNoError(t, server.Client.FlushAll(t.Context()).Err())
	waitUntilResumed(t, store)
	saveUntilPaused(t, store, "burst")
	assertNoError(t, server.Client.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
	waitUntilResumed(t, store)
	assertRoundTrip(t, store, newEntries("above the threshold", largeShape, 60))

	for substring, expected := range map[string]int{
		"\n": 5, "will pause": 1, "are paused": 2, "have resumed": 1, "has a maxmemory": 1, "set maxmemory": 3, `"threshold":"16 MiB"`: 4,
	} {
		if actual := log.countOccurrences(substring); actual != expected {
			t.Errorf("the log has %q %d times, expected %d", substring, actual, expected)
		}
	}
}

func TestSavesStartPausedAboveThreshold(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	assertNoError(t, server.Client.SetRange(t.Context(), "other", 9<<20, "x").Err())
	store, _ := openWithMemoryBudget(t, server.URL, server, 8<<20)
	assertPaused(t, store)

	server.Stop()
	waitUntilDown(t, store)
	assertDown(t, store)
	server.Start()
	waitUntilResumed(t, store)
}

func TestConcurrentWritersAllPause(t *testing.T) {
	t.Parallel()
	const writerCount, budgetBytes = 3, 24 << 20
	server := testenv.StartRedis(t)
	var writers sync.WaitGroup
	for i := range writerCount {
		store, _ := openWithMemoryBudget(t, server.URL, server, budgetBytes)
		writers.Go(func() { saveUntilPaused(t, store, fmt.Sprint("writer", i, "-")) })
	}
	writers.Wait()
	if usedBytes := getMemoryField(t, server, "used_memory"); usedBytes > writerCount*(budgetBytes+3<<20) {
		t.Errorf("used_memory is %d: a writer exceeded its headroom", usedBytes)
	}
}

func TestOneFullShardPausesSaves(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	store, log := openWithMemoryBudget(t, cluster.URL, cluster.Nodes[0], 48<<20)
	assertRoundTrip(t, store, newEntries("spread", smallShape, 60))

	assertNoError(t, cluster.Client.SetRange(t.Context(), "other", 17<<20, "x").Err())
	shard, err := cluster.Client.MasterForKey(t.Context(), "other")
	assertNoError(t, err)
	waitUntil(t, "saves to pause", store.AreSavesPaused)
	assertPaused(t, store)
	if log.countOccurrences(`"server":"`+shard.Options().Addr) == 0 || log.countOccurrences(`"threshold":"16 MiB"`) != 2 {
		t.Errorf("expected the shard's address and two 16 MiB thresholds in the log:\n%s", &log.content)
	}
	assertNoError(t, shard.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
	waitUntilResumed(t, store)
}

func TestSavesPauseOnPromotedReplicaWithoutMaxmemory(t *testing.T) {
	t.Parallel()
	sentinelSet := testenv.StartRedisSentinel(t)
	_, log := openWithMemoryBudget(t, sentinelSet.URL, sentinelSet.Master, 16<<20)
	if log.countOccurrences(`"threshold":"8.0 MiB"`) != 1 {
		t.Errorf("with one replica, expected one 8.0 MiB threshold in the log:\n%s", &log.content)
	}

	assertNoError(t, sentinelSet.Master.Client.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
	store, _ := openWithMemoryBudget(t, sentinelSet.URL, sentinelSet.Master, 16<<20)
	entries := newEntries("replicated", largeShape, 50)
	assertRoundTrip(t, store, entries)
	sentinelSet.Failover()
	waitUntil(t, "saves to pause", func() bool {
		return store.AreSavesPaused() && errors.Join(loadEntries(t, store, entries)...) == nil
	})
	assertPaused(t, store)
}

func TestSavesContinueWithoutINFO(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{"NOPERM": "user kvrelay on >pw ~* +@all -info", "ERR": "user kvrelay on >pw ~* +@all\nrename-command INFO STATS"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t, config)
			assertNoError(t, server.Client.ConfigResetStat(t.Context()).Err())
			var log logBuffer
			store := openStore(t, redis.WithHostFraction(redis.Options{URL: "redis://kvrelay:pw@" + server.Addr, Log: zerolog.New(&log)}, 1e-9))
			entries := newEntries("unchecked", largeShape, 50)
			for range 6 { // enough bytes to trigger three checks
				assertRoundTrip(t, store, entries)
			}
			assertNoError(t, store.Close())
			command := map[string]string{"NOPERM": "info", "ERR": "stats"}[name]
			stats, err := server.Client.Do(t.Context(), command, "errorstats").Text()
			if err != nil || !strings.Contains(stats, "errorstat_"+name+":count=1\r") {
				t.Errorf("actual %[2]q, %[3]v, expected one %[1]s reply", name, stats, err)
			}
			if log.countOccurrences("\n") != 1 || log.countOccurrences("grant +info") != 1 {
				t.Errorf("expected only the INFO warning in the log:\n%s", &log.content)
			}
		})
	}
}
