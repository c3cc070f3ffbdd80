package api

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/quota"
	"kvrelay/internal/redisclient"
	"kvrelay/internal/responsestore"
	"kvrelay/internal/testenv"
)

// newBackgroundFixture returns a server whose responses are in the Redis at redisURL, or in memory if that is empty.
func newBackgroundFixture(t *testing.T, redisURL string, cfg Config, script fake.Script) *fixture {
	storeConfig := responsestore.Config{TTL: time.Hour, CapacityBytes: 16 << 20}
	if redisURL != "" {
		storeConfig.Redis = must(redisclient.Open(t.Context(), redisclient.Options{URL: redisURL}))
		t.Cleanup(storeConfig.Redis.Close)
	}
	cfg.Responses = responsestore.New(storeConfig)
	t.Cleanup(cfg.Responses.Close)
	return newFixtureWithConfig(t, cfg, script)
}

// stallAfter runs script until the sequence has tokenCount generated tokens, and then waits for its cancellation.
func stallAfter(tokenCount int, script fake.Script) fake.Script {
	return func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		script(ctx, req, func(event *engine.Event, err error) bool {
			if event.Kind == engine.EventToken && event.Token.Position >= len(req.Prompt)+tokenCount {
				fake.BlockUntilCancelled()(ctx, req, yield)
				return false
			}
			return yield(event, err)
		})
	}
}

func TestBackgroundResponseIsPolledResumedAndContinued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{})
		server := newBackgroundFixture(t, "", Config{}, fake.WaitForGate(gate, fake.EmitText("Hello")))
		id := server.post(responsesPath, `{"input":"Hi","background":true}`).assertOK().assertField("status", "queued").assertField("background", true).getField("id").(string)
		path, followUp := responsesPath+"/"+id, `{"input":"More","previous_response_id":"`+id+`"}`
		server.get(path).assertOK().assertField("status", "queued")
		server.post(responsesPath, followUp).assertError(400, "invalid_value", "has not ended")
		close(gate)

		stream := server.get(path + "?stream=true").assertOK()
		assertEqualJSON(t, "first events", stream.getFieldOfEachFrame("type").(jsonArray)[:3], jsonArray{"response.created", "response.queued", "response.in_progress"})
		assertEqual(t, "stored response", server.get(path).assertField("output.0.content.0.text", "Hello").getField(""), stream.getField("response"))
		server.post(path+"/cancel", "").assertOK().assertField("status", "completed")
		server.post(responsesPath, followUp).assertOK()

		time.Sleep(10 * time.Minute)                                                                                   // The events are now only in the record.
		resumed := must(server.client.Do(server.newRequest(http.MethodGet, path+"?stream=True&starting_after=5", ""))) //nolint:bodyclose // The linter does not follow the response through must.
		defer resumed.Body.Close()
		assertEqual(t, "resumed events", string(must(io.ReadAll(resumed.Body))), strings.SplitAfterN(stream.body, "\n\n", 7)[6])
	})
}

func TestBackgroundResponseHoldsItsSlotUntilItIsCancelledOrDeleted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newBackgroundFixture(t, "", Config{Keys: []string{"a", "b"}, Limits: quota.Limits{Concurrent: 1}}, stallAfter(3, fake.EmitText("Hello")))
		key, otherKey := []string{"Authorization", "Bearer a"}, []string{"Authorization", "Bearer b"}
		startResponse := func() string {
			defer time.Sleep(time.Second)
			return responsesPath + "/" + server.post(responsesPath, `{"input":"Hi","background":true}`, key...).assertOK().getField("id").(string)
		}
		path := startResponse()
		server.post(responsesPath, `{"input":"Hi"}`, key...).assertError(429, "rate_limit_exceeded")
		server.get(path+"?stream=true", otherKey...).assertError(404, "response_not_found")
		server.post(path+"/cancel", "", otherKey...).assertError(404, "response_not_found")
		server.get(path, key...).assertField("status", "in_progress")
		server.post(path+"/cancel", "", key...).assertOK().assertField("status", "cancelled").
			assertField("output.0.content.0.text", "Hel").assertField("output.0.status", "incomplete")
		server.get(path+"?stream=true", key...).assertOK().assertField("type", "response.incomplete").assertField("response.status", "cancelled")

		path = startResponse()
		server.sendRequest(server.newRequest(http.MethodDelete, path, "", key...)).assertOK()
		server.get(path, key...).assertError(404, "response_not_found")
		startResponse()
	})
}

