package main

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"

	"kvrelay/internal/testenv"
)

// A fakeCollector receives OTLP over HTTP.
type fakeCollector struct {
	url       string
	mu        sync.Mutex
	rawBodies []byte
	spans     []*tracepb.Span
}

func startFakeCollector(t *testing.T) *fakeCollector {
	collector := &fakeCollector{}
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var traces tracepb.TracesData // has the same wire format as an export request
		body, _ := io.ReadAll(r.Body)
		if err := proto.Unmarshal(body, &traces); err != nil || r.URL.Path != "/v1/traces" {
			t.Errorf("the collector received an invalid export: error %v, path %s", err, r.URL.Path)
		}
		collector.mu.Lock()
		defer collector.mu.Unlock()
		collector.rawBodies = append(collector.rawBodies, body...)
		for _, resource := range traces.GetResourceSpans() {
			for _, scope := range resource.GetScopeSpans() {
				collector.spans = append(collector.spans, scope.GetSpans()...)
			}
		}
	}))
	t.Cleanup(server.Close)
	collector.url = server.URL
	return collector
}

// listSpans returns "parent > name" for each span of a trace. A parent that was not exported appears as its id.
func (c *fakeCollector) listSpans(traceID string) (spans []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, span := range c.spans {
		parent := hex.EncodeToString(span.GetParentSpanId())
		if i := slices.IndexFunc(c.spans, func(candidate *tracepb.Span) bool { return hex.EncodeToString(candidate.GetSpanId()) == parent }); i >= 0 {
			parent = c.spans[i].GetName()
		}
		if hex.EncodeToString(span.GetTraceId()) == traceID {
			spans = append(spans, parent+" > "+span.GetName())
		}
	}
	return spans
}

func TestTelemetryRecordsRequestsAndOmitsSecrets(t *testing.T) {
	t.Parallel()
	const traceID, callerSpanID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
	model, collector := testenv.CreateTinyModel(t, "llama"), startFakeCollector(t)
	redis := testenv.StartRedis(t, "user u on >s3cret-password ~* +@all")
	store := "redis://u:s3cret-password@" + redis.Addr
	prefill, decode := startWorker(t, model, "--store", store), startWorker(t, model, "--store", store)
	gateway := testenv.StartKvrelay(t, "gateway", "--model", model, "--served-model-name", "m", "--prefill", prefill.URL, "--decode", decode.URL,
		"--store", store, "--otlp-endpoint", collector.url+"/", "--log-level", "debug", "--drain-pause", "0s", "--api-key", "s3cret-own",
		"--requests-per-minute", "1", "--config", writeTempFile(t, "tenants: [{name: team, api-key: s3cret-key, requests-per-minute: 99}]"))
	gateway.WaitForMetric("kvrelay_workers_healthy", 2)
	gateway.WaitForReady()

	metricsDoc, _ := os.ReadFile("../../docs/metrics.md")
	documentedMetrics := regexp.MustCompile("(?m)^\\| `(kvrelay_\\w+)").FindAllStringSubmatch(string(metricsDoc), -1)
	initialMetrics := fetchMetrics(t, gateway)
	for _, match := range documentedMetrics {
		if !strings.Contains(initialMetrics, "# TYPE "+match[1]+" ") {
			t.Errorf("%s is not exported at startup", match[1])
		}
	}
	if len(documentedMetrics) < 8 {
		t.Errorf("docs/metrics.md lists only %v", documentedMetrics)
	}

	var observableOutput strings.Builder
	assertResponseStatus := func(key string, status int, body jsonObject, headers ...string) {
		t.Helper()
		if response := postCompletion(t, gateway, key, body, headers...).assertStatus(t, status); status != 200 {
			fmt.Fprintln(&observableOutput, response.header, response.body)
		}
	}
	body := jsonObject{"prompt": strings.Repeat("a s3cret prompt, ", 4), "max_tokens": 5, "ignore_eos": true, "user": "s3cret"}
	assertResponseStatus("s3cret-key", 200, body, "Traceparent", "00-"+traceID+"-"+callerSpanID+"-01", "Baggage", "a=s3cret")
	gateway.WaitForMetric(`kvrelay_handoffs_total{model="m",result="ok"}`, 1)
	assertResponseStatus("s3cret-typo", 401, body)
	assertResponseStatus("s3cret-key", 400, body.withFields(jsonObject{"n": "s3cret"}))
	assertResponseStatus("s3cret-key", 400, body.withFields(jsonObject{"max_tokens": 1e6}))
	assertResponseStatus("s3cret-own", 200, body)
	assertResponseStatus("s3cret-own", 429, body)
	limitKeys := redis.Client.Keys(t.Context(), "kvrelay:limit:*").Val()

	// If the store rejects writes, the request succeeds and its hand-off counts as empty.
	redis.Client.ACLSetUser(t.Context(), "u", "-set")
	assertResponseStatus("s3cret-key", 200, body.withRandomCacheSalt())
	gateway.WaitForMetric(`kvrelay_handoffs_total{model="m",result="empty"}`, 1)
	redis.Client.ACLSetUser(t.Context(), "u", "resetpass", ">other")
	redis.Client.ClientKillByFilter(t.Context(), "user", "u")
	gateway.WaitUntil("the authentication failure to be logged", func() bool {
		postCompletion(t, gateway, "s3cret-key", body)
		return strings.Contains(gateway.ReadLog(), "counted by this gateway alone")
	})
	fmt.Fprintln(&observableOutput, fetchMetrics(t, prefill), fetchMetrics(t, decode))
	prefill.Kill()
	decode.Kill()
	gateway.WaitForMetric("kvrelay_workers_healthy", 0)
	assertResponseStatus("s3cret-key", 503, body)
	fmt.Fprintln(&observableOutput, fetchMetrics(t, gateway))
	gateway.Signal("TERM") // The gateway exports its remaining spans before it exits.
	gateway.Wait()

	const requestSpanName = "POST /v1/completions"
	if actual, expected := collector.listSpans(traceID), []string{requestSpanName + " > prefill", requestSpanName + " > decode", callerSpanID + " > " + requestSpanName}; !slices.Equal(actual, expected) {
		t.Errorf("actual spans %q, expected %q", actual, expected)
	}
	line := regexp.MustCompile(".*" + traceID + ".*").FindString(gateway.ReadLog())
	if actual := gjson.Get(line, "[tenant,outcome,legs,prefill,decode,completion_tokens]").Raw; actual != `["team","ok",2,"prefill-0","decode-0",5]` ||
		gjson.Get(line, "blocks_loaded").Int() == 0 || !gjson.Get(line, "queue_ms").Exists() || !gjson.Get(line, "first_token_ms").Exists() {
		t.Errorf("unexpected request log line %s", line)
	}
	fmt.Fprintln(&observableOutput, gateway.ReadLog(), prefill.ReadLog(), decode.ReadLog(), string(collector.rawBodies))
	// The SHA-256 prefix of the key s3cret-own may appear only in Redis keys.
	fastHash := fmt.Sprintf("%.8x", sha256.Sum256([]byte("s3cret-own")))
	if !slices.Contains(limitKeys, "kvrelay:limit:{tenant:key-"+fastHash+"}:rates") || strings.Contains(observableOutput.String(), fastHash) {
		t.Errorf("expected %s in the Redis keys %q, and nowhere else", fastHash, limitKeys)
	}
	for _, leak := range regexp.MustCompile(".{0,100}s3cret.{0,20}").FindAllString(observableOutput.String()+fmt.Sprint(limitKeys), 5) {
		t.Errorf("a secret is in %q", leak)
	}
}
