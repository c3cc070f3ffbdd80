package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// parseComposeServices parses docker-compose.yml, with dotEnv as the contents of .env.
func parseComposeServices(t *testing.T, dotEnv map[string]string) map[string]*service {
	t.Helper()
	var composeFile struct {
		Services map[string]struct {
			Build                        string
			Entrypoint, Command, Volumes []string
			Environment                  map[string]*string
			Networks                     map[string]struct{ Aliases []string }
			Healthcheck                  struct{ Test []string }
		}
	}
	decodeYAML(t, readRepositoryFile(t, "docker-compose.yml"), &composeFile)
	services := map[string]*service{}
	for name, definition := range composeFile.Services {
		dnsNames := append([]string{name}, definition.Networks["default"].Aliases...)
		parsed := &service{dnsNames: dnsNames, command: slices.Concat(definition.Entrypoint, definition.Command), env: map[string]string{}, files: map[string]string{}}
		if definition.Build != "" {
			parsed = newImageService(t, dnsNames, definition.Command)
		}
		for variable, value := range definition.Environment {
			// Compose leaves a variable with no value unset, unless the shell or .env sets it.
			if value != nil {
				parsed.env[variable] = *value
			} else if inherited, isSet := dotEnv[variable]; isSet {
				parsed.env[variable] = inherited
			}
		}
		for _, volume := range definition.Volumes {
			if volumeFields := strings.Split(volume, ":"); strings.HasPrefix(volume, "./") {
				parsed.files[volumeFields[1]] = readRepositoryFile(t, volumeFields[0])
			}
		}
		parsed.probeCommand, services[name] = definition.Healthcheck.Test[1:], parsed
	}
	return services
}

// newTinyModelEnv returns .env variables that select a tiny model, one thread and a small KV cache.
func newTinyModelEnv(t *testing.T) map[string]string {
	t.Helper()
	return map[string]string{"KVRELAY_MODEL": testenv.CreateTinyModel(t, "llama"), "KVRELAY_THREADS": "1", "KVRELAY_KV_CACHE_TOKENS": "4096"}
}

// startCompose emulates "docker compose up --wait", with workersPerPool prefill and decode workers.
func startCompose(t *testing.T, services map[string]*service, workersPerPool int) (deployment *cluster, nginx *container) {
	t.Helper()
	deployment = newCluster(t)
	deployment.waitForProbe(deployment.startContainer(services["redis"]))
	for range workersPerPool {
		deployment.startContainer(services["prefill"])
		deployment.startContainer(services["decode"])
	}
	deployment.startContainer(services["gateway-a"])
	deployment.startContainer(services["gateway-b"])
	nginx = deployment.startContainer(services["nginx"])
	for _, started := range deployment.containers {
		deployment.waitForProbe(started).Key = cmp.Or(started.service.env["KVRELAY_ADMIN_KEY"], started.service.env["KVRELAY_WORKER_SECRET"])
	}
	deployment.waitUntilHealthy()
	return deployment, nginx
}

// waitUntilHealthy waits until every gateway reports all workers as healthy and the store as up.
func (c *cluster) waitUntilHealthy() {
	c.t.Helper()
	for _, gateway := range c.findContainers("gateway") {
		for _, role := range []string{"prefill", "decode"} {
			gateway.WaitForMetric(fmt.Sprintf("kvrelay_workers_healthy{role=%q}", role), float64(len(c.findContainers(role))))
		}
		gateway.WaitForMetric("kvrelay_store_up", 1)
	}
}

func TestComposeParserMatchesDockerCompose(t *testing.T) {
	t.Parallel()
	cmd := exec.Command(testenv.FindProgram(t, "docker-compose"), "--env-file", os.DevNull, "config", "--format", "json")
	cmd.Dir, cmd.Env, cmd.Stderr = repositoryRoot, []string{}, t.Output()
	output, err := cmd.Output()
	assertNoError(t, err)
	actualServices, expectedServices := parseComposeServices(t, nil), gjson.GetBytes(output, "services").Map()
	if !slices.Equal(slices.Sorted(maps.Keys(actualServices)), slices.Sorted(maps.Keys(expectedServices))) {
		t.Fatalf("actual services %v, expected those of Compose: %s", slices.Sorted(maps.Keys(actualServices)), output)
	}
	for name, expected := range expectedServices {
		var command []string
		decodeYAML(t, expected.Get("command").Raw, &command)
		if !strings.HasSuffix(strings.Join(actualServices[name].command, " "), strings.Join(command, " ")) {
			t.Errorf("%s: actual command %q, expected suffix %q", name, actualServices[name].command, command)
		}
		for variable, value := range expected.Get("environment").Map() {
			// Compose prints null for a variable that it leaves unset.
			if actual, isSet := actualServices[name].env[variable]; isSet != (value.Type != gjson.Null) || actual != value.String() {
				t.Errorf("%s: actual %s %q (set: %t), expected %s", name, variable, actual, isSet, value.Raw)
			}
		}
		for _, port := range expected.Get("ports").Array() {
			if name != "nginx" || port.Get("host_ip").String() != "127.0.0.1" {
				t.Errorf("service %s publishes unauthenticated port %s, expected only nginx on 127.0.0.1", name, port)
			}
		}
	}
}

func TestComposeServesWithoutKeys(t *testing.T) {
	t.Parallel()
	deployment, nginx := startCompose(t, parseComposeServices(t, newTinyModelEnv(t)), 1)
	relayMetadata := assertHTTPStatus(t, http.StatusOK, nginx.URL+"/v1/chat/completions", buildChatRequest()).Get("kvrelay")
	if relayMetadata.Get("blocks_loaded").Int() == 0 {
		t.Errorf("actual blocks_loaded 0, expected blocks loaded from Redis: %s", relayMetadata)
	}
	for _, name := range []string{"gateway-a", "gateway-b", "prefill", "decode"} {
		deployment.assertListenersPassAuthCheck(deployment.findContainers(name)[0])
	}
}

func TestComposeEnforcesKeysFromDotEnv(t *testing.T) {
	t.Parallel()
	dotEnv := newTinyModelEnv(t)
	maps.Copy(dotEnv, map[string]string{"KVRELAY_API_KEY": "api", "KVRELAY_ADMIN_KEY": "admin", "KVRELAY_WORKER_SECRET": "worker"})
	deployment, nginx := startCompose(t, parseComposeServices(t, dotEnv), 1)
	for url, key := range map[string]string{
		nginx.URL + "/v1/models": "api", "http://" + deployment.getAddress(nginx, "8001") + "/metrics": "admin", deployment.findContainers("decode")[0].URL + "/metrics": "worker",
	} {
		assertHTTPStatus(t, http.StatusUnauthorized, url, nil)
		assertHTTPStatus(t, http.StatusOK, url, nil, "Authorization", "Bearer "+key)
	}
}