func TestTenantAtEveryRateLimitCanCancel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newBackgroundFixture(t, "", Config{Limits: quota.Limits{RequestsPerMinute: 1, TokensPerMinute: 100, Concurrent: 1}}, stallAfter(3, fake.EmitText("Hello")))
		path := responsesPath + "/" + server.post(responsesPath, `{"input":"Hi","background":true}`).assertOK().getField("id").(string)
		server.get(path).assertError(429, "rate_limit_exceeded")
		server.post(path+"/cancel", "").assertOK().assertField("status", "cancelled")
		server.post(path+"/cancel", "").assertError(429, "rate_limit_exceeded")
	})
}

func TestBackgroundErrors(t *testing.T) {
	server := newBackgroundFixture(t, "", Config{}, fake.EmitText("Hello"))
	server.post(responsesPath, `{"input":"Hi","background":true,"store":false}`).assertError(400, "invalid_value", "'store'")
	newFixture(t, fake.EmitTokens()).post(responsesPath, `{"input":"Hi","background":true}`).assertError(400, "unsupported_parameter", "does not store")
	path := responsesPath + "/" + server.post(responsesPath, `{"input":"Hi"}`).getField("id").(string)
	server.post(path+"/cancel", "").assertError(400, "invalid_request", "'background'")
	for query, substring := range map[string]string{
		"stream=true": "'background'", "stream=yes": "true or false", "starting_after=1": "'stream'", "stream=true&starting_after=x": "sequence_number",
	} {
		server.get(path+"?"+query).assertError(400, "invalid_value", substring)
	}
	failing := newBackgroundFixture(t, "", Config{}, fake.ReturnError(engine.ErrNoWorker))
	id := failing.post(responsesPath, `{"input":"Hi","background":true,"stream":true}`).assertOK().assertField("type", "response.failed").getField("response.id").(string)
	failing.get(responsesPath+"/"+id).assertField("status", "failed").assertField("error.code", "server_error")
}

func TestSuccessorRepeatsReasoningAndCallsWithAnotherClock(t *testing.T) {
	const call = `<tool_call>` + "\n" + `{"name": "visit", "arguments": {"city": "Lima"}}` + "\n" + `</tool_call>`
	const toolTemplate = `{{ strftime_now("%Y") }}{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]` +
		`{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}` +
		"<tool_call>\n" + `{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}` + "\n</tool_call>{% endfor %}{% endfor %}[assistant]"
	const body = `{"input":"Hi","background":true,"stream":true,"seed":1,"thinking_token_budget":3,"tools":[{"type":"function","name":"visit"}]}`
	fullOutput := fake.EncodeBytes("<think>one")
	fullOutput = append(append(fullOutput, fake.EncodeText("</think>")...), fake.EncodeBytes(call)...)
	script := fake.EmitTokens(fullOutput...)

	for stallTokenCount, lastEvent := range map[int]string{9: "reasoning_text.delta", len(fullOutput) - 20: "function_call_arguments.delta"} {
		t.Run(lastEvent, func(t *testing.T) {
			t.Parallel()
			redisURL := testenv.StartRedis(t).URL
			startServer := func(year int, script fake.Script) *fixture {
				return newBackgroundFixture(t, redisURL, Config{Now: newFixedClock(time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC))}, script).withBOS(toolTemplate)
			}
			expected := startServer(2030, script)
			undisturbed := expected.post(responsesPath, body).assertOK().assertField("response.output.*.type", jsonArray{"reasoning", "function_call"})
			expected.Close()

			owner, successor := startServer(2030, stallAfter(stallTokenCount, script)), startServer(2040, script)
			stream := owner.openStream(responsesPath, body)
			defer stream.Close()
			reader, actual := bufio.NewReader(stream), ""
			for !strings.Contains(actual, lastEvent) {
				actual += must(reader.ReadString('\n'))
			}
			owner.Drain()
			actual += string(must(io.ReadAll(reader)))

			runSpecificPattern := regexp.MustCompile(`(resp|rs|fc)_[a-z2-7]{26}|"failovers":\d`)
			assertEqual(t, "events", runSpecificPattern.ReplaceAllString(actual, ""), runSpecificPattern.ReplaceAllString(undisturbed.body, ""))
			continued := successor.engine.GetLastRequest()
			assertEqual(t, "the successor continues the sequence", continued.IsContinuation(), true)
			assertEqual(t, "the successor's prompt", continued.Prompt, expected.engine.GetLastRequest().Prompt)
		})
	}
}
