package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// A doctorReport is the output of doctor --json.
type doctorReport struct {
	t *testing.T
	gjson.Result
}

// runDoctor addresses no gateway unless args do, and checks that no secret is printed.
func runDoctor(t *testing.T, expectedStatus int, args ...string) doctorReport {
	t.Helper()
	unusedAddress := fmt.Sprint("127.0.0.1:", testenv.FindFreePort(t))
	status, stdout, stderr := runInProcess(t.Context(), append([]string{"doctor", "--json", "--listen", unusedAddress}, args...)...)
	if status != expectedStatus || !gjson.Valid(stdout) || strings.Contains(stdout+stderr, "s3cret") {
		t.Fatalf("actual status %d, expected %d, with JSON and no secret:\n%s%s", status, expectedStatus, stdout, stderr)
	}
	return doctorReport{t, gjson.Parse(stdout)}
}

// requireFinding returns the first finding of check with status whose subject, observation or fix contains each of substrings.
func (r doctorReport) requireFinding(check, status string, substrings ...string) gjson.Result {
	r.t.Helper()
	for _, finding := range r.Get("findings").Array() {
		text := finding.Get("subject").Str + ": " + finding.Get("observed").Str + "; " + finding.Get("fix").Str
		if finding.Get("check").Str == check && finding.Get("status").Str == status && !slices.ContainsFunc(substrings, func(s string) bool { return !strings.Contains(text, s) }) {
			return finding
		}
	}
	r.t.Fatalf("no %s finding of %s contains %q:\n%s", status, check, substrings, r.Raw)
	return gjson.Result{}
}

func getAddress(url string) string { return url[strings.Index(url, "://")+len("://"):] }

