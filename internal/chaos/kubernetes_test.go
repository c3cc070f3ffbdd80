package chaos

import (
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v4"

	"kvrelay/internal/testenv"
)

// kubernetesObjects are keyed by kind and name, such as "Service/redis".
type kubernetesObjects map[string]gjson.Result

// renderObjects runs helm or kustomize in repositoryRoot, and parses the objects that it prints.
func renderObjects(t *testing.T, program string, args ...string) kubernetesObjects {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, program), args...)
	cmd.Dir, cmd.Stderr = repositoryRoot, t.Output()
	output, err := cmd.Output()
	assertNoError(t, err)
	var documents []jsonObject
	decodeYAML(t, string(output), &documents, yaml.WithAllDocuments())
	objects := kubernetesObjects{}
	for _, document := range documents {
		object := gjson.ParseBytes(document.encode())
		objects[object.Get("kind").Str+"/"+object.Get("metadata.name").Str] = object
	}
	return objects
}

// listKind returns the objects of kind by their names.
func (o kubernetesObjects) listKind(kind string) map[string]gjson.Result {
	matches := map[string]gjson.Result{}
	for key, object := range o {
		if name, isMatch := strings.CutPrefix(key, kind+"/"); isMatch {
			matches[name] = object
		}
	}
	return matches
}

// parsePodService converts a pod spec to a service. The value of each Secret key is the key's name.
func parsePodService(t *testing.T, objects kubernetesObjects, name string, pod gjson.Result) *service {
	t.Helper()
	containerSpec := pod.Get("containers.0")
	definition := &service{dnsNames: []string{name}, env: map[string]string{}, files: map[string]string{}}
	if containerSpec.Get("name").Str == "kvrelay" {
		definition = newImageService(t, definition.dnsNames, nil)
	}
	for _, source := range containerSpec.Get("envFrom.#.configMapRef.name").Array() {
		for variable, value := range objects["ConfigMap/"+source.Str].Get("data").Map() {
			definition.env[variable] = value.Str
		}
	}
	for _, variable := range containerSpec.Get("env").Array() {
		if secretKeyRef := variable.Get("valueFrom.secretKeyRef"); !secretKeyRef.Get("optional").Bool() {
			definition.env[variable.Get("name").Str] = variable.Get("value").Str + secretKeyRef.Get("key").Str
		}
	}
	for _, arg := range slices.Concat(containerSpec.Get("command").Array(), containerSpec.Get("args").Array()) {
		for variable, value := range definition.env {
			arg.Str = strings.ReplaceAll(arg.Str, "$("+variable+")", value)
		}
		definition.command = append(definition.command, arg.Str)
	}
	for _, mount := range containerSpec.Get("volumeMounts").Array() {
		volume, directory := pod.Get(`volumes.#(name=="`+mount.Get("name").Str+`")`), mount.Get("mountPath").Str+"/"
		if !volume.Exists() {
			t.Errorf("%s mounts %s, which is not one of its volumes", name, mount)
		}
		for _, item := range volume.Get("projected.sources.#.secret.items|@flatten").Array() {
			definition.files[directory+item.Get("path").Str] = item.Get("key").Str
		}
		for file, content := range objects["ConfigMap/"+volume.Get("configMap.name").Str].Get("data").Map() {
			definition.files[directory+file] = content.Str
		}
	}
	return definition
}

