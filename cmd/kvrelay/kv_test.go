package main

import (
	"context"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	goredis "github.com/redis/go-redis/v9"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// writeBlocks writes blockCount blocks of 1 KiB, and returns their keys.
func writeBlocks(t *testing.T, client goredis.UniversalClient, namespace kvstore.Namespace, blockCount int) (keys []string) {
	t.Helper()
	shape := kvstore.Shape{Layers: 1, Heads: 3, Tokens: 16, HeadSize: 5, DType: kvstore.BF16}
	key := kvstore.Key{Namespace: namespace}
	for range blockCount {
		key.Hash = key.Hash.ComputeNext(nil)
		value := make([]byte, shape.Size())
		shape.WriteHeader(key, value)
		if err := client.Set(t.Context(), key.String(), value, 0).Err(); err != nil {
			t.Fatal(err)
		}
		keys = append(keys, key.String())
	}
	return keys
}

// assertKVCommand runs a kv command with input as stdin. It checks the exit status,
// and that stdout followed by stderr matches pattern.
func assertKVCommand(t *testing.T, url, args, input string, expectedStatus int, pattern string) {
	t.Helper()
	stdin, err := os.Open(writeTempFile(t, input))
	if err != nil {
		t.Fatal(err)
	}
	defer stdin.Close()
	defer func(original *os.File) { os.Stdin = original }(os.Stdin)
	os.Stdin = stdin
	actualStatus, stdout, stderr := runInProcess(t.Context(), append(strings.Fields("kv "+args), "--store", url)...)
	if actualStatus != expectedStatus || !regexp.MustCompile(pattern).MatchString(stdout+stderr) || strings.Contains(stdout+stderr, "s3cret") {
		t.Errorf("kv %s: actual status %d, expected %d and output matching %#q:\n%s%s", args, actualStatus, expectedStatus, pattern, stdout, stderr)
	}
}

func TestKVCommands(t *testing.T) {
	t.Run("standalone", func(t *testing.T) {
		server := testenv.StartRedis(t)
		runKVCommandTests(t, server.URL, server.Client)
	})
	t.Run("cluster", func(t *testing.T) {
		cluster := testenv.StartRedisCluster(t)
		runKVCommandTests(t, cluster.URL, cluster.Client)
	})
}

func runKVCommandTests(t *testing.T, url string, client goredis.UniversalClient) {
	ctx := t.Context()
	writeBlocks(t, client, kvstore.Namespace{0xaa}, 10)
	keys := writeBlocks(t, client, kvstore.Namespace{0xbb}, 30)
	client.Set(ctx, "kvrelay:other", "kept", 0)

	assertKVCommand(t, url, "stats", "", 0, `^NAMESPACE.*\nbb0{30} +30 +30 KiB\naa0{30} +10 +10 KiB\ntotal +40 +40 KiB\n\nSERVER.*\n(127.* none +noeviction\n)+\n.*set maxmemory`)
	assertKVCommand(t, url, "verify", "", 0, `^40 good, 0 bad, 0 deleted\n$`)

	client.SetRange(ctx, keys[7], 500, "x")
	assertKVCommand(t, url, "verify", "", 1, `^bad "`+keys[7]+`": checksum mismatch.*\n39 good, 1 bad, 0 deleted\nkvrelay: .* holds 1 bad block: .*--delete-bad\n$`)
	client.Set(ctx, "kvrelay:kv:\x1b[2J", "x", 0)
	assertKVCommand(t, url, "stats", "", 0, `\nother +1 +1 B\n`)
	assertKVCommand(t, url, "verify --delete-bad", "", 0, `(?s)bad "kvrelay:kv:\\x1b\[2J".*39 good, 2 bad, 2 deleted\n$`)
	assertKVCommand(t, url, "verify", "", 0, `^39 good, 0 bad`)

	for _, reply := range []string{"", "\n", "n\n", "yes please not\n"} {
		assertKVCommand(t, url, "purge", reply, 1, `(?s)\[y/N\].*nothing was deleted.*--yes`)
	}
	assertKVCommand(t, url, "purge", "Y\r\n", 0, `^deleted 39 blocks\n`)
	writeBlocks(t, client, kvstore.Namespace{0xaa}, 1)
	assertKVCommand(t, url, "purge --yes", "", 0, `^deleted 1 block\n$`)
	assertKVCommand(t, url, "stats", "", 0, `^NAMESPACE.*\ntotal +0 +0 B\n`)
	if client.Get(ctx, "kvrelay:other").Val() != "kept" {
		t.Error("purge deleted a key that is not a block")
	}
}

func TestKVCommandsReportUnusableStore(t *testing.T) {
	server := testenv.StartRedis(t, "maxmemory 64mb", "maxmemory-policy allkeys-lru", "user reader on >s3cret ~* +@read")
	readOnlyURL := "redis://reader:s3cret@" + server.Addr
	server.Client.Set(t.Context(), writeBlocks(t, server.Client, kvstore.Namespace{}, 1)[0], "", 0)

	assertKVCommand(t, server.URL, "stats", "", 0, `64 MiB +allkeys-lru\n$`)
	assertKVCommand(t, readOnlyURL, "stats", "", 0, `total +1 +0 B\n$`)
	assertKVCommand(t, readOnlyURL, "verify --delete-bad", "", 1, `stopped at 0 good, 1 bad, 0 deleted: NOPERM`)
	assertKVCommand(t, readOnlyURL, "purge --yes", "", 1, `stopped after 0 blocks: NOPERM`)
	assertKVCommand(t, "memory", "stats", "", 1, `^kvrelay: .*give --store a Redis URL.*\n$`)
	assertKVCommand(t, "redis://:s3cret/@"+server.Addr, "stats", "", 1, `^kvrelay: .*percent-encode.*\n$`)
	server.Stop()
	assertKVCommand(t, readOnlyURL, "purge", "", 1, `^kvrelay: .* is down .*connection refused.*\n$`)
}

func TestConfirmationPromptIsCancellable(t *testing.T) {
	reader, writer := io.Pipe()
	defer writer.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := readConfirmation(ctx, reader, io.Discard); !errors.Is(err, context.Canceled) {
		t.Errorf("actual error %v, expected context.Canceled", err)
	}
}
