package chaos

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// runPromtoolTests runs the rule unit tests in testYAML, whose rule file alerts.yaml has the content rulesYAML.
func runPromtoolTests(t *testing.T, testYAML, rulesYAML string) {
	t.Helper()
	directory := t.TempDir()
	writeFile(t, filepath.Join(directory, "alerts.yaml"), rulesYAML)
	writeFile(t, filepath.Join(directory, "test.yaml"), testYAML)
	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "promtool"), "test", "rules", filepath.Join(directory, "test.yaml"))
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, output)
	}
}

var metricNamePattern = regexp.MustCompile(`\b(?:vllm:|kvrelay_)\w+`)

func TestChartAlertsPassRuleTestsAndSelectOwnJob(t *testing.T) {
	t.Parallel()
	rules := renderChart(t, "kvrelay", "--set", "monitoring.enabled=true,monitoring.job=k")["PrometheusRule/kvrelay"].Get("spec")
	runPromtoolTests(t, readRepositoryFile(t, "deploy/prometheus/alerts_test.yaml"), rules.Raw)
	for _, expression := range rules.Get("groups.#.rules.#.expr|@flatten").Array() {
		assertEqual(t, "selectors with the job in "+expression.Str, strings.Count(expression.Str, `{job="k"`), len(metricNamePattern.FindAllString(expression.Str, -1)))
	}
}

// cmd/kvrelay's tests check the kvrelay_ series of deploy/ against running processes.
func TestChartQueriesOnlySeriesThatVLLMExports(t *testing.T) {
	t.Parallel()
	recordedMetrics := readRepositoryFile(t, "engine/httpworker/vllm/testdata/metrics.http")
	objects := renderChart(t, "kvrelay", "--values", vllmValues, "--values", autoscaledValues)
	for _, key := range []string{"ScaledObject/prefill", "ScaledObject/decode", "PrometheusRule/kvrelay"} {
		names := regexp.MustCompile(`vllm:\w+`).FindAllString(objects[key].Raw, -1)
		if len(names) == 0 {
			t.Errorf("%s has no vLLM series", key)
		}
		for _, name := range names {
			if !strings.Contains(recordedMetrics, "\n"+name+"{") {
				t.Errorf("%s references %s, which vLLM does not export", key, name)
			}
		}
	}
}

// formatTargetLabels returns the labels that the ServiceMonitor of objects gives to a pod of component.
func formatTargetLabels(t *testing.T, objects kubernetesObjects, component string) (labels string) {
	t.Helper()
	template := objects["Deployment/"+component].Get("spec.template")
	monitor, metricsService := objects["ServiceMonitor/kvrelay"].Get("spec"), objects["Service/metrics"]
	assertEqual(t, "ServiceMonitor selector", monitor.Get("selector.matchLabels").Raw, metricsService.Get("metadata.labels").Raw)
	assertEqual(t, "Service selector", metricsService.Get("spec.selector").Raw, template.Get("metadata.labels.{app}").Raw)
	for _, port := range template.Get("spec.containers.0.ports.#.name").Array() {
		servicePort := metricsService.Get(`spec.ports.#(targetPort=="` + port.Str + `").name`).Str
		for _, relabeling := range monitor.Get(`endpoints.#(port=="` + servicePort + `").relabelings`).Array() {
			value := relabeling.Get("replacement").Str
			if podLabel, isPodLabel := strings.CutPrefix(relabeling.Get("sourceLabels.0").Str, "__meta_kubernetes_pod_label_"); isPodLabel {
				value = template.Get("metadata.labels." + podLabel).Str
			}
			labels += fmt.Sprintf("%s=%q,", relabeling.Get("targetLabel").Str, value)
		}
	}
	return labels
}

func TestAutoscalingQueriesComputeTotalDemandOfOwnPool(t *testing.T) {
	t.Parallel()
	// Each engine's series for running sequences, waiting sequences, and KV usage with its value for a full cache.
	for engine, metrics := range map[string]struct {
		running, waiting, kvUsage string
		fullKVUsage               float64
	}{
		"native": {"kvrelay_requests_running", "kvrelay_requests_waiting", "kvrelay_kv_pages_in_use", 2048},
		"vllm":   {"vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", 1},
	} {
		objects := renderChart(t, "kvrelay", "--values", autoscaledValues, "--set", "engine="+engine)
		var series []jsonObject
		addSeries := func(name, labels string, value float64) {
			series = append(series, jsonObject{"series": name + "{" + labels + "}", "values": fmt.Sprintf("%vx8", value)})
		}
		addWorker := func(labels string, running, waiting, kvUsage float64) {
			labels += fmt.Sprintf(`instance="%d"`, len(series))
			addSeries(metrics.running, labels, running)
			addSeries(metrics.waiting, labels, waiting)
			addSeries(metrics.kvUsage, labels, kvUsage*metrics.fullKVUsage)
			addSeries("kvrelay_kv_pages", labels, metrics.fullKVUsage)
		}
		addWorker(formatTargetLabels(t, objects, "prefill"), 2, 5, 0.25)
		addWorker(formatTargetLabels(t, objects, "decode"), 30, 1, 0.75)
		addWorker(formatTargetLabels(t, objects, "decode"), 20, 0, 0.5)
		addWorker(`job="serving/other",component="decode",`, 1000, 1000, 1)
		seriesWithoutGateways := series
		for labels, queueLength := range map[string]float64{`instance="a",model="chat"`: 100, `instance="b",model="chat"`: 200, `instance="a",model="other"`: 1000} {
			addSeries("kvrelay_queue_sequences", formatTargetLabels(t, objects, "gateway")+labels, queueLength)
		}

		buildTest := func(inputSeries []jsonObject, pool, trigger string, expected ...float64) jsonObject {
			var samples []jsonObject
			for _, value := range expected {
				samples = append(samples, jsonObject{"labels": "{}", "value": value})
			}
			query := findTrigger(objects, pool, trigger).Get("metadata.query").Str
			return jsonObject{"interval": "15s", "input_series": inputSeries, "promql_expr_test": []jsonObject{{"expr": query, "eval_time": "2m", "exp_samples": samples}}}
		}
		runPromtoolTests(t, string(jsonObject{"tests": []jsonObject{
			buildTest(series, "prefill", "sequences", 7),
			buildTest(series, "prefill", "kv-usage", 0.25),
			buildTest(series, "decode", "sequences", 351),
			buildTest(series, "decode", "kv-usage", 1.25),
			buildTest(seriesWithoutGateways, "decode", "sequences", 51),
			buildTest(nil, "decode", "sequences"), // A result of 0 would scale the pool down.
		}}.encode()), "")
	}
}

func findTrigger(objects kubernetesObjects, pool, name string) gjson.Result {
	return objects["ScaledObject/"+pool].Get(`spec.triggers.#(name=="` + name + `")`)
}
