package api

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/engine/queue"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/quota"
	"kvrelay/internal/telemetry"

	"github.com/prometheus/client_golang/prometheus"
)

// installQueue gives the model a queue of maxSize with one slot.
func (f *fixture) installQueue(maxSize queue.Size) *queue.Queue {
	modelQueue := queue.New(queue.Config{MaxSize: maxSize, HasMultipleTenants: f.HasMultipleTenants})
	modelQueue.SetCapacity(queue.Capacity{SlotCount: 1, PrefillWorkerCount: 1})
	f.updateModel(func(model *inference.Model) { model.Queue = modelQueue })
	return modelQueue
}

func (f *fixture) postWithKey(key string) *response {
	f.t.Helper()
	return f.post(completionsPath, `{"prompt":"a"}`, "Authorization", "Bearer "+key)
}

// startCancellableRequest posts body in the background, and returns a function that disconnects its client.
func (f *fixture) startCancellableRequest(body string) func() {
	ctx, cancel := context.WithCancel(f.t.Context())
	go func() {
		if resp, err := f.client.Do(f.newRequest(http.MethodPost, completionsPath, body).WithContext(ctx)); err == nil {
			_, _ = io.Copy(io.Discard, resp.Body)
			resp.Body.Close()
		}
	}()
	synctest.Wait()
	return func() {
		cancel()
		synctest.Wait()
	}
}

func (r *response) getRateLimitHeaders(kind string) string {
	return r.header.Get("x-ratelimit-limit-"+kind) + " " + r.header.Get("x-ratelimit-remaining-"+kind) + " " + r.header.Get("x-ratelimit-reset-"+kind)
}

func TestKeysOfOneTenantShareCacheAndLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tenant := httpio.Tenant{Name: "team", Keys: []string{"red", "blue"}, Limits: quota.Limits{RequestsPerMinute: 2}}
		server := newFixtureWithConfig(t, Config{Keys: []string{"own", "red"}, Tenants: []httpio.Tenant{tenant}}, fake.EmitTokens())
		assertEqual(t, "headers", server.postWithKey("red").assertOK().getRateLimitHeaders("requests"), "2 1 30s")
		rootHash := server.engine.GetLastRequest().RootHash
		assertEqual(t, "headers", server.postWithKey("blue").assertOK().getRateLimitHeaders("requests"), "2 0 1m0s")
		assertEqual(t, "root hash of the second key", server.engine.GetLastRequest().RootHash, rootHash)

		time.Sleep(500 * time.Millisecond)
		resp := server.postWithKey("red").assertError(429, "rate_limit_exceeded", "2 requests per minute", "30s").assertField("error.type", "requests")
		assertEqual(t, "headers", jsonArray{resp.header.Get("Retry-After"), resp.getRateLimitHeaders("requests")}, jsonArray{"30", "2 0 59.5s"})
		assertEqual(t, "headers with no limit", server.postWithKey("own").assertOK().getRateLimitHeaders("requests"), "  ")
		assertEqual(t, "another tenant shares the root hash", server.engine.GetLastRequest().RootHash == rootHash, false)

		// Replacing the keys preserves the tenant's root hash and its rate-limit state.
		tenant.Keys = []string{"green"}
		server.SetKeys(nil, quota.Limits{}, []httpio.Tenant{tenant})
		server.postWithKey("red").assertError(401, "invalid_api_key")
		server.postWithKey("green").assertError(429, "rate_limit_exceeded")
		time.Sleep(30 * time.Second)
		server.postWithKey("green").assertOK()
		assertEqual(t, "root hash of the new key, and HasMultipleTenants", jsonArray{server.engine.GetLastRequest().RootHash, server.HasMultipleTenants()}, jsonArray{rootHash, false})
	})
}