func TestDoctorChecksNativeFleet(t *testing.T) {
	model, redis := testenv.CreateTinyModel(t, "llama"), testenv.StartRedis(t, "maxmemory 256mb", "maxmemory-policy volatile-lru")
	start := func(role string, args ...string) *testenv.Process {
		return startWorker(t, model, append([]string{"--role", role, "--store", redis.URL, "--worker-secret", "s3cret"}, args...)...)
	}
	prefill, decode := start("prefill"), start("decode")
	otherDatabase, otherBlockSize, quantized := start("decode", "--store", redis.URL+"/1"), start("decode", "--block-size", "32"), start("decode", "--quantize", "int8")
	for _, worker := range []*testenv.Process{prefill, decode, otherDatabase, otherBlockSize, quantized} {
		worker.WaitForReady()
	}
	certFile, keyFile := testenv.CreateCertificate(t)
	args := []string{
		"--model", model, "--prefill", prefill.URL, "--decode", decode.URL, "--store", redis.URL, "--worker-secret", "s3cret",
		"--admin-key", "s3cret-admin", "--tls-cert", certFile, "--tls-key", keyFile,
	}
	gateway := testenv.StartKvrelay(t, "gateway", args...)
	gateway.WaitUntil("both workers to be healthy", func() bool { return strings.Count(gateway.ReadLog(), "a worker is healthy") == 2 })
	args = append(args, "--listen", getAddress(gateway.URL), "--admin-listen", getAddress(gateway.AdminURL))

	t.Run("healthy", func(t *testing.T) {
		report := runDoctor(t, 0, args...)
		for _, check := range []string{"gateway", "gateway-view", "redis-maxmemory", "redis-policy", "redis-bandwidth", "fingerprint", "namespace"} {
			report.requireFinding(check, "ok")
		}
		report.requireFinding("hand-off", "ok", "32 of 32 blocks")
		config := gjson.Parse(readFileText(t, model, "config.json"))
		headSize := max(config.Get("head_dim").Int(), config.Get("hidden_size").Int()/config.Get("num_attention_heads").Int())
		expectedBytes := config.Get("num_hidden_layers").Int() * 2 * config.Get("num_key_value_heads").Int() * headSize * 2
		if actual := report.requireFinding("kv-capacity", "ok").Get("values.kv_bytes_per_token").Int(); actual != expectedBytes {
			t.Errorf("actual %d bytes per token, expected %d", actual, expectedBytes)
		}
		if keys := redis.Client.Keys(t.Context(), "kvrelay:kv:*").Val(); len(keys) > 0 {
			t.Errorf("doctor left the keys %q", keys)
		}
	})
	t.Run("workers differ", func(t *testing.T) {
		downAddress := fmt.Sprint("127.0.0.1:", testenv.FindFreePort(t))
		report := runDoctor(t, 1, append(args, "--decode", strings.Join([]string{otherDatabase.URL, otherBlockSize.URL, quantized.URL, downAddress}, ","))...)
		report.requireFinding("hand-off", "ok", getAddress(decode.URL))
		report.requireFinding("hand-off", "failed", getAddress(otherDatabase.URL), "0 of 2 blocks", "give the decode worker this --store")
		report.requireFinding("namespace", "failed", getAddress(otherBlockSize.URL)+": ", "block size is 32", "--block-size")
		report.requireFinding("fingerprint", "failed", getAddress(quantized.URL)+": ", `quantization ("int8`)
		report.requireFinding("worker", "failed", downAddress, "down")
		report.requireFinding("gateway-view", "warning", downAddress, "does not have this worker")
	})
	t.Run("wrong settings", func(t *testing.T) {
		otherCertFile, _ := testenv.CreateCertificate(t)
		report := runDoctor(t, 1, append(args, "--worker-secret", "s3cret-2", "--tls-cert", otherCertFile)...)
		report.requireFinding("worker", "failed", "401", "set the same --worker-secret")
		report.requireFinding("gateway", "warning", "certificate is not the one")
		runDoctor(t, 0, append(args, "--store", redis.URL+"/2")...).requireFinding("hand-off", "warning", "not from --store")
	})
	t.Run("Redis rejects writes", func(t *testing.T) {
		redis.Client.ConfigSet(t.Context(), "min-replicas-to-write", "1")
		report := runDoctor(t, 1, args...)
		report.requireFinding("redis-writes", "failed", "NOREPLICAS", "min-replicas-to-write 0")
		report.requireFinding("hand-off", "failed", "accepts its writes")
	})
}

func TestDoctorChecksRedisSettings(t *testing.T) {
	const limit, policy = "maxmemory 256mb", "maxmemory-policy volatile-lru"
	for name, test := range map[string]struct {
		config          []string
		credentials     string
		expectedStatus  int
		expectedFinding []string // the arguments of requireFinding
	}{
		"no limit":         {[]string{policy}, "", 1, []string{"redis-maxmemory", "failed", "CONFIG SET maxmemory "}},
		"no eviction":      {[]string{limit}, "", 1, []string{"redis-policy", "failed", "noeviction", "CONFIG SET maxmemory-policy volatile-lru", "--maxmemory-policy volatile-lru"}},
		"evicts responses": {[]string{limit, "maxmemory-policy allkeys-lru"}, "", 0, []string{"redis-policy", "warning", "stored responses"}},
		"full":             {[]string{"maxmemory 1"}, "", 1, []string{"redis-writes", "failed", "OOM"}},
		"replica":          {[]string{limit, policy, fmt.Sprint("replicaof 127.0.0.1 ", testenv.FindFreePort(t))}, "", 1, []string{"redis-writes", "failed", "READONLY", "master's address"}},
		"no CONFIG":        {[]string{limit, policy, `rename-command CONFIG ""`}, "", 0, []string{"redis-policy", "ok", "volatile-lru"}},
		"no INFO":          {[]string{"user a on >s3cret ~* +@all -info"}, "a:s3cret@", 0, []string{"redis-bandwidth", "skipped", "could evict"}},
		"gateway's ACL":    {[]string{limit, policy, "user a on >s3cret ~kvrelay:kv:probe +strlen +info"}, "a:s3cret@", 0, []string{"redis-writes", "skipped", "workers' credentials"}},
		"wrong password":   {[]string{"user a on >other ~* +@all"}, "a:s3cret@", 1, []string{"redis", "failed", "rejected the username or password"}},
	} {
		t.Run(name, func(t *testing.T) {
			report := runDoctor(t, test.expectedStatus, "--store", "redis://"+test.credentials+testenv.StartRedis(t, test.config...).Addr)
			report.requireFinding(test.expectedFinding[0], test.expectedFinding[1], test.expectedFinding[2:]...)
		})
	}
}

