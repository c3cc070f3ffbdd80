package main

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	gocmp "github.com/google/go-cmp/cmp"
	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// The golden files in testdata list the names that operators and clients depend
// on. Removing or changing a line is a breaking change and needs an upgrade step.

// assertGolden compares the set of lines with testdata/<name>.golden, or rewrites that file under -update.
func assertGolden(t *testing.T, name string, lines []string) {
	t.Helper()
	path := filepath.Join("testdata", name+".golden")
	actual := strings.Join(slices.Compact(slices.Sorted(slices.Values(lines))), "\n") + "\n"
	if *shouldUpdate {
		writeFile(t, path, actual)
	}
	expected := strings.ReplaceAll(readFileText(t, path), "\r\n", "\n")
	if diff := gocmp.Diff(expected, actual); diff != "" {
		t.Errorf("%s differs (-expected +actual); if that is intended, run this test with -update:\n%s", path, diff)
	}
}

// Without a name tag, kong derives the flag, its config key and its variable from the Go field name.
func TestEveryFlagAndCommandHasNameTag(t *testing.T) {
	command, err := parseArgs(&cli{}, []string{"version"})
	if err != nil {
		t.Fatal(err)
	}
	_ = kong.Visit(command.Model, func(node kong.Visitable, next kong.Next) error {
		switch node := node.(type) {
		case *kong.Flag:
			if node.Name != "help" && node.Tag.Name == "" {
				t.Errorf("the flag --%s has no name tag", node.Name)
			}
		case *kong.Node:
			if node.Type == kong.CommandNode && node.Tag.Name == "" {
				t.Errorf("the command %q has no name tag", node.Path())
			}
		}
		return next(nil)
	})
}

func TestGoldenFlags(t *testing.T) {
	binary := testenv.BuildBinary(t)
	runBinary := func(environment []string, args ...string) (string, error) {
		process := exec.CommandContext(t.Context(), binary, args...)
		process.Env = append(os.Environ(), environment...)
		output, err := process.CombinedOutput()
		return string(output), err
	}
	readHelp := func(command string) string {
		help, err := runBinary(nil, append(strings.Fields(command), "--help")...)
		if err != nil {
			t.Fatalf("%s --help: %v\n%s", command, err, help)
		}
		return help
	}

	// --help shows a flag's default after "=", or else a placeholder.
	flagPattern := regexp.MustCompile(`(?m)^(?:  -\w, | {2,6})--([a-z-]+)(=\S+)?`)
	commandPattern := regexp.MustCompile(`(?m)^  ([a-z]+(?: [a-z]+)?)  +[A-Z]`)
	var lines []string
	flagNames := []string{"models", "tenants"} // hidden from --help
	for _, command := range commandPattern.FindAllStringSubmatch(readHelp(""), -1) {
		for _, match := range flagPattern.FindAllStringSubmatch(readHelp(command[1]), -1) {
			lines = append(lines, fmt.Sprintf("flag %s %s", command[1], strings.TrimSpace(match[0])))
			flagNames = append(flagNames, match[1])
		}
	}

	// The version command accepts every command's keys, and logs a variable that no command reads.
	for _, name := range slices.Compact(slices.Sorted(slices.Values(flagNames))) {
		if _, err := runBinary(nil, "version", "--config", writeTempFile(t, name+":")); err == nil {
			lines = append(lines, "key "+name)
		}
		variable := "KVRELAY_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		if output, err := runBinary([]string{variable + "="}, "version"); err == nil && !strings.Contains(output, variable) {
			lines = append(lines, "variable "+variable)
		}
	}
	assertGolden(t, "flags", lines)
}

// listMetrics returns the type of each kvrelay metric, and each series without its
// value. A histogram is represented by its _count series.
func listMetrics(t *testing.T, process *testenv.Process) []string {
	t.Helper()
	lines := regexp.MustCompile(`(?m)^(# TYPE kvrelay_.*|kvrelay_\w+(\{.*\})?)`).FindAllString(fetchMetrics(t, process), -1)
	return slices.DeleteFunc(lines, regexp.MustCompile(`^\w+_(bucket|sum)\b`).MatchString)
}

