// Command record wrote the fixtures in this directory with the engine of release
// 1bf6bb3. It must not run on later code, which is what the fixtures check.
//
// Copy it into the root of a checkout of that commit, and run it there:
//
//	go run record.go OUTPUT_DIRECTORY
//
// For Go 1.27, the checkout's go-json-experiment imports were replaced by
// encoding/json/v2 and encoding/json/jsontext, and its go.mod and go.sum updated.
package main

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/model"
	"kvrelay/kvstore"
)

// unnamedTenant is the tenant name that 1bf6bb3 gives the API key "released-key".
const unnamedTenant = "key-fb4e5fd3f2143a94"

type fixture struct {
	Architecture      string
	Quantization      kernel.Quantization
	BlockSize         int
	Tenant, CacheSalt string

	Prompt      []int32
	Seed        uint64
	Temperature float32

	Namespace   string
	Keys        []string
	TokenIDs    []int32
	LogprobBits []uint32
}

// recordingStore appends each saved block to keys and values.
type recordingStore struct {
	kvstore.Store
	keys   []string
	values []byte
}

func (s *recordingStore) Put(ctx context.Context, entries []kvstore.Entry) error {
	for _, entry := range entries {
		s.keys, s.values = append(s.keys, entry.Key.String()), append(s.values, entry.Value...)
	}
	return s.Store.Put(ctx, entries)
}

func main() {
	for i, f := range []fixture{
		{Architecture: "llama", Quantization: kernel.None, BlockSize: 16},
		{Architecture: "llama", Quantization: kernel.Int8, BlockSize: 16, Tenant: "acme", CacheSalt: "sél"},
		{Architecture: "qwen2", Quantization: kernel.None, BlockSize: 16, Tenant: unnamedTenant},
		{Architecture: "qwen2", Quantization: kernel.Int8, BlockSize: 16},
		{Architecture: "qwen2", Quantization: kernel.None, BlockSize: 32},
		{Architecture: "qwen3", Quantization: kernel.None, BlockSize: 16, Tenant: "acme", CacheSalt: "sél"},
		{Architecture: "qwen3", Quantization: kernel.Int8, BlockSize: 16, Tenant: unnamedTenant},
	} {
		f.Seed, f.Temperature = uint64(100+i), 0.8
		for position := range 2*f.BlockSize + 5 {
			f.Prompt = append(f.Prompt, int32((37*position+11*i)%256))
		}
		if err := recordFixture(context.Background(), f, os.Args[1]); err != nil {
			log.Fatal(err)
		}
	}
}

// recordFixture computes 8 tokens after f.Prompt with an empty store, and writes NAME.json and NAME.blocks.
func recordFixture(ctx context.Context, f fixture, outputDirectory string) error {
	m, err := model.Load(ctx, "internal/testenv/testdata/models/"+f.Architecture, 1, f.Quantization)
	if err != nil {
		return err
	}
	defer m.Close()
	runner := model.NewRunner(m, kernel.Available()[0], 1)
	defer runner.Close()
	store := &recordingStore{Store: kvstore.NewMemory(1 << 20)}
	e, err := native.New(runner, native.Config{
		Limits: native.Limits{ContextLen: 256, CacheTokens: 256, BlockSize: f.BlockSize, MaxBatchTokens: 256, MaxSeqs: 1},
		Store:  store,
	})
	if err != nil {
		return err
	}
	for event, err := range e.Continue(ctx, engine.Request{
		Prompt: f.Prompt, MaxLen: len(f.Prompt) + 8, Root: kvstore.Root(f.Tenant, f.CacheSalt),
		Seed: f.Seed, Sampling: engine.Sampling{Temperature: f.Temperature}, Logprobs: true,
	}) {
		if err != nil {
			return err
		}
		if event.Kind == engine.Sampled {
			f.TokenIDs, f.LogprobBits = append(f.TokenIDs, event.Token.ID), append(f.LogprobBits, math.Float32bits(event.Token.Logprob))
		}
	}
	e.Close() // waits for pending saves
	f.Namespace, f.Keys = e.Fingerprint().Namespace, store.keys

	data, err := json.Marshal(f)
	if err != nil {
		return err
	}
	path := filepath.Join(outputDirectory, fmt.Sprintf("%s-%s-%d", f.Architecture, f.Quantization, f.BlockSize))
	if err := os.WriteFile(path+".json", append(data, '\n'), 0o644); err != nil {
		return err
	}
	return os.WriteFile(path+".blocks", store.values, 0o644)
}
