package main

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/tidwall/gjson"

	"kvrelay"
	"kvrelay/internal/testenv"
)

// sendAdminRequest sends process.Key, checks the status, and returns the parsed body.
func sendAdminRequest(t *testing.T, process *testenv.Process, method, path string, expectedStatus int, headers ...string) gjson.Result {
	t.Helper()
	headers = append([]string{"Authorization", "Bearer " + process.Key}, headers...)
	return gjson.Parse(sendMethodRequest(t, process, method, process.AdminURL+path, nil, headers...).assertStatus(t, expectedStatus).body)
}

func assertJSON(t *testing.T, object gjson.Result, path, expected string) {
	t.Helper()
	if actual := object.Get(path + "|@ugly").Raw; actual != expected {
		t.Errorf("%s: actual %s, expected %s", path, actual, expected)
	}
}

func TestDrainedWorkerFinishesItsStreamAndGetsNoNewOne(t *testing.T) {
	t.Parallel()
	model, proxy := testenv.CreateTinyModel(t, "llama"), &tokenFaultProxy{}
	secondWorker := startWorker(t, model)
	firstURL := proxy.startListener(t, startWorker(t, model))
	formatConfig := func(name string, urls ...string) string {
		return fmt.Sprintf("model: %s\nserved-model-name: [%s]\nworker: [%s]\n", model, name, strings.Join(urls, ", "))
	}
	configPath := writeTempFile(t, formatConfig("m", firstURL))
	gateway := testenv.StartKvrelay(t, "gateway", "--config", configPath, "--admin-key", "s3cret").WaitForReady()
	gateway.Key = "s3cret"
	firstAddress := strings.TrimPrefix(firstURL, "http://")
	drainPath := "/workers/" + firstAddress + "/drain"
	listWorkers := func() gjson.Result { return sendAdminRequest(t, gateway, http.MethodGet, "/workers", 200) }
	expected := streamCompletion(t, newSDKClient(gateway), buildLongRequest(50, 1))

	assertJSON(t, sendAdminRequest(t, gateway, http.MethodPut, drainPath, 409), "error.code", `"last_worker"`)
	cluster := &testCluster{gateway: gateway, proxies: map[string]*tokenFaultProxy{"worker": proxy}}
	actual := cluster.streamWithFault(t, "worker", 10, buildLongRequest(50, 1), func(*testenv.Process) {
		assertJSON(t, sendAdminRequest(t, gateway, http.MethodPut, drainPath+"?force=true", 200), "workers.#.[model,name,pool,address,health,load,drained,idle]",
			fmt.Sprintf(`[["m","worker-0","both",%q,"drained",1,true,false]]`, firstAddress))
		proxy.releaseEvents()
	})
	if actual.assertEqual(t, expected); actual.metadata.Failovers != 0 || gateway.GetHTTPStatus("/ready") != http.StatusServiceUnavailable {
		t.Errorf("actual metadata %+v and /ready status %d, expected no failover and 503", actual.metadata, gateway.GetHTTPStatus("/ready"))
	}
	gateway.WaitUntil("the idle worker", func() bool { return listWorkers().Get("workers.0.idle").Bool() })

	// A new primary name replaces the pool.
	writeFile(t, configPath, formatConfig("renamed, m", firstURL, secondWorker.URL))
	gateway.Signal("HUP")
	gateway.WaitUntil("the new pool", func() bool { return listWorkers().Get("workers.#.health|@ugly").Raw == `["drained","healthy"]` })
	gateway.WaitForMetric(`kvrelay_worker_drained{model="renamed",worker="worker-0"}`, 1)
	var response gjson.Result
	for i := range 8 {
		body := buildLongRequest(1, 1).withRandomCacheSalt()
		response = gjson.Parse(postCompletion(t, gateway, "", body, "X-Request-Id", fmt.Sprint("trace:", i)).assertStatus(t, 200).body)
		assertJSON(t, response, "kvrelay.decode", `"worker-1"`)
	}
	secondWorker.WaitForLog("trace:7")
	secondWorker.WaitForMetric("kvrelay_config_last_reload_successful", 1)
	assertJSON(t, listWorkers(), "workers.1.fingerprint", response.Get("system_fingerprint").Raw)
	spec, err := openapi3.NewLoader().LoadFromData([]byte(kvrelay.OpenAPI))
	if err != nil {
		t.Fatal(err)
	}
	if err := spec.Components.Schemas["WorkerList"].Value.VisitJSON(listWorkers().Value()); err != nil {
		t.Errorf("the list does not conform to openapi.yaml: %v", err)
	}

	assertJSON(t, sendAdminRequest(t, gateway, http.MethodDelete, "/workers/worker-0/drain", 200), "workers.#.[health,drained]", `[["healthy",false]]`)
	sendAdminRequest(t, gateway, http.MethodPut, "/workers/worker-1/drain?model=m", 200)
	assertJSON(t, gjson.Parse(postCompletion(t, gateway, "", buildLongRequest(1, 1)).body), "kvrelay.decode", `"worker-0"`)
}

