package main

import (
	"net/http"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

func openStore(t *testing.T, args ...string) (*blockStore, error) {
	t.Helper()
	var flags struct{ storeFlags }
	if _, err := parseArgs(&flags, args); err != nil {
		return nil, err
	}
	store, err := flags.openStore(t.Context(), zerolog.Nop())
	if err == nil {
		t.Cleanup(func() { store.Close() })
	}
	return store, err
}

// assertStoresBlock writes one small value and looks up its size.
func assertStoresBlock(t *testing.T, store *blockStore) {
	t.Helper()
	if err := store.Put(t.Context(), []kvstore.Entry{{Value: []byte("block")}}); err != nil {
		t.Fatal(err)
	}
	if sizes, err := store.Lookup(t.Context(), []kvstore.Key{{}}); err != nil || sizes[0] != len("block") || !store.isUp() {
		t.Errorf("actual sizes %v, error %v, up %t", sizes, err, store.isUp())
	}
}

func TestStoreDefaultsToMemory(t *testing.T) {
	for flag, expected := range map[string]string{
		"--store-ttl=1m":       "memory (512 MiB)",
		"--store=Memory":       "memory (512 MiB)",
		"--store-size=1.5 gib": "memory (1.5 GiB)",
		"--store-size=2GB":     "memory (1.9 GiB)",
	} {
		store, err := openStore(t, flag)
		if err != nil || store.String() != expected {
			t.Fatalf("%s: actual %v, %v", flag, store, err)
		}
		assertStoresBlock(t, store)
	}
}

func TestRedisStoreAppliesPasswordFileAndTTL(t *testing.T) {
	server := testenv.StartRedis(t, "user kv on >s3cret ~* +@all")
	store, err := openStore(t, "--store=redis://kv@"+server.Addr+"/", "--store-password-file", writeTempFile(t, "s3cret\r\n"), "--store-ttl=100h")
	if err != nil || store.String() != server.URL {
		t.Fatalf("actual %v, %v", store, err)
	}
	assertStoresBlock(t, store)
	key := server.Client.RandomKey(t.Context()).Val()
	if ttl := server.Client.TTL(t.Context(), key).Val(); ttl.Round(time.Hour) != 100*time.Hour {
		t.Errorf("%q has the TTL %v", key, ttl)
	}
}

func TestMalformedStoreURLErrorOmitsPassword(t *testing.T) {
	for _, address := range []string{
		"", "redis", "localhost:6379", "user:s3cret@localhost", "redis:/:s3cret@localhost", "http://:s3cret@localhost",
		"redis://", "redis://:s3cret@localhost:port", "redis://:s3cret@localhost/db", "redis://user:s3cret/x@localhost",
		"redis://user:s3cret", "redis+sentinel://:s3cret@localhost",
	} {
		_, err := openStore(t, "--store", address)
		testenv.AssertError(t, err, "--store")
	}
}

func TestInvalidStoreSettingsAreRejected(t *testing.T) {
	for _, size := range []string{"512", "0", "-1GB", "1,5GB", "lots", "10EiB"} {
		_, err := openStore(t, "--store-size="+size)
		testenv.AssertError(t, err, "--store-size", "such as 512MiB")
	}
	nonRedisAddress := startFakeServer(t, http.NotFound).Listener.Addr().String()
	for flag, expected := range map[string]string{
		"--store-ttl=0s":                    "--store-ttl",
		"--store-ca=missing.pem":            "missing.pem",
		"--store-password-file=missing.txt": "missing.txt",
	} {
		_, err := openStore(t, "--store=rediss://"+nonRedisAddress, flag)
		testenv.AssertError(t, err, expected)
	}
}

func TestPausedSavesAreReportedAndPreserveOutput(t *testing.T) {
	t.Parallel()
	const pausedSeries = `kvrelay_store_saves_paused{reason="no_maxmemory"}`
	server := testenv.StartRedis(t)
	proxy := server.StartProxy()
	serve := testenv.StartKvrelay(t, "serve", "--model", testenv.CreateTinyModel(t, "llama"), "--served-model-name", "m", "--threads", "1", "--store", proxy.URL).WaitForReady()
	request := buildLongRequest(8, 1).withFields(jsonObject{"prompt": buildPrompt(200)})
	expected := streamCompletion(t, newSDKClient(serve), request)
	serve.WaitForMetric(pausedSeries, 0)

	proxy.SetHostMemory(1 << 20)
	serve.WaitForMetric(pausedSeries, 1)
	streamCompletion(t, newSDKClient(serve), request.withRandomCacheSalt()).assertEqual(t, expected)
	serve.WaitUntil("a dropped block", func() bool { return serve.ReadMetric("kvrelay_kv_blocks_dropped_total") > 0 })
	if serve.ReadMetric("kvrelay_store_up") != 1 {
		t.Error("kvrelay_store_up is 0 while saves are paused")
	}

	if err := server.Client.ConfigSet(t.Context(), "maxmemory", "1gb").Err(); err != nil {
		t.Fatal(err)
	}
	serve.WaitForMetric(pausedSeries, 0)
	savedCount := serve.ReadMetric("kvrelay_kv_blocks_saved_total")
	streamCompletion(t, newSDKClient(serve), request.withRandomCacheSalt()).assertEqual(t, expected)
	serve.WaitUntil("a saved block", func() bool { return serve.ReadMetric("kvrelay_kv_blocks_saved_total") > savedCount })
}
