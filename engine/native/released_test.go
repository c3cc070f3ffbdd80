package native

import (
	"encoding/json/v2"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"
)

// A releasedFixture is a request that release 1bf6bb3 computed with an empty store,
// with its output and the blocks that it saved. testdata/released/record.go wrote
// each as NAME.json, and the values of Keys, concatenated, as NAME.blocks.
// Never record them again with later code: users' stores hold such blocks.
type releasedFixture struct {
	Architecture string              `json:"Architecture"`
	Quantization kernel.Quantization `json:"Quantization"`
	BlockSize    int                 `json:"BlockSize"`
	Tenant       string              `json:"Tenant"`
	CacheSalt    string              `json:"CacheSalt"`
	Prompt       []int32             `json:"Prompt"`
	Seed         uint64              `json:"Seed"`
	Temperature  float32             `json:"Temperature"`
	Namespace    string              `json:"Namespace"`
	Keys         []string            `json:"Keys"`
	TokenIDs     []int32             `json:"TokenIDs"`
	LogprobBits  []uint32            `json:"LogprobBits"`
}

func TestReleasedBlocksAreLoadedAndProduceReleasedOutput(t *testing.T) {
	const fixtureCount, blockCount = 7, 2
	paths, err := filepath.Glob("testdata/released/*.json")
	if err != nil || len(paths) != fixtureCount {
		t.Fatalf("found %d fixtures, expected %d (error: %v)", len(paths), fixtureCount, err)
	}
	for _, path := range paths {
		path = strings.TrimSuffix(path, ".json")
		t.Run(filepath.Base(path), func(t *testing.T) {
			fixture, store := readReleasedFixture(t, path)
			runner := loadRunner(t, testenv.CreateTinyModel(t, fixture.Architecture), fixture.Quantization)
			if actual := ComputeNamespace(runner.GetInfo(), fixture.BlockSize).String(); actual != fixture.Namespace {
				t.Errorf("the namespace is %s, expected %s", actual, fixture.Namespace)
			}
			testEngine, err := New(runner, Config{
				ContextLen: 256, CacheTokens: 256, BlockSize: fixture.BlockSize, MaxBatchTokens: 256, MaxSeqs: 1, Store: store,
			})
			if err != nil {
				t.Fatal(err)
			}
			defer testEngine.Close()

			actual := runRequest(t.Context(), testEngine, engine.Request{
				Prompt: fixture.Prompt, MaxLen: len(fixture.Prompt) + len(fixture.TokenIDs),
				RootHash: kvstore.ComputeRootHash(fixture.Tenant, fixture.CacheSalt),
				Seed:     fixture.Seed, Sampling: engine.Sampling{Temperature: fixture.Temperature}, Logprobs: true,
			})
			if actual.err != nil {
				t.Fatal(actual.err)
			}
			if expected := (engine.Counters{CachedTokens: blockCount * fixture.BlockSize, BlocksLoaded: blockCount}); actual.Counters != expected {
				t.Errorf("the counters are %+v, expected %+v", actual.Counters, expected)
			}
			if !slices.Equal(actual.getTokenIDs(), fixture.TokenIDs) {
				t.Errorf("the token ids are %v, expected %v", actual.getTokenIDs(), fixture.TokenIDs)
			}
			var logprobBits []uint32
			for _, token := range actual.tokens {
				logprobBits = append(logprobBits, math.Float32bits(token.Logprob))
			}
			if !slices.Equal(logprobBits, fixture.LogprobBits) {
				t.Errorf("the logprob bits are %x, expected %x", logprobBits, fixture.LogprobBits)
			}
		})
	}
}

// readReleasedFixture returns the fixture in path+".json", and a store with the blocks in path+".blocks".
func readReleasedFixture(t *testing.T, path string) (releasedFixture, kvstore.Store) {
	t.Helper()
	data, err := os.ReadFile(path + ".json")
	if err != nil {
		t.Fatal(err)
	}
	var fixture releasedFixture
	if err := json.Unmarshal(data, &fixture, json.RejectUnknownMembers(true)); err != nil {
		t.Fatal(err)
	}
	values, err := os.ReadFile(path + ".blocks")
	if err != nil {
		t.Fatal(err)
	}
	store, valueSize := kvstore.NewMemory(1<<20), len(values)/len(fixture.Keys)
	for i, name := range fixture.Keys {
		key, err := kvstore.ParseKey(name)
		if err != nil {
			t.Fatal(err)
		}
		if err := store.Put(t.Context(), []kvstore.Entry{{Key: key, Value: values[i*valueSize:][:valueSize]}}); err != nil {
			t.Fatal(err)
		}
	}
	return fixture, store
}