func TestDrainRoutesRejectUnauthorizedAndInvalidRequests(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	ports := []int{testenv.FindFreePort(t), testenv.FindFreePort(t)} // The workers are down.
	configPath := writeTempFile(t, fmt.Sprintf("models:\n- {model: %[1]s, served-model-name: a, worker: ['%[2]d']}\n- {model: %[1]s, served-model-name: b, worker: ['%[3]d', '%[2]d']}\n",
		model, ports[0], ports[1]))
	gateway := testenv.StartKvrelay(t, "gateway", "--config", configPath, "--admin-key", "s3cret")
	gateway.Key = "s3cret"
	listDrained := func() gjson.Result {
		return sendAdminRequest(t, gateway, http.MethodGet, "/workers/", 200).Get("workers.#.drained")
	}
	gateway.WaitUntil("the models", func() bool { return gateway.GetHTTPStatus("/v1/models") == http.StatusOK })

	const drainPath = "/workers/worker-1/drain"
	for _, test := range []struct {
		method, path   string
		headers        []string
		expectedStatus int
	}{
		{http.MethodGet, "/workers", []string{"Authorization", ""}, 401},
		{http.MethodPut, drainPath, []string{"Authorization", "Bearer wrong"}, 401},
		{http.MethodDelete, drainPath, []string{"Authorization", ""}, 401},
		{http.MethodPut, drainPath, []string{"Origin", "https://example.com"}, 403},
		{http.MethodPut, drainPath, []string{"Origin", "null"}, 403},
		{http.MethodOptions, drainPath, []string{"Origin", "https://example.com", "Access-Control-Request-Method", "PUT"}, 403},
		{http.MethodGet, drainPath, nil, 405},
		{http.MethodPost, drainPath, nil, 405},
		{http.MethodPut, drainPath + "?force=maybe", nil, 400},
		{http.MethodPut, drainPath + "?model=a", nil, 404},
		{http.MethodPut, "/workers/worker-2/drain", nil, 404},
		{http.MethodPut, "/workers/%25ff/drain?model=%ff", nil, 404},
		{http.MethodPut, "/workers/worker-0/drain", nil, 409},
	} {
		sendAdminRequest(t, gateway, test.method, test.path, test.expectedStatus, test.headers...)
	}
	assertJSON(t, listDrained(), "@this", "[false,false,false]")

	// An address is drained for every model that it serves.
	assertJSON(t, sendAdminRequest(t, gateway, http.MethodPut, fmt.Sprintf("/workers/http:%%2F%%2F127.0.0.1:%d/drain", ports[0]), 200), "workers.#.model", `["a","b"]`)
	assertJSON(t, listDrained(), "@this", "[true,false,true]")
	sendAdminRequest(t, gateway, http.MethodDelete, fmt.Sprintf("/workers/%d/drain", ports[0]), 200)
	assertJSON(t, listDrained(), "@this", "[false,false,false]")
}
