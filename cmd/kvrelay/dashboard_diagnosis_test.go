package main

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

const (
	adminKey = "the-admin-key"
	// The tenant "limited" may send one request per minute.
	diagnosisConfig = `
tenants:
  - {name: search, api-key: key-of-search}
  - {name: limited, api-key: key-of-limited, requests-per-minute: 1}
`
)

// A diagnosisFixture is a cluster with one worker in each pool.
type diagnosisFixture struct{ *testCluster }

// TestDashboardDiagnosis shares one browser and one cluster between its subtests,
// because they are slow to start. The subtests depend on their order.
func TestDashboardDiagnosis(t *testing.T) {
	tab := openTab(t, func(message chromedp.ConsoleMessage) bool { return message.Source == "network" })
	configPath := writeTempFile(t, diagnosisConfig)
	fixture := diagnosisFixture{startCluster(t, 1, 1, "--config", configPath)}
	tab.runActions(chromedp.EmulateViewport(1280, 800), chromedp.Navigate(fixture.gateway.AdminURL))
	tab.runSubtest("no admin key", fixture.checkTenantsAreHidden)

	writeFile(t, configPath, diagnosisConfig+"admin-key: "+adminKey)
	tab.runUntilLoaded(chromedp.Func(func(context.Context, *chromedp.Target) error {
		fixture.gateway.Signal("HUP")
		return nil
	}))
	tab.runSubtest("lock", checkLockLeavesCleanForm)
	tab.waitForText("#unlock", "locked")
	tab.replaceText("#unlock input", adminKey+kb.Enter)
	tab.waitForText("#status", "Healthy")
	tab.pasteText("#playground [name=key]", "key-of-search")

	tab.runSubtest("client errors and rate limits", fixture.checkRejections)
	tab.runSubtest("running and slowest", fixture.checkLongRequestStaysListed)
	tab.runSubtest("search", fixture.checkSearch)
	tab.runSubtest("token limit", checkTokenLimitIsMarked)
	tab.runSubtest("laptop width", checkSlowestFirstTokenIsReadable)
	tab.runSubtest("refused writes", fixture.checkRefusedWrites)
	tab.runSubtest("failover", fixture.checkFailover)
	tab.runSubtest("drained worker", fixture.checkDrainedWorker)
	tab.runSubtest("history", fixture.checkHistoryAfterErrorAndStop)
	tab.runSubtest("all workers lost", fixture.checkAllWorkersLost)
}

// sendCompletion returns the response's request id.
func (f diagnosisFixture) sendCompletion(t *testing.T, tenant string, body jsonObject, expectedStatus int, headers ...string) string {
	t.Helper()
	return postCompletion(t, f.gateway, "key-of-"+tenant, body, headers...).assertStatus(t, expectedStatus).header.Get("X-Request-Id")
}

func (tab *browserTab) selectFilter(name string) {
	tab.t.Helper()
	tab.click(fmt.Sprintf("#filter label:has([value=%s])", name))
}

func getRowSelector(requestID string) string {
	return fmt.Sprintf(".request:has(a[href^='#id=%s&'])", requestID)
}

func (f diagnosisFixture) checkTenantsAreHidden(t *testing.T, tab *browserTab) {
	f.sendCompletion(t, "search", buildLongRequest(1, 0), http.StatusOK, "X-Request-Id", "private-id")
	tab.waitForText("main", "1 out.*Tenants and request ids are hidden")
	if state := fetchDashboardState(t, f.gateway).Raw; strings.Contains(state, "search") || strings.Contains(state, "private-id") {
		t.Errorf("/state contains a tenant's name or request id: %s", state)
	}
}

func checkLockLeavesCleanForm(_ *testing.T, tab *browserTab) {
	tab.waitForText("#unlock", "locked")
	tab.pressKeys("wrong" + kb.Enter)
	tab.waitForText("#unlock-error", "not the admin key")
	tab.pressKeys(adminKey + kb.Enter)
	tab.waitForText(".worker", "prefill-0")
	tab.runUntilLoaded(chromedp.Click(chromedp.CSS("#lock")))
	tab.waitForText("#unlock", "locked")
	tab.waitForExpression(`!document.querySelector("#unlock-error").textContent && !document.querySelector(".worker") && sessionStorage.length === 0`)
}

