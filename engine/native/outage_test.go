package native

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"kvrelay/engine"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"
)

// A redisFixture is a prefill engine and a decode engine that share a real Redis.
type redisFixture struct {
	*modelFixture
	store                       *redis.Store
	prefillEngine, decodeEngine *Engine
	promptCount                 int
}

func newRedisFixture(t *testing.T, url string) *redisFixture {
	store, err := redis.Open(t.Context(), redis.Options{URL: url})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close() })
	fixture := newModelFixture(t)
	fixture.Store = store
	return &redisFixture{modelFixture: fixture, store: store, prefillEngine: fixture.startEngine(), decodeEngine: fixture.startEngine()}
}

const promptBlockCount = 20

// prefillNewRequest runs the prefill stage of a request with a new prompt, and returns the request
// for its decode stage.
func (f *redisFixture) prefillNewRequest() engine.Request {
	f.promptCount++
	return f.runPrefillStage(f.prefillEngine, buildRequest(generateTokens(f.promptCount, promptBlockCount*testBlockSize+3), 4))
}

// runHandoff runs both stages of a new request, asserts its output, and returns the number of
// blocks that the decode engine loaded.
func (f *redisFixture) runHandoff() int {
	return f.runAndAssert(f.decodeEngine, f.prefillNewRequest()).BlocksLoaded
}

func (f *redisFixture) waitUntilRecovered() {
	waitUntil(f.t, "a handoff loads every block", func() bool { return f.store.IsUp() && f.runHandoff() == promptBlockCount })
}

func TestOutputIsUnchangedWhenRedisIsDownAtStartOrRestartsEmpty(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	server.Stop()
	fixture := newRedisFixture(t, server.URL)
	if fixture.runHandoff() != 0 {
		t.Error("blocks were loaded while Redis was down")
	}
	server.Start()
	fixture.waitUntilRecovered()

	req := fixture.prefillNewRequest()
	server.Stop()
	assertCounters(t, fixture.runAndAssert(fixture.decodeEngine, req).Counters, engine.Counters{TokensRecomputed: promptBlockCount * testBlockSize})
	server.Start()
	fixture.waitUntilRecovered()
}

func TestHandoffSavesCachedPrefixAgainAfterRedisFlush(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	fixture := newRedisFixture(t, server.URL)
	req := fixture.prefillNewRequest()
	server.Client.FlushAll(t.Context())

	req.Generated = nil
	assertCounters(t, fixture.runAndAssert(fixture.decodeEngine, fixture.runPrefillStage(fixture.prefillEngine, req)).Counters, engine.Counters{BlocksLoaded: promptBlockCount})
}

func TestOutputIsUnchangedWhenRedisTimesOutOrTruncatesReply(t *testing.T) {
	t.Parallel()
	for name, faultCase := range map[string]struct {
		injectFault   func(*testenv.FaultProxy)
		shouldTimeOut bool
	}{
		"dropped replies": {(*testenv.FaultProxy).DropReplies, true},
		"slow":            {func(proxy *testenv.FaultProxy) { proxy.LimitRate(40 << 10) }, true},
		"truncated reply": {func(proxy *testenv.FaultProxy) { proxy.DisconnectAfter(50 << 10) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := testenv.StartRedis(t).StartProxy()
			fixture := newRedisFixture(t, proxy.URL)
			req := fixture.prefillNewRequest()
			faultCase.injectFault(proxy)

			var output stageOutput
			// After the load has timed out, store calls fail immediately, so later requests do not wait. The
			// store retries a slow server after 1 s, possibly before generation ends, so the lookup runs at
			// the first event.
			lookupOnce := sync.OnceValue(func() error { _, err := fixture.store.Lookup(t.Context(), fixture.computeKeys(req.Prompt)); return err })
			for event, err := range fixture.decodeEngine.Continue(t.Context(), req) {
				output.addEvent(*event)
				output.err, _ = err, lookupOnce()
			}
			if faultCase.shouldTimeOut && !errors.Is(lookupOnce(), kvstore.ErrDown) {
				t.Errorf("after a timeout, a lookup returned %v, expected ErrDown", lookupOnce())
			}
			if fixture.assertMatchesReference(req, output).TokensRecomputed == 0 {
				t.Errorf("the fault was not triggered: %+v", output.Counters)
			}
			fixture.runHandoff()
			proxy.ClearFault()
			fixture.waitUntilRecovered()
		})
	}
}