// The names and selectors are those of release 1bf6bb3. A selector is immutable, and a renamed object would
// leave the old one running, so a change to either breaks kubectl apply over an existing deployment.
func TestKustomizationsKeepReleasedNamesAndSelectors(t *testing.T) {
	t.Parallel()
	for _, directory := range []string{"deploy/kubernetes", "deploy/vllm/kubernetes"} {
		objects := renderObjects(t, "kustomize", "build", directory)
		assertEqual(t, directory, slices.Sorted(maps.Keys(objects)), strings.Fields(`ConfigMap/kvrelay
			Deployment/decode Deployment/gateway Deployment/prefill Deployment/redis
			NetworkPolicy/gateway NetworkPolicy/redis NetworkPolicy/workers
			PodDisruptionBudget/decode PodDisruptionBudget/gateway PodDisruptionBudget/prefill
			Service/decode Service/gateway Service/prefill Service/redis`))
		for name, deployment := range objects.listKind("Deployment") {
			assertEqual(t, name+" selector", deployment.Get("spec.selector").Raw, `{"matchLabels":{"app":"kvrelay","role":"`+name+`"}}`)
			assertEqual(t, name+" is headless", objects["Service/"+name].Get("spec.clusterIP").Str == "None", name == "prefill" || name == "decode")
		}
	}
}

func TestVLLMOverlayEqualsChartWithBaseModel(t *testing.T) {
	t.Parallel()
	overlay := renderObjects(t, "kustomize", "build", "deploy/vllm/kubernetes")
	chart := renderChart(t, "kvrelay", "--values", vllmValues, "--set", "restartOnConfigChange=false,model=HuggingFaceTB/SmolLM2-135M-Instruct",
		"--set", "image=registry.example.com/kvrelay:v1,vllm.image=registry.example.com/kvrelay-vllm:v1")
	assertEqual(t, "object count", len(overlay), len(chart))
	for key, object := range chart {
		assertEqual(t, key, overlay[key].Get("[spec,data]").Value(), object.Get("[spec,data]").Value())
	}
}

func TestKubernetesPodsServeRequests(t *testing.T) {
	t.Parallel()
	deployment, objects, tinyModelEnv := newCluster(t), renderObjects(t, "kustomize", "build", "deploy/kubernetes"), newTinyModelEnv(t)
	for _, name := range []string{"redis", "prefill", "decode", "gateway"} {
		template, serviceSpec := objects["Deployment/"+name].Get("spec.template"), objects["Service/"+name].Get("spec")
		pod := template.Get("spec")
		if serviceSpec.Get("selector").Raw != template.Get("metadata.labels").Raw || serviceSpec.Get("ports.0.port").Raw != pod.Get("containers.0.ports.0.containerPort").Raw {
			t.Errorf("the selector or port of Service %s does not match its pods: %s", name, serviceSpec)
		}
		definition := parsePodService(t, objects, name, pod)
		maps.Copy(definition.env, tinyModelEnv)
		instance := deployment.startContainer(definition)
		if name == "redis" {
			instance.WaitForLog("Ready to accept")
			continue
		}

		for _, probe := range []string{"livenessProbe", "readinessProbe"} {
			httpGet := pod.Get("containers.0." + probe + ".httpGet")
			instance.URL = "http://" + deployment.getAddress(instance, httpGet.Get("port").Raw)
			instance.WaitUntil(probe, func() bool { return instance.GetHTTPStatus(httpGet.Get("path").Str) == http.StatusOK })
		}
		deployment.assertListenersPassAuthCheck(instance)
		if name != "gateway" {
			// The autoscaler divides by this gauge, also for a worker that has had no request.
			instance.Key = "worker-secret"
			instance.WaitForMetric("kvrelay_kv_pages", 4096/16) // KVRELAY_KV_CACHE_TOKENS over the default block size
		}
	}

	gateway := deployment.findContainers("gateway")[0]
	gateway.Key = "admin-key"
	deployment.waitUntilHealthy()
	chatURL := gateway.URL + "/v1/chat/completions"
	assertHTTPStatus(t, http.StatusUnauthorized, chatURL, buildChatRequest())
	if relayMetadata := assertHTTPStatus(t, http.StatusOK, chatURL, buildChatRequest(), "Authorization", "Bearer api-key").Get("kvrelay"); relayMetadata.Get("blocks_loaded").Int() == 0 {
		t.Errorf("actual blocks_loaded 0, expected blocks loaded from Redis: %s", relayMetadata)
	}
}
