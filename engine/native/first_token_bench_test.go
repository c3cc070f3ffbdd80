package native_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore/redis"
)

// BenchmarkFirstToken measures the time to the first token of a new prompt: on an engine that computes
// it, then on one that loads it from Redis into pages that it has used, and then on a new engine.
func BenchmarkFirstToken(b *testing.B) {
	const promptLen, blockSize = 1024, 16
	fixture, redisURL := newGrammarFixture(b, testenv.DownloadDefaultModel(b)), testenv.StartRedis(b).URL
	startEngine := func(cacheTokens int) *native.Engine {
		store, err := redis.Open(b.Context(), redis.Options{URL: redisURL})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _ = store.Close() })
		cfg := native.Config{ContextLen: promptLen + blockSize, CacheTokens: cacheTokens, BlockSize: blockSize, MaxBatchTokens: 512, MaxSeqs: 1, Store: store}
		worker, err := native.New(fixture.runner, cfg)
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(worker.Close)
		return worker
	}
	measureFirstToken := func(worker *native.Engine, prompt []int32, expectedLoadCount int) (elapsed time.Duration) {
		start, loadCount := time.Now(), 0
		// With PauseAt, the stream ends only when the blocks are saved.
		for event, err := range worker.Continue(b.Context(), engine.Request{Prompt: prompt, MaxLen: promptLen + 2, PauseAt: promptLen + 1}) {
			if err != nil {
				b.Fatal(err)
			}
			if loadCount += event.Counters.BlocksLoaded; event.Kind == engine.EventToken {
				elapsed = time.Since(start)
			}
		}
		if loadCount != expectedLoadCount {
			b.Fatalf("loaded %d blocks, expected %d", loadCount, expectedLoadCount)
		}
		return elapsed
	}

	rng, coldWorker, usedWorker := rand.New(rand.NewPCG(1, 2)), startEngine(promptLen+blockSize), startEngine(promptLen+blockSize)
	measurePrompt := func() (cold, used, started time.Duration) {
		prompt := make([]int32, promptLen)
		for i := range prompt {
			prompt[i] = rng.Int32N(int32(fixture.runner.VocabSize))
		}
		const defaultCacheTokens, blockCount = 32768, promptLen / blockSize
		return measureFirstToken(coldWorker, prompt, 0), measureFirstToken(usedWorker, prompt, blockCount),
			measureFirstToken(startEngine(defaultCacheTokens), prompt, blockCount)
	}
	measurePrompt() // touches the pages of coldWorker and usedWorker
	var coldSum, usedSum, startedSum time.Duration
	for b.Loop() {
		cold, used, started := measurePrompt()
		coldSum, usedSum, startedSum = coldSum+cold, usedSum+used, startedSum+started
	}
	for unit, sum := range map[string]time.Duration{"cold-ms": coldSum, "redis-ms": usedSum, "redis-new-engine-ms": startedSum} {
		b.ReportMetric(1000*sum.Seconds()/float64(b.N), unit)
	}
}