func (f diagnosisFixture) checkRejections(t *testing.T, tab *browserTab) {
	const secret = "confidential"
	invalidID := f.sendCompletion(t, "search", jsonObject{"prompt": secret, "logit_bias": jsonObject{secret: 1}}, http.StatusBadRequest)
	unknownModelID := f.sendCompletion(t, "search", jsonObject{"prompt": secret, "model": secret}, http.StatusNotFound)
	unknownPathID := sendRequest(t, f.gateway, f.gateway.URL+"/"+secret, jsonObject{}).header.Get("X-Request-Id")
	f.sendCompletion(t, "limited", buildLongRequest(3, 0), http.StatusOK)
	limitedID := f.sendCompletion(t, "limited", buildLongRequest(3, 0), http.StatusTooManyRequests)

	tab.waitForText(getRowSelector(limitedID), "rejected.*limited.*429 rate_limit_exceeded.*requests per minute")
	tab.waitForText(getRowSelector(invalidID), "search/v1/completions.*400 invalid_value in logit_bias")
	tab.waitForText(getRowSelector(unknownModelID), "404 model_not_found")
	tab.waitForText(getRowSelector(unknownPathID), "404 unknown_url")
	tab.waitForText("#charts", "Rejection rate67% of 6 requests")
	tab.waitForText("#notices", `4 requests rejected \(67%\).* 1 over a limit \(429\), 3 invalid`)
	tab.waitForText("#status", "Degraded")
	const expectedTenants = "limited,0,2,1,0,200,0%,3 search,0,3,2,0,200,0%,1"
	if actual := tab.evaluate(`[...document.querySelectorAll("#tenants tbody tr")].map(row => [...row.cells].map(cell => cell.innerText)).join(" ")`); actual != expectedTenants {
		t.Errorf("tenants: actual %q, expected %q", actual, expectedTenants)
	}
	state := sendRequest(t, f.gateway, f.gateway.AdminURL+"/state", nil, "Authorization", "Bearer "+adminKey).assertStatus(t, http.StatusOK).body
	if strings.Contains(state, secret) || strings.Contains(state, "key-of-") {
		t.Errorf("/state contains a key or a request's text: %s", state)
	}
}

func (f diagnosisFixture) checkLongRequestStaysListed(t *testing.T, tab *browserTab) {
	sendShortRequests := func() (lastID string) {
		for range 25 { // A one-token request needs no decode worker.
			lastID = f.sendCompletion(t, "search", buildLongRequest(1, 0), http.StatusOK)
		}
		return lastID
	}
	heldWorkers, responses := f.proxies["decode"].holdAfterTokens(2), make(chan httpResponse, 1)
	defer f.proxies["decode"].releaseEvents()
	go func() {
		responses <- postCompletion(t, f.gateway, "key-of-search", buildLongRequest(8, 0).withRandomCacheSalt(), "X-Request-Id", "long")
	}()
	<-heldWorkers
	tab.waitForText(getRowSelector(sendShortRequests()), "1 out")
	tab.waitForText(getRowSelector("long"), "running")
	f.proxies["decode"].releaseEvents()
	(<-responses).assertStatus(t, http.StatusOK)

	tab.waitForText(getRowSelector(sendShortRequests()), "1 out")
	tab.selectFilter("slowest")
	tab.waitForText(getRowSelector("long"), "8 out")
	tab.selectFilter("all")
}

func (f diagnosisFixture) checkSearch(t *testing.T, tab *browserTab) {
	generatedID := f.sendCompletion(t, "search", buildLongRequest(2, 0), http.StatusOK)
	tab.pasteText("#search", " X-Request-Id: "+generatedID)
	tab.waitForText(".request:only-child", "2 out.*"+generatedID)

	const repeatedID = "job=1/a+b"
	for _, maxTokens := range []int{3, 4} {
		f.sendCompletion(t, "search", buildLongRequest(maxTokens, 0), http.StatusOK, "X-Request-Id", repeatedID)
	}
	tab.pasteText("#search", repeatedID)
	tab.waitForText("#requests:has(> :nth-child(2):last-child)", "4 out.*3 out")
	link := tab.evaluate(`document.querySelector(".request:last-child a").href`)
	tab.pasteText("#search", "<b>absent</b>")
	tab.waitForText("#requests", "No request has that id")
	tab.runActions(chromedp.Navigate("about:blank"), chromedp.Navigate(link))
	tab.waitForText(".request:only-child", "3 out")
	tab.waitForExpression(fmt.Sprintf(`document.querySelector("#search").value === %q`, repeatedID))
	tab.selectFilter("all")
	tab.pasteText("#playground [name=key]", "key-of-search")
}

func checkTokenLimitIsMarked(_ *testing.T, tab *browserTab) {
	tab.sendChatMessage("Hello", 3)
	tab.waitForText(finishedAnswerSelector, "Cut off at the limit of 3 tokens")
	tab.click(finishedAnswerSelector + " a")
	tab.waitForText(".request:only-child", "3 out.*playground")
	tab.selectFilter("all")
}

func checkSlowestFirstTokenIsReadable(_ *testing.T, tab *browserTab) {
	tab.waitForText("#charts", `mean; slowest [\d.,]+ m?s`)
	for _, width := range []int64{1440, 1366, 1024, 360, 1280} {
		tab.runActions(chromedp.EmulateViewport(width, 800))
		tab.waitForExpression(fmt.Sprintf(`document.documentElement.scrollWidth <= %d && [...document.querySelectorAll(".chart-summary small")]
			.every(caption => caption.getBoundingClientRect().right <= caption.parentNode.getBoundingClientRect().right)`, width))
	}
}

