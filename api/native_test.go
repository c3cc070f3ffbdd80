package api

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"kvrelay/engine"
	"kvrelay/engine/native"
	weights "kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/testenv"
	"kvrelay/kvstore"

	"github.com/tidwall/gjson"
)

// A blockingStore blocks each Get until release is closed or its context ends.
type blockingStore struct {
	kvstore.Store
	release chan struct{}
}

func (s blockingStore) Get(ctx context.Context, entries []kvstore.Entry) []error {
	select {
	case <-s.release:
	case <-ctx.Done():
	}
	return s.Store.Get(ctx, entries)
}

func TestDisconnectDuringBlockLoadReleasesPages(t *testing.T) {
	for _, stream := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			pool := weights.NewThreadPool(1)
			defer pool.Close()
			runner := weights.NewRunner(must(weights.Load(t.Context(), testenv.CreateTinyModel(t, "qwen2"), 1, kernel.None)), must(kernel.SelectSet("auto")), pool)
			server, store := newFixture(t, nil), blockingStore{kvstore.NewMemory(1 << 20), make(chan struct{})}
			newEngine := func() *native.Engine {
				limits := native.Limits{ContextLen: fake.ContextLen, CacheTokens: 2 * fake.ContextLen, BlockSize: 16, MaxBatchTokens: 64, MaxSeqs: 1}
				nativeEngine := must(native.New(runner, native.Config{Limits: limits, Store: store}))
				server.SetModels(fake.NewModel(nativeEngine))
				return nativeEngine
			}
			getUsedResources := func(nativeEngine *native.Engine) engine.Status {
				synctest.Wait()
				status := nativeEngine.Status()
				return engine.Status{Running: status.Running + status.Waiting, PagesInUse: status.PagesInUse}
			}
			body := `{"seed":1,"prompt":` + buildJSONArray("7", 4*16+1) + `}`
			savingEngine := newEngine()
			expected := server.post(completionsPath, body).assertOK().getField("choices")
			savingEngine.Close()

			loadingEngine := newEngine()
			defer loadingEngine.Close()
			cancelledBody := strings.Replace(body, "{", fmt.Sprintf(`{"stream":%t,`, stream), 1)
			conn := server.postRawWithLength(cancelledBody, len(cancelledBody))
			go func() { _, _ = io.Copy(io.Discard, conn) }()
			assertEqual(t, "resources during the load", getUsedResources(loadingEngine), engine.Status{Running: 1, PagesInUse: 5})
			conn.Close()
			assertEqual(t, "sequences after the disconnect", getUsedResources(loadingEngine).Running, 0)

			close(store.release)
			assertEqual(t, "resources after the load", getUsedResources(loadingEngine), engine.Status{})
			server.post(completionsPath, body).assertOK().assertField("choices", expected)
		})
	}
}

func TestSequencePausedForSlowClientContinuesWithTheSameBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const choiceCount = 32
		pool := weights.NewThreadPool(1)
		defer pool.Close()
		runner := weights.NewRunner(must(weights.Load(t.Context(), testenv.CreateTinyModel(t, "qwen2"), 1, kernel.None)), must(kernel.SelectSet("auto")), pool)
		nativeEngine := must(native.New(runner, native.Config{ContextLen: 320, CacheTokens: 1024, BlockSize: 16, MaxBatchTokens: 64, MaxSeqs: 2}))
		defer nativeEngine.Close()
		// The other choices only make the first one's share of the backlog small.
		server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
			if req.Choice == 0 {
				nativeEngine.Continue(ctx, req)(yield)
			} else {
				yield(&engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishLength}, nil)
			}
		})
		server.installLongContext(choiceCount, func(*inference.Model) {})
		body := fmt.Sprintf(`{"seed":1,"prompt":"a","n":%d,"max_tokens":300,"ignore_eos":true,"logprobs":20,"frequency_penalty":0.5,"stream":true}`, choiceCount)
		var expected, actual []string
		for line := range strings.Lines(server.post(completionsPath, body).assertOK().body) {
			if choice := gjson.Get(strings.TrimPrefix(line, "data: "), "choices.#(index==0)"); choice.Exists() {
				expected = append(expected, choice.Raw)
			}
		}

		readEvents := server.openUnreadResponse(body)
		synctest.Wait()
		assertEqual(t, "pages in use", nativeEngine.Status().PagesInUse, 0)
		for _, event := range readEvents() {
			if choice := event.Get("choices.#(index==0)"); choice.Exists() {
				actual = append(actual, choice.Raw)
			}
		}
		requests, _ := server.engine.GetRequests()
		assertEqual(t, "chunk count and sequences started", []int{len(actual), len(requests)}, []int{300, 2*choiceCount + 1})
		assertEqual(t, "chunks", actual, expected)
	})
}