func TestOutputIsUnchangedWhenRedisIsFullOrEvicts(t *testing.T) {
	t.Parallel()
	for policy, infoField := range map[string][2]string{"noeviction": {"Errorstats", "errorstat_OOM"}, "allkeys-lru": {"Stats", "evicted_keys"}} {
		server := testenv.StartRedis(t, "maxmemory 3mb", "maxmemory-policy "+policy)
		fixture := newRedisFixture(t, server.URL)
		var reqs []engine.Request
		for range 10 {
			reqs = append(reqs, fixture.prefillNewRequest())
		}

		counters := fixture.runAllAndAssert(fixture.decodeEngine, reqs...)

		infoValue := server.Client.InfoMap(t.Context()).Item(infoField[0], infoField[1])
		if infoValue == "" || infoValue == "0" || counters.TokensRecomputed == 0 || !fixture.store.IsUp() {
			t.Errorf("%s: %s is %q, the store's error %v, and %+v", policy, infoField[1], infoValue, fixture.store.Err(), counters)
		}
	}
}

func TestOutputIsUnchangedByRedisFailover(t *testing.T) {
	if testing.Short() {
		t.Skip("a failover takes seconds")
	}
	t.Parallel()
	for name, startRedis := range map[string]func(testing.TB) (string, func()){
		"sentinel": func(tb testing.TB) (string, func()) {
			sentinel := testenv.StartRedisSentinel(tb)
			return sentinel.URL, sentinel.Failover
		},
		"cluster": func(tb testing.TB) (string, func()) {
			cluster := testenv.StartRedisCluster(tb)
			return cluster.URL, cluster.Failover
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, failOver := startRedis(t)
			fixture := newRedisFixture(t, url)
			fixture.waitUntilRecovered()
			firstRequest, secondRequest := fixture.prefillNewRequest(), fixture.prefillNewRequest()

			failOver()

			fixture.runAndAssert(fixture.decodeEngine, firstRequest)
			fixture.waitUntilRecovered()
			assertCounters(t, fixture.runAndAssert(fixture.decodeEngine, secondRequest).Counters, engine.Counters{BlocksLoaded: promptBlockCount})
		})
	}
}

// A slowStore delays every Get and Put by delay, until recoveryTime.
type slowStore struct {
	kvstore.Store
	delay        time.Duration
	recoveryTime time.Time
}

func (s slowStore) waitForDelay(ctx context.Context) {
	select {
	case <-time.After(min(s.delay, time.Until(s.recoveryTime))):
	case <-ctx.Done():
	}
}

func (s slowStore) Get(ctx context.Context, entries []kvstore.Entry) []error {
	s.waitForDelay(ctx)
	return s.Store.Get(ctx, entries)
}

func (s slowStore) Put(ctx context.Context, entries []kvstore.Entry) error {
	s.waitForDelay(ctx)
	return s.Store.Put(ctx, entries)
}

func TestLoadsFromSlowStoreAreSkippedDuringBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fixture := newModelFixture(t)
		prefillEngine := fixture.startEngine()
		fixture.Store = slowStore{fixture.Store, 2 * slowLoadThreshold, time.Now().Add(loadBackoff)}
		decodeEngine, promptCount := fixture.startEngine(), 0
		runAndDetectLoad := func() bool {
			promptCount++
			decodeEngine.loop.transferWorker.slowStoreDetector.recordCompute(1, time.Millisecond) // a forward pass takes no time on synctest's fake clock
			return fixture.runAndAssert(decodeEngine, fixture.runPrefillStage(prefillEngine, buildRequest(generateTokens(promptCount, 2*testBlockSize+1), 2))).BlocksLoaded > 0
		}

		if isFirstLoaded, isSecondLoaded, isThirdLoaded := runAndDetectLoad(), runAndDetectLoad(), runAndDetectLoad(); !isFirstLoaded || !isSecondLoaded || isThirdLoaded {
			t.Errorf("loads: %v, %v, %v; expected only the third to be skipped", isFirstLoaded, isSecondLoaded, isThirdLoaded)
		}
		if skippedCount := testutil.ToFloat64(decodeEngine.loop.transferWorker.metrics.blocksSkipped); skippedCount != 2 {
			t.Errorf("%v blocks were counted as skipped", skippedCount)
		}
		time.Sleep(loadBackoff)
		if isFirstLoaded, isSecondLoaded := runAndDetectLoad(), runAndDetectLoad(); !isFirstLoaded || !isSecondLoaded {
			t.Error("a store that has recovered is not used")
		}
	})
}

func TestSlowStoreDropsSavesAndDelaysHandoffByOneTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fixture := newModelFixture(t)
		fixture.MaxBatchTokens, fixture.Store = testBlockSize, slowStore{fixture.Store, time.Hour, time.Now().Add(time.Hour)}
		testEngine, start := fixture.startEngine(), time.Now()

		fixture.runPrefillStage(testEngine, buildRequest(generateTokens(1, 20*testBlockSize), 2))
		fixture.waitUntilIdle(testEngine)

		worker := testEngine.loop.transferWorker
		if elapsed, droppedCount := time.Since(start), testutil.ToFloat64(worker.metrics.blocksDropped); elapsed > worker.getTransferTimeout(20)+time.Second || droppedCount < 20 {
			t.Errorf("%v blocks were dropped, in %v", droppedCount, elapsed)
		}
	})
}
