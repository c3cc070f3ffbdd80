package chaos

import (
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// These paths are relative to repositoryRoot.
const (
	chartDirectory   = "deploy/helm/kvrelay"
	vllmValues       = chartDirectory + "/values-vllm.yaml"
	autoscaledValues = "internal/chaos/testdata/helm/autoscaled.yaml"
	customizedValues = "internal/chaos/testdata/helm/customized.yaml"
	openaiValues     = "internal/chaos/testdata/helm/openai.yaml"
)

func buildHelmArgs(release string, args ...string) []string {
	return append([]string{"template", release, chartDirectory, "--namespace", "serving", "--set", "image=kvrelay,vllm.image=kvrelay-vllm"}, args...)
}

func renderChart(t *testing.T, release string, args ...string) kubernetesObjects {
	t.Helper()
	return renderObjects(t, "helm", buildHelmArgs(release, args...)...)
}

func TestChartValueSets(t *testing.T) {
	t.Parallel()
	releases := map[string]kubernetesObjects{
		"kvrelay":    renderChart(t, "kvrelay"),
		"autoscaled": renderChart(t, "autoscaled", "--values", autoscaledValues),
		"customized": renderChart(t, "customized", "--values", customizedValues),
		"openai":     renderChart(t, "openai", "--values", openaiValues),
		"one-pool":   renderChart(t, "one-pool", "--set", "prefill.enabled=false,networkPolicy.enabled=false,podDisruptionBudget.enabled=false"),
		"vllm": renderChart(t, "vllm", "--values", vllmValues, "--values", autoscaledValues,
			"--set", "keda.authenticationRef.name=prometheus,keda.triggerMetadata.authModes=bearer"),
	}
	t.Run("schemas", func(t *testing.T) { assertObjectsMatchSchemas(t, slices.Collect(maps.Values(releases))) })
	for release, objects := range releases {
		t.Run(release, func(t *testing.T) {
			assertSelectorsMatchOwnPods(t, objects)
			for name, deployment := range objects.listKind("Deployment") {
				_, hasHPA := objects["HorizontalPodAutoscaler/"+name]
				_, hasScaledObject := objects["ScaledObject/"+name]
				assertEqual(t, name+" has replicas", deployment.Get("spec.replicas").Exists(), !hasHPA && !hasScaledObject)
				if pod := deployment.Get("spec.template.spec"); pod.Get("containers.0.name").Str == "kvrelay" {
					assertSettingsAreAccepted(t, parsePodService(t, objects, name, pod))
				}
			}
		})
	}
}

// assertSelectorsMatchOwnPods checks that objects which have a Deployment's name select its pods, and scale it.
func assertSelectorsMatchOwnPods(t *testing.T, objects kubernetesObjects) {
	t.Helper()
	for kind, path := range map[string]string{"Deployment": "spec.selector.matchLabels", "Service": "spec.selector", "PodDisruptionBudget": "spec.selector.matchLabels"} {
		for name, object := range objects.listKind(kind) {
			if object.Get("metadata.labels.role").Str != "metrics" { // formatTargetLabels checks that Service.
				assertEqual(t, kind+" "+name, object.Get(path).Raw, objects["Deployment/"+name].Get("spec.template.metadata.labels").Raw)
			}
		}
	}
	for _, kind := range []string{"HorizontalPodAutoscaler", "ScaledObject"} {
		for name, object := range objects.listKind(kind) {
			assertEqual(t, kind+" "+name, object.Get("spec.scaleTargetRef.name").Str, objects["Deployment/"+name].Get("metadata.name").Str)
		}
	}
}

// assertSettingsAreAccepted runs "kvrelay config check" with a container's arguments, variables and files.
func assertSettingsAreAccepted(t *testing.T, definition *service) {
	t.Helper()
	certFile, keyFile := testenv.CreateCertificate(t)
	rootDirectory := t.TempDir()
	for path, content := range definition.files {
		if source, isPEM := map[string]string{"ca.crt": certFile, "tls.crt": certFile, "tls.key": keyFile}[content]; isPEM {
			data, err := os.ReadFile(source)
			assertNoError(t, err)
			content = string(data)
		}
		writeFile(t, rootDirectory+path, content)
	}
	cmd := exec.CommandContext(t.Context(), testenv.BuildBinary(t), append([]string{"config", "check"}, definition.command[1:]...)...)
	for name, value := range definition.env {
		if strings.HasPrefix(value, "/") {
			value = rootDirectory + value
		}
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	// An unknown variable causes only a warning.
	if output, err := cmd.CombinedOutput(); err != nil || strings.Contains(string(output), "warn") {
		t.Errorf("%s: kvrelay config check %s: %v\n%s", definition.dnsNames[0], definition.command[1:], err, output)
	}
}

// parseSecondsFlag returns the value of flag in the arguments of pod, or 0 if it is absent.
func parseSecondsFlag(t *testing.T, pod gjson.Result, flag string) int64 {
	t.Helper()
	arg := pod.Get(`containers.0.args.#(%"` + flag + `=*")`)
	if !arg.Exists() {
		return 0
	}
	seconds, err := strconv.ParseInt(strings.TrimSuffix(strings.TrimPrefix(arg.Str, flag+"="), "s"), 10, 64)
	assertNoError(t, err)
	return seconds
}

func TestChartTimeoutsCoverLongestRequestAndModelLoad(t *testing.T) {
	t.Parallel()
	const requestSeconds, loadSeconds = 2000, 7001
	for _, engine := range []string{"native", "vllm"} {
		objects := renderChart(t, "kvrelay", "--set", "longestRequestSeconds=2000,modelLoadSeconds=7001,engine="+engine)
		for _, name := range []string{"gateway", "prefill", "decode"} {
			assertAtLeast := func(field string, actual, expected int64) {
				if actual < expected {
					t.Errorf("%s %s: actual %s %d s, expected at least %d s", engine, name, field, actual, expected)
				}
			}
			spec := objects["Deployment/"+name].Get("spec")
			pod := spec.Get("template.spec")
			drainSeconds := parseSecondsFlag(t, pod, "--drain-timeout") + parseSecondsFlag(t, pod, "--shutdown-timeout")
			graceSeconds := pod.Get("terminationGracePeriodSeconds").Int()
			// A request can arrive at the end of the pause. After the timeout, kvrelay has 1 s for error events and 2 s for its log.
			assertAtLeast("drain timeout", drainSeconds, parseSecondsFlag(t, pod, "--drain-pause")+requestSeconds)
			assertAtLeast("grace period", graceSeconds, pod.Get("containers.0.lifecycle.preStop.exec.command.1").Int()+drainSeconds+3)
			assertAtLeast("progress deadline", spec.Get("progressDeadlineSeconds").Int(), graceSeconds+loadSeconds+spec.Get("minReadySeconds").Int())
			if container := pod.Get("containers.0"); container.Get("name").Str == "vllm" {
				assertAtLeast("startup probe", container.Get("startupProbe.periodSeconds").Int()*container.Get("startupProbe.failureThreshold").Int(), loadSeconds)
				assertAtLeast("engine timeout", container.Get(`env.#(name=="VLLM_ENGINE_READY_TIMEOUT_S").value`).Int(), loadSeconds)
			}
		}
	}
}

func TestChartRestartsOnlyPodsThatReadChangedValue(t *testing.T) {
	t.Parallel()
	before := renderChart(t, "kvrelay").listKind("Deployment")
	for setting, expected := range map[string][]string{
		"model=other":                           {"decode", "gateway", "prefill"},
		"sharedEnv.KVRELAY_LOG_LEVEL=debug":     {"decode", "gateway", "prefill"},
		"gateway.config.requests-per-minute=60": {"gateway"},
		"gateway.servedModelNames={chat}":       {"gateway"},
		"decode.args={--max-seqs=8}":            {"decode"},
		"decode.replicas=5":                     nil,
	} {
		var actual []string
		for name, deployment := range renderChart(t, "kvrelay", "--set", setting).listKind("Deployment") {
			if deployment.Get("spec.template").Raw != before[name].Get("spec.template").Raw {
				actual = append(actual, name)
			}
		}
		slices.Sort(actual)
		assertEqual(t, setting, actual, expected)
	}
	getChecksum := func(setting string) string {
		return renderChart(t, "kvrelay", "--set", setting)["Deployment/gateway"].Get("spec.template.metadata.annotations").Raw
	}
	if getChecksum("gateway.config.requests-per-minute=60") == getChecksum("gateway.config.requests-per-minute=61") {
		t.Error("a change within gateway.config does not change the gateway's checksum")
	}
}

func TestChartCombinesPoolAndEngineSettings(t *testing.T) {
	t.Parallel()
	objects := renderChart(t, "kvrelay", "--values", customizedValues)
	const fields = `spec.[replicas,template.spec.nodeSelector.pool,template.spec.containers.0.resources.limits.memory,template.spec.containers.0.args.#(!%"--drain*")#]`
	assertEqual(t, "prefill", objects["Deployment/prefill"].Get(fields).Raw, `[2,"cpu","4Gi",["worker","--role=prefill","--quantize=int8"]]`)
	assertEqual(t, "decode", objects["Deployment/decode"].Get(fields).Raw, `[0,"memory","16Gi",["worker","--role=decode","--quantize=int8","--max-seqs=32"]]`)
	// With no monitoringPeers, a rule for the admin port would have an empty from, and admit every peer.
	assertEqual(t, "gateway ingress", objects["NetworkPolicy/gateway"].Get("spec.ingress").Raw, `[{"from":[{"ipBlock":{"cidr":"10.0.0.0/8"}}],"ports":[{"port":8000}]}]`)
}

func TestChartPassesNumericArgsAsStrings(t *testing.T) {
	t.Parallel()
	const args, expected = `["--size", 1048576, 0.5, 0, "a \"b\""]`, `"--size","1048576","0.5","0","a \"b\""]`
	for _, engine := range []string{"native", "vllm"} {
		objects := renderChart(t, "kvrelay", "--set", "engine="+engine, "--set-json", "gateway.args="+args, "--set-json", engine+".args="+args)
		for _, name := range []string{"gateway", "decode"} {
			if actual := objects["Deployment/"+name].Get("spec.template.spec.containers.0.args").Raw; !strings.HasSuffix(actual, expected) {
				t.Errorf("%s with %s: actual args %s, expected the suffix %s", name, engine, actual, expected)
			}
		}
	}
}

func TestChartRejectsInvalidValues(t *testing.T) {
	t.Parallel()
	for setting, expected := range map[string]string{
		"modelName=other":                     "modelName",
		"decode.replica=3":                    "replica",
		"decode.autoscaling.maxReplica=3":     "maxReplica",
		"vllm.resources.limit.cpu=3":          "limit",
		"redis.maxmemory=8gb":                 "maxmemory",
		"engine=sglang":                       "/engine",
		"decode.autoscaling.targetKVUsage=80": "targetKVUsage",
		"gateway.config.store=memory":         "/gateway/config/store",
		"sharedEnv.KVRELAY_MODEL=other":       "KVRELAY_MODEL",
		"gateway.config.api-key=key":          "would override gateway.config.api-key",
		"secret.name=null":                    "missing property 'name'",
		"image=":                              "image is required",
		"engine=vllm,vllm.image=":             "vllm.image is required",
		"engine=openai":                       "gateway.externalWorkers is required",
		"decode.enabled=false":                "prefill.enabled needs decode.enabled",
		"secret.keys.workerSecret=":           "workerSecret cannot be empty",
		"secret.keys.redisPassword=":          "only with an external redis.url",
		"redis.url=redis://:password@redis":   "move its password",
		"redis.url=redis+sentinel://redis/name?sentinel_password=password": "remove sentinel_password",
		"redis.tls.secretName=tls":                                           "starts with rediss",
		"redis.tls.certKey=tls.crt":                                          "a client certificate needs",
		"decode.autoscaling.enabled=true":                                    "needs monitoring.enabled and keda.prometheusURL",
		"gateway.autoscaling.enabled=true,gateway.autoscaling.minReplicas=9": "minReplicas (9) exceeds maxReplicas (8)",
	} {
		cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "helm"), buildHelmArgs("kvrelay", "--set", setting)...)
		cmd.Dir = repositoryRoot
		if output, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(output), expected) {
			t.Errorf("--set %s: actual error %v, expected one with %q: %.300s", setting, err, expected, output)
		}
	}
}