func TestGoldenMetrics(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 1, 1)
	serve := startTinyServe(t, "--served-model-name", "m")
	for _, process := range []*testenv.Process{cluster.gateway, serve} {
		postCompletion(t, process, "", buildLongRequest(4, 0)).assertStatus(t, http.StatusOK)
	}
	assertGolden(t, "metrics_serve", listMetrics(t, serve))
	assertGolden(t, "metrics_gateway_native", listMetrics(t, cluster.gateway))
	assertGolden(t, "metrics_worker", listMetrics(t, cluster.workers["decode-0"]))

	// The gateway registers its vLLM metrics with the pool, so no vLLM server has to run.
	unusedAddress := fmt.Sprint("127.0.0.1:", testenv.FindFreePort(t))
	vllmGateway := testenv.StartKvrelay(t, "gateway", "--engine", "vllm", "--model", testenv.CreateTinyModel(t, "llama"),
		"--served-model-name", "m", "--worker", unusedAddress, "--store", cluster.redis.URL)
	vllmGateway.WaitForLog("kvrelay is serving")
	vllmGateway.WaitUntil("the worker's series", func() bool { return strings.Contains(fetchMetrics(t, vllmGateway), "kvrelay_worker_load{") })
	assertGolden(t, "metrics_gateway_vllm", listMetrics(t, vllmGateway))
}

// listFields returns "<prefix> <name> <JSON type>" for each member of object.
func listFields(prefix string, object gjson.Result) (lines []string) {
	for name, value := range object.ForEach {
		lines = append(lines, fmt.Sprintf("%s %s %s", prefix, name.Str, value.Type))
	}
	return lines
}

func TestGoldenLogFieldsAndSpanAttributes(t *testing.T) {
	t.Parallel()
	collector := startFakeCollector(t)
	cluster := startCluster(t, 1, 1, "--otlp-endpoint", collector.url, "--drain-pause", "0s",
		"--api-key", "limited", "--requests-per-minute", "1", "--config", writeTempFile(t, "tenants: [{name: team, api-key: unlimited, requests-per-minute: 0}]"))
	gateway := cluster.gateway
	traceLabels := map[string]string{} // by trace id
	sendTraced := func(label, key string, expectedStatus int) {
		traceID := fmt.Sprintf("%032x", len(traceLabels)+1)
		traceLabels[traceID] = label
		postCompletion(t, gateway, key, buildLongRequest(4, 0), "Traceparent", "00-"+traceID+"-00f067aa0ba902b7-01").assertStatus(t, expectedStatus)
	}
	sendTraced("ok", "limited", http.StatusOK)
	sendTraced("rate_limited", "limited", http.StatusTooManyRequests)
	for role, worker := range map[string]string{"prefill": "prefill-0", "decode": "decode-0"} {
		cluster.workers[worker].Kill()
		cluster.waitForHealthyWorkers(role, 0)
	}
	sendTraced("unavailable", "unlimited", http.StatusServiceUnavailable)
	gateway.Signal("TERM") // The gateway exports its remaining spans before it exits.
	gateway.Wait()

	var logFields, spanAttributes []string
	for line := range strings.Lines(gateway.ReadLog()) {
		if label, ok := traceLabels[gjson.Get(line, "trace_id").Str]; ok {
			logFields = append(logFields, listFields(label, gjson.Parse(line))...)
		}
	}
	collector.mu.Lock()
	defer collector.mu.Unlock()
	for _, span := range collector.spans {
		label := cmp.Or(traceLabels[hex.EncodeToString(span.GetTraceId())], "unknown")
		for _, attribute := range span.GetAttributes() {
			value := attribute.GetValue().ProtoReflect()
			valueType := value.WhichOneof(value.Descriptor().Oneofs().Get(0)).Name()
			spanAttributes = append(spanAttributes, fmt.Sprintf("%s %q %s %s", label, span.GetName(), attribute.GetKey(), valueType))
		}
	}
	assertGolden(t, "log_fields", logFields)
	assertGolden(t, "span_attributes", spanAttributes)
}

func TestGoldenRelayMetadata(t *testing.T) {
	t.Parallel()
	serve := startTinyServe(t)
	prompt := strings.Repeat("A relay passes the baton. ", 8)
	var lines []string
	for path, body := range map[string]jsonObject{
		"/v1/completions":      {"prompt": prompt, "max_tokens": 4, "ignore_eos": true},
		"/v1/chat/completions": {"messages": []jsonObject{{"role": "user", "content": prompt}}, "max_tokens": 4, "ignore_eos": true},
		"/v1/responses":        {"input": prompt, "max_output_tokens": 16, "temperature": 0},
	} {
		for _, isStream := range []bool{false, true} {
			_, events := postJSON(t, serve, path, body.withRandomCacheSalt().withFields(jsonObject{"stream": isStream}))
			for _, location := range []string{"kvrelay", "response.kvrelay"} {
				for _, event := range events.Array() {
					lines = append(lines, listFields(fmt.Sprintf("%s stream=%t %s", path, isStream, location), event.Get(location))...)
				}
			}
		}
	}
	assertGolden(t, "relay_metadata", lines)
}
