package redis_test

import (
	"errors"
	"testing"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"
)

// BenchmarkStore transfers the 64 blocks of a 1,024-token prompt of the default model.
func BenchmarkStore(b *testing.B) {
	b.Run("redis", func(b *testing.B) { benchmarkStore(b, openStore(b, redis.Options{URL: testenv.StartRedis(b).URL})) })
	b.Run("memory", func(b *testing.B) { benchmarkStore(b, kvstore.NewMemory(512<<20)) })
}

func benchmarkStore(b *testing.B, store kvstore.Store) {
	ctx, entries := b.Context(), newEntries("benchmark", largeShape, 64)
	keys, buffers := getKeys(entries), newReadBuffers(entries)
	assertRoundTrip(b, store, entries)
	runBenchmark := func(name string, byteCount int, operation func() error) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(byteCount))
			b.ReportAllocs()
			for b.Loop() {
				assertNoError(b, operation())
			}
		})
	}
	runBenchmark("Put", len(entries)*largeShape.Size(), func() error { return store.Put(ctx, entries) })
	runBenchmark("Get", len(entries)*largeShape.Size(), func() error { return errors.Join(store.Get(ctx, buffers)...) })
	runBenchmark("Lookup", 0, func() error {
		_, err := store.Lookup(ctx, keys)
		return err
	})
}