func (f diagnosisFixture) checkRefusedWrites(t *testing.T, tab *browserTab) {
	const storeSelector = ".topology > .card:nth-child(3)"
	for _, fault := range []struct{ start, end []any }{
		{[]any{"config", "set", "maxmemory", "1"}, []any{"config", "set", "maxmemory", "0"}},
		// A replica is read-only. As its own master, it never loads another data set.
		{[]any{"replicaof", "127.0.0.1", strings.TrimPrefix(f.redis.Addr, "127.0.0.1:")}, []any{"replicaof", "no", "one"}},
	} {
		runCommand := func(command []any) {
			if err := f.redis.Client.Do(t.Context(), command...).Err(); err != nil {
				t.Fatal(err)
			}
			f.sendCompletion(t, "search", buildLongRequest(20, 0).withRandomCacheSalt(), http.StatusOK)
		}
		runCommand(fault.start)
		tab.waitForText(storeSelector, "degraded")
		tab.waitForText("#notices", "The store refused the last write")
		runCommand(fault.end)
		tab.waitForText(storeSelector+" .success", "up")
	}
}

func (f diagnosisFixture) checkFailover(_ *testing.T, tab *browserTab) {
	heldWorkers := f.proxies["decode"].holdAfterTokens(5)
	tab.sendChatMessage("What happens to this answer if its worker is killed?", 12)
	decodeWorker := <-heldWorkers
	decodeWorker.Kill()
	tab.waitForText(newestRequestSelector+" .timeline", "prefill.*hand-off.*decode.*failover.*decode")
	decodeWorker.Start()
	tab.waitForText(".topology > .card:last-child", "1 of 1 healthy")
	tab.waitForText("#notices", "decode-0 was lost at")
}

func (f diagnosisFixture) checkDrainedWorker(t *testing.T, tab *browserTab) {
	sendDrainRequest := func(method string) {
		req, _ := http.NewRequestWithContext(t.Context(), method, f.gateway.AdminURL+"/workers/decode-0/drain?force=true", nil)
		req.Header.Set("Authorization", "Bearer "+adminKey)
		resp, err := f.gateway.Client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
	}
	sendDrainRequest(http.MethodPut)
	defer sendDrainRequest(http.MethodDelete)
	tab.waitForText(".worker .badge.neutral", "drained")
	tab.waitForExpression(`!document.querySelector("#notices").textContent.includes("drained")`)
}

func (f diagnosisFixture) checkHistoryAfterErrorAndStop(t *testing.T, tab *browserTab) {
	tab.evaluate(`{
		const originalFetch = fetch;
		window.fetch = (path, options) => {
			if (path === "playground") window.sentMessages = JSON.parse(options.body).messages;
			return originalFetch(path, options);
		};
	} ""`)
	stopAnswer := func(role string, tokenCount int, message, expectedText string) {
		heldWorkers := f.proxies[role].holdAfterTokens(tokenCount)
		defer f.proxies[role].releaseEvents()
		tab.continueChat(message, 30)
		<-heldWorkers
		tab.waitForText(lastAnswerSelector+" .text", expectedText)
		tab.click("[name=send]")
		tab.waitForText(finishedAnswerSelector, "Stopped")
	}
	tab.click("[name=clear]")
	stopAnswer("prefill", 0, "This is stopped before its first token.", "^$")
	stopAnswer("decode", 10, "This is stopped after some text.", ".")
	tab.continueChat("This has an invalid token limit.", 1e9)
	tab.waitForText(finishedAnswerSelector, "maximum context length.*not part of the conversation")
	tab.continueChat("This is answered.", 2)
	tab.waitForText(finishedAnswerSelector, "Cut off")

	shown := tab.evaluate(`JSON.stringify([...document.querySelectorAll("#chat :is(.user-message, .text)")].slice(0, -1).map(e => e.textContent))`)
	sent := tab.evaluate(`JSON.stringify(sentMessages.map(message => message.content))`)
	if shown != sent || !strings.HasPrefix(sent, `["This is stopped after some text."`) || strings.Count(sent, "This ") != 2 {
		t.Errorf("the page shows %s and sent %s, expected the turn with text and the last message in both", shown, sent)
	}
}

func (f diagnosisFixture) checkAllWorkersLost(t *testing.T, tab *browserTab) {
	heldWorkers := f.proxies["decode"].holdAfterTokens(10)
	tab.sendChatMessage("What happens to this answer if every worker is killed?", 30)
	<-heldWorkers
	tab.waitForText(lastAnswerSelector+" .text", ".")
	f.workers["prefill-0"].Kill()
	f.workers["decode-0"].Kill()
	tab.waitForText(finishedAnswerSelector+" .error", "No worker is available")
	tab.waitForText(newestRequestSelector, "failed.*503 no_worker. Its worker was lost.*started with status 200")
	tab.waitForText("#notices", "1 request failed")

	tab.waitForText(getRowSelector(f.sendCompletion(t, "search", buildLongRequest(1, 0), http.StatusServiceUnavailable)), "rejected.*503 no_worker")
	tab.waitForText("#notices", `1 overloaded or unavailable \(503\)`)
}