func TestDoctorWithOnlyStoreSkipsGateway(t *testing.T) {
	redis := testenv.StartRedis(t, "maxmemory 256mb", "maxmemory-policy volatile-lru")
	_, stdout, _ := runInProcess(t.Context(), "doctor", "--json", "--store", redis.URL)
	report := doctorReport{t, gjson.Parse(stdout)}
	report.requireFinding("gateway", "skipped", "only Redis")
	if actual := report.Get("status").Str; actual != "ok" {
		t.Errorf("actual status %q, expected ok:\n%s", actual, stdout)
	}
}

func TestDoctorSuggestsEngineForServerThatIsNoNativeWorker(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	report := runDoctor(t, 1, "--model", testenv.CreateTinyModel(t, "llama"), "--decode", server.URL)
	report.requireFinding("worker", "failed", "HTTP 404", "--engine vllm")
	report.requireFinding("hand-off", "skipped", "no worker is in service")
}

func TestDoctorEvictsNothingFromNearlyFullRedis(t *testing.T) {
	redis := testenv.StartRedis(t, "maxmemory 32mb", "maxmemory-policy allkeys-lru")
	for i := range 112 {
		redis.Client.Set(t.Context(), fmt.Sprint("other:", i), make([]byte, 250<<10), 0)
	}
	runDoctor(t, 0, "--store", redis.URL).requireFinding("redis-bandwidth", "skipped", "evict no key")
	redis.Client.ConfigSet(t.Context(), "maxmemory", "55mb") // barely enough for the probe
	runDoctor(t, 0, "--store", redis.URL).requireFinding("redis-bandwidth", "ok")
	if actual := redis.Client.DBSize(t.Context()).Val(); actual != 112 {
		t.Errorf("actual %d keys, expected 112", actual)
	}
}

func TestDoctorChecksEveryMaster(t *testing.T) {
	t.Parallel()
	cluster, sentinel := testenv.StartRedisCluster(t, "maxmemory 256mb", "maxmemory-policy volatile-lru"), testenv.StartRedisSentinel(t)
	cluster.Nodes[2].Client.ConfigSet(t.Context(), "maxmemory-policy", "noeviction")
	report := runDoctor(t, 1, "--store", cluster.URL, "--response-store", sentinel.URL)
	report.requireFinding("redis-policy", "ok", cluster.Nodes[1].Addr)
	report.requireFinding("redis-policy", "failed", cluster.Nodes[2].Addr)
	report.requireFinding("redis-bandwidth", "ok")
	report.requireFinding("redis-policy", "ok", testenv.SentinelName, "noeviction")
}

func TestDoctorReportsUnresponsiveServers(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	redis.Suspend()
	healthyServer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"data":[{"id":"other"}]}`) }))
	defer healthyServer.Close()
	report := runDoctor(t, 1, "--store", redis.URL, "--check-timeout", "2s", "--engine", "openai", "--model", "m", "--worker", healthyServer.URL, "--worker", redis.Addr)
	report.requireFinding("redis", "failed", "check that Redis is running")
	report.requireFinding("worker", "failed", redis.Addr, "down")
	report.requireFinding("worker-settings", "warning", getAddress(healthyServer.URL), "--worker-model")
}