func TestTokenLimitChargesReportedUsage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixtureWithConfig(t, Config{Limits: quota.Limits{TokensPerMinute: 60}}, fake.EmitText("123456789"))
		resp := server.post(completionsPath, `{"prompt":[[1,2,3],[4,5]],"n":2}`).assertOK().assertField("usage.total_tokens", 45)
		assertEqual(t, "headers after charging the prompts", resp.getRateLimitHeaders("tokens"), "60 55 5s")

		buildBody := func(tokenCount int) string { return `{"prompt":` + toJSON(make([]int, tokenCount)) + `}` }
		resp = server.post(completionsPath, buildBody(20)).assertError(429, "rate_limit_exceeded", "60 tokens").assertField("error.type", "tokens")
		assertEqual(t, "headers after charging the completions", jsonArray{resp.getRateLimitHeaders("tokens"), resp.header.Get("Retry-After")}, jsonArray{"60 15 45s", "5"})
		resp = server.post(completionsPath, buildBody(61)).assertError(429, "rate_limit_exceeded", "too large", "61 tokens")
		assertEqual(t, "x-should-retry", resp.header.Get("x-should-retry"), "false")

		server.updateModel(func(model *inference.Model) {
			model.Engine = &fake.Engine{TB: t, Script: fake.ReturnError(engine.ErrNoWorker)}
		})
		for range 3 {
			server.post(completionsPath, buildBody(15)).assertError(503, "no_worker") // No tokens are charged.
		}
	})
}

func TestConcurrencySlotIsReleasedBeforeLastWrite(t *testing.T) {
	runOnEachEndpoint(t, func(t *testing.T, path string, buildBody func(string) string) {
		synctest.Test(t, func(t *testing.T) {
			gate := make(chan struct{})
			server := newFixtureWithConfig(t, Config{Limits: quota.Limits{Concurrent: 1}}, fake.WaitForGate(gate, fake.EmitText("a")))
			stream := server.postRaw(path, buildBody(`"stream":true`))
			synctest.Wait()
			resp := server.post(path, buildBody("")).assertError(429, "rate_limit_exceeded", "1 requests in progress")
			assertEqual(t, "Retry-After", resp.header.Get("Retry-After"), "1")

			close(gate)
			for received, buffer := "", make([]byte, 1); !strings.HasSuffix(received, `"kvrelay"`); received += string(buffer) {
				must(stream.Read(buffer)) // The server is blocked in this write.
			}
			server.post(path, buildBody("")).assertOK()
		})
	})
}

func (f *fixture) postRaw(path, body string) io.Reader {
	conn := f.openConnection()
	if err := f.newRequest(http.MethodPost, path, body).Write(conn); err != nil {
		f.t.Fatal(err)
	}
	return conn
}

func TestQueueCountsChoicesAndPromptLists(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixtureWithConfig(t, Config{Limits: quota.Limits{RequestsPerMinute: 4}}, fake.BlockUntilCancelled())
		modelQueue := server.installQueue(queue.Size{Sequences: 10, Tokens: 30})
		defer server.startCancellableRequest(`{"prompt":[1]}`)()
		disconnect := server.startCancellableRequest(`{"prompt":[[1,2,3],[4,5]],"n":4}`)
		assertEqual(t, "waiting size", modelQueue.Stats().Waiting, queue.Size{Sequences: 8, Tokens: 20})

		startTime := time.Now()
		for _, body := range []string{`{"prompt":[1],"n":3}`, `{"prompt":[[1],[2],[3]],"stream":true}`, `{"prompt":[1,2,3,4,5,6],"n":2}`} {
			assertEqual(t, "Retry-After", server.post(completionsPath, body).assertError(503, "overloaded").header.Get("Retry-After"), "1")
		}
		assertEqual(t, "latency of the rejections", time.Since(startTime), 0)
		defer server.startCancellableRequest(`{"prompt":[1,2,3,4,5],"n":2}`)()
		assertEqual(t, "waiting size", modelQueue.Stats().Waiting, queue.Size{Sequences: 10, Tokens: 30})

		disconnect()
		assertEqual(t, "waiting size after a disconnect", modelQueue.Stats().Waiting, queue.Size{Sequences: 2, Tokens: 10})
		defer server.startCancellableRequest(`{"prompt":[1]}`)() // The queue rejections did not count toward RequestsPerMinute.
		server.post(completionsPath, `{"prompt":[1]}`).assertError(429, "rate_limit_exceeded")
		assertEqual(t, "waiting size after a 429", modelQueue.Stats().Waiting, queue.Size{Sequences: 3, Tokens: 11})
	})
}

func TestAdmittedRequestIsNotRejectedByFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{})
		server := newFixture(t, fake.EmitEvents(fake.WaitForGate(gate, fake.EmitTokens()), fake.NewTokenEvent("a")))
		server.installQueue(queue.Size{Sequences: 4})
		largeResponse := server.postAsync(completionsPath, `{"prompt":["a","b"],"n":50,"stream":true}`)
		synctest.Wait()
		server.post(completionsPath, `{"prompt":"a"}`).assertError(503, "overloaded")
		close(gate)
		assertEqual(t, "finished choices", strings.Count((<-largeResponse).assertOK().body, `"finish_reason":"stop"`), 100)
	})
}

// gatherSeries returns each counter's value, and each histogram's count and sum, by name and labels.
func gatherSeries(registry *prometheus.Registry) map[string]float64 {
	values := map[string]float64{}
	for _, family := range must(registry.Gather()) {
		for _, metric := range family.GetMetric() {
			nameParts := []string{strings.TrimPrefix(family.GetName(), "kvrelay_")}
			for _, label := range metric.GetLabel() {
				nameParts = append(nameParts, label.GetValue())
			}
			name := strings.Join(nameParts, " ")
			if histogram := metric.GetHistogram(); histogram != nil {
				values[name+" count"], values[name+" sum"] = float64(histogram.GetSampleCount()), histogram.GetSampleSum()
			} else {
				values[name] = metric.GetCounter().GetValue()
			}
		}
	}
	return values
}

func TestMetricsRecordOutcomesTokensAndLatencies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		delayScript := func(delay time.Duration, nextScript fake.Script) fake.Script {
			return func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
				time.Sleep(delay)
				nextScript(ctx, req, yield)
			}
		}
		registry := prometheus.NewRegistry()
		cachedEvent := engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{CachedTokens: 2}}
		server := newFixtureWithConfig(t, Config{Metrics: telemetry.NewMetrics(registry)}, delayScript(3*time.Second, fake.EmitEvents(delayScript(time.Second, fake.EmitTokens()), cachedEvent, fake.NewTokenEvent("a"))))
		initialSeries := gatherSeries(registry)

		server.post(completionsPath, `{"prompt":[1,2,3],"n":2,"model":"alias"}`).assertOK()
		server.post(completionsPath, `{"prompt":"a","model":"a client's text"}`).assertError(404, "model_not_found")
		server.post(completionsPath, `{"prompt":"a","max_tokens":9999}`).assertError(400, "context_length_exceeded")
		server.get("/v1/models").assertOK()
		for _, err := range []error{engine.ErrNoWorker, engine.ErrStopped, errors.New("injected failure")} {
			server.updateModel(func(model *inference.Model) { model.Engine = &fake.Engine{TB: t, Script: fake.ReturnError(err)} })
			server.post(chatPath, `{`+helloMessages+`}`)
		}
		server.engine.Script = fake.BlockUntilCancelled()
		server.installQueue(queue.Size{Sequences: 1})
		disconnect := server.startCancellableRequest(`{"prompt":"a","n":2}`)
		server.post(responsesPath, `{"input":"a"}`).assertError(503, "overloaded")
		disconnect()
		server.SetKeys(nil, quota.Limits{TokensPerMinute: 1}, nil)
		server.post(completionsPath, `{"prompt":[1,2]}`).assertError(429, "rate_limit_exceeded")

		synctest.Wait()
		actual := gatherSeries(registry)
		maps.DeleteFunc(actual, func(name string, _ float64) bool { return strings.HasPrefix(name, "tenant_") }) // created at a tenant's first request
		assertEqual(t, "series count compared with the initial count", len(actual), len(initialSeries))
		maps.DeleteFunc(actual, func(_ string, value float64) bool { return value == 0 })
		assertEqual(t, "series", actual, map[string]float64{
			"requests_total acme/tiny ok": 1, "requests_total  client_error": 1, "requests_total acme/tiny client_error": 1,
			"requests_total acme/tiny unavailable": 2, "requests_total acme/tiny error": 1, "requests_total acme/tiny cancelled": 1,
			"requests_total acme/tiny overloaded": 1, "requests_total acme/tiny rate_limited": 1, "queue_refused_total acme/tiny": 1,
			"tokens_total prompt acme/tiny": 3, "tokens_total cached acme/tiny": 2, "tokens_total completion acme/tiny": 4,
			"time_to_first_token_seconds acme/tiny count": 1, "time_to_first_token_seconds acme/tiny sum": 3,
			"token_gap_seconds acme/tiny count": 2, "token_gap_seconds acme/tiny sum": 2,
		})
	})
}
