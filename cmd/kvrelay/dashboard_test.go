package main

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

const (
	newestRequestSelector  = ".request:first-child"
	lastAnswerSelector     = ".turn:last-child .assistant-message"
	finishedAnswerSelector = lastAnswerSelector + "[aria-busy=false]"
)

// sendChatMessage starts a new chat in the playground. Sampling is greedy, so that no random EOS ends the response early.
func (tab *browserTab) sendChatMessage(message string, maxTokens int) {
	tab.t.Helper()
	tab.click("[name=clear]")
	tab.continueChat(message, maxTokens)
}

func (tab *browserTab) continueChat(message string, maxTokens int) {
	tab.t.Helper()
	tab.pasteText("[name=temperature]", "0")
	tab.pasteText("[name=limit]", fmt.Sprint(maxTokens))
	tab.pasteText("[name=prompt]", message)
	tab.pressKeys(kb.Enter)
}

func TestDashboardShowsStreamCorruptBlockAndFailedWorker(t *testing.T) {
	tab := openTab(t, nil)
	cluster := startCluster(t, 1, 2)
	tab.runActions(chromedp.Navigate(cluster.gateway.AdminURL))
	tab.waitForText("#status", "Healthy")
	tab.waitForText(".topology", "prefill-0.*healthy.*Store.*up.*2 of 2 healthy")
	tab.waitForText("#requests", "No requests yet")

	// A one-token request needs no decode worker, so its blocks are in the store and in no decode worker's cache.
	const prompt = "Why is each block checked before a worker puts it in a page, and what if it is bad?"
	tab.sendChatMessage(prompt, 1)
	tab.waitForText(newestRequestSelector, "1 out.*playground")
	blockCount := fetchDashboardState(t, cluster.gateway).Get("requests.0.promptTokens").Int() / 16
	cluster.gateway.WaitUntil("the blocks to be saved", func() bool { return cluster.redis.Client.DBSize(t.Context()).Val() == blockCount })
	if err := cluster.redis.Client.SetRange(t.Context(), cluster.redis.Client.RandomKey(t.Context()).Val(), 200, "damage").Err(); err != nil {
		t.Fatal(err)
	}

	heldWorkers := cluster.proxies["decode"].holdAfterTokens(20)
	tab.sendChatMessage(prompt, 40)
	tab.waitForText(lastAnswerSelector+"[aria-busy=true] .text", ".")
	tab.waitForText(newestRequestSelector, "21 out.*running.*1 bad block.*16 tokens recomputed")
	tab.waitForText(newestRequestSelector+" .stage:last-child small", fmt.Sprintf("%d loaded, 1 bad", blockCount-1))
	tab.waitForExpression(`document.querySelectorAll(".block-map .bad").length === 1`)
	tab.waitForText("#notices", "1 bad block")
	tab.waitForText("#charts", "Bad blocks1 .*Recomputed tokens16 ")

	decodeWorker := <-heldWorkers
	decodeWorker.WaitUntil("the corrupt block to be saved again", func() bool { return decodeWorker.ReadMetric("kvrelay_kv_blocks_saved_total") > 0 })
	decodeWorker.Kill()
	tab.waitForText(finishedAnswerSelector, "1 bad, 1 failover")
	tab.waitForText(newestRequestSelector, "40 out.*1 failover.*queue.*prefill.*hand-off.*decode.*failover.*decode")
	tab.waitForText(".worker", "decode-.*down")
	tab.waitForText("#notices", "decode-. is down")
	tab.waitForText("#status", "Degraded")

	// When the store is full, hand-offs load no blocks, but the responses stay correct.
	if err := cluster.redis.Client.ConfigSet(t.Context(), "maxmemory", "1").Err(); err != nil {
		t.Fatal(err)
	}
	tab.sendChatMessage("And what if nothing at all can be saved?", 2)
	tab.waitForText(newestRequestSelector, "nothing loaded")
	tab.waitForText("#notices", "1 of 2 hand-offs loaded nothing")
	cluster.redis.Stop()
	tab.waitForText(".topology", "No worker can reach it")
	tab.runActions(chromedp.Navigate("about:blank")) // Stop polling before the gateway exits.
}

func TestDashboardWithAdminKeySupportsKeyboardInNarrowViewport(t *testing.T) {
	tab := openTab(t, func(message chromedp.ConsoleMessage) bool { return message.Source == "network" })
	const markup = "<img src=icon.svg><b>x</b>"
	server := startTinyServe(t, "--served-model-name", markup, "--admin-key", "ädmin", "--api-key", "user")
	tab.runActions(chromedp.EmulateViewport(360, 740), chromedp.Navigate(server.AdminURL))
	tab.waitForText("#unlock", "locked")
	tab.pressKeys("user" + kb.Enter)
	tab.waitForText("#unlock-error", "not the admin key")
	tab.pressKeys("ädmin" + kb.Enter)
	tab.waitForText(".model h2", markup)

	tab.replaceText("[name=prompt]", markup+kb.Enter)
	tab.waitForText(finishedAnswerSelector, "API key is missing or invalid")
	tab.pressKeys(strings.Repeat(kb.Tab, 5) + "user" + kb.Enter) // The page has restored the prompt.
	tab.waitForText(finishedAnswerSelector, "decode-0")
	tab.waitForText(".user-message", markup)
	tab.waitForText(newestRequestSelector, "playground")
	tab.waitForExpression(`!document.querySelector("main img") && document.documentElement.scrollWidth <= 360`)

	tab.runActions(chromedp.Focus(chromedp.CSS("#filter :checked")))
	tab.pressKeys(strings.Repeat(kb.ArrowRight, 5))
	tab.waitForText("#requests", "No request has had")
	server.Kill()
	tab.waitForText("#status", "No response from the gateway since")
}

func startTinyServe(t *testing.T, args ...string) *testenv.Process {
	t.Helper()
	return testenv.StartKvrelay(t, "serve", append([]string{"--model", testenv.CreateTinyModel(t, "llama"), "--threads", "1"}, args...)...).WaitForReady()
}

func fetchDashboardState(t *testing.T, server *testenv.Process) gjson.Result {
	t.Helper()
	return gjson.Parse(sendRequest(t, server, server.AdminURL+"/state", nil).assertStatus(t, http.StatusOK).body)
}

func TestAdminListenerAccessControl(t *testing.T) {
	keylessServer, keyed := startTinyServe(t), startTinyServe(t, "--admin-key", "admin", "--api-key", "user")
	const authHeader, apiKeyHeader = "Authorization", "X-Api-Key"
	for _, testCase := range []struct {
		server   *testenv.Process
		path     string
		headers  []string
		expected int
	}{
		{keylessServer, "/state", nil, 200},
		{keylessServer, "/playground", []string{"Origin", keylessServer.AdminURL}, 200},
		{keylessServer, "/playground", []string{"Origin", "https://other.example"}, 403},
		{keylessServer, "/state", []string{"Host", "rebound.example"}, 403},
		{keylessServer, "/metrics", []string{"Host", "rebound.example"}, 403},
		{keyed, "/", nil, 200},
		{keyed, "/state", nil, 401},
		{keyed, "/metrics", nil, 401},
		{keyed, "/state", []string{authHeader, "Bearer user"}, 401},
		{keyed, "/metrics", []string{authHeader, "Bearer admin"}, 200},
		{keyed, "/state", []string{authHeader, "Bearer admin", "Host", "gateway.example"}, 200},
		{keyed, "/playground", []string{authHeader, "Bearer admin"}, 401},
		{keyed, "/playground", []string{authHeader, "Bearer admin", apiKeyHeader, "admin"}, 401},
		{keyed, "/playground", []string{apiKeyHeader, "user"}, 401},
		{keyed, "/playground", []string{authHeader, "Bearer admin", apiKeyHeader, "user"}, 200},
	} {
		var body jsonObject
		if testCase.path == "/playground" {
			body = jsonObject{"messages": []jsonObject{{"role": "user", "content": "Hi"}}, "max_tokens": 1}
		}
		response := sendRequest(t, testCase.server, testCase.server.AdminURL+testCase.path, body, testCase.headers...)
		if response.status != testCase.expected {
			t.Errorf("%s with %q, keyed %t: actual %d %s, expected %d", testCase.path, testCase.headers, testCase.server == keyed, response.status, response.body, testCase.expected)
		}
		if policy := response.header.Get("Content-Security-Policy"); testCase.path == "/" && !strings.HasPrefix(policy, "default-src 'none'") {
			t.Errorf("unexpected Content-Security-Policy %q", policy)
		}
	}
}

func TestDashboardCountersMatchAPIAndOmitPrompts(t *testing.T) {
	server := startTinyServe(t, "--served-model-name", "m")
	body := jsonObject{"prompt": strings.Repeat("confidential ", 9), "cache_salt": "confidential", "max_tokens": 5, "ignore_eos": true, "n": 2}
	expected := map[string]int64{}
	for range 2 {
		_, response := postJSON(t, server, "/v1/completions", body)
		expected["promptTokens"] += response.Get("0.usage.prompt_tokens").Int()
		expected["cachedTokens"] += response.Get("0.usage.prompt_tokens_details.cached_tokens").Int()
		expected["completionTokens"] += response.Get("0.usage.completion_tokens").Int()
		expected["blocksLoaded"] += response.Get("0.kvrelay.blocks_loaded").Int()
	}
	state := fetchDashboardState(t, server)
	for field, expected := range expected {
		var actual int64
		for _, value := range state.Get("history.#." + field).Array() {
			actual += value.Int()
		}
		if actual != expected || expected == 0 {
			t.Errorf("%s: the dashboard reports %d, expected the API's %d", field, actual, expected)
		}
	}
	if strings.Contains(state.Raw, "confidential") {
		t.Errorf("/state contains a prompt: %s", state.Raw)
	}
}

func TestDashboardShowsQueueAndRejections(t *testing.T) {
	cluster := startCluster(t, 1, 1, "--queue-sequences", "1")
	heldWorkers, done := cluster.proxies["decode"].holdAfterTokens(0), make(chan struct{})
	go func() {
		defer close(done)
		streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(4, 0).withFields(jsonObject{"n": 128})) // more sequences than concurrency slots
	}()
	<-heldWorkers
	cluster.gateway.WaitUntil("a waiting sequence", func() bool { return fetchDashboardState(t, cluster.gateway).Get("models.0.waiting").Int() > 0 })
	status, _ := postJSON(t, cluster.gateway, "/v1/completions", buildLongRequest(4, 0))
	if rejectionCounts := fetchDashboardState(t, cluster.gateway).Get("history.#.unavailableCount").Raw; status != http.StatusServiceUnavailable || rejectionCounts != "[1]" {
		t.Errorf("actual status %d and rejection counts %s, expected 503 and [1]", status, rejectionCounts)
	}
	cluster.proxies["decode"].releaseEvents()
	<-done
}

func TestDashboardReportsIncompatibleWorkers(t *testing.T) {
	tab := openTab(t, nil)
	for flag, expected := range map[string]string{"--quantize=int8": "The workers differ in quantization", "--block-size=32": "1 decode worker cannot load"} {
		tab.runActions(chromedp.Navigate(startMixedCluster(t, flag).gateway.AdminURL))
		tab.waitForText("#notices", expected)
		tab.waitForText("#status", "Degraded")
	}
	tab.runActions(chromedp.Navigate("about:blank"))
}
