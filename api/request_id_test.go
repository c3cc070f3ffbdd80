package api

import (
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/inference/fake"
	"kvrelay/internal/quota"
)

func TestValidRequestIDIsKeptInHeaderAndLog(t *testing.T) {
	server := newFixtureWithConfig(t, Config{Keys: []string{"key"}}, fake.EmitTokens())
	for _, test := range []struct {
		method, path, body, key, requestID string
		expectedStatus                     int
	}{
		{http.MethodPost, completionsPath, `{"prompt":"a"}`, "key", "f47ac10b-58cc-4372-a567-0e02b2c3d479", 200},
		{http.MethodPost, chatPath, `{"stream":true,` + helloMessages + `}`, "key", "Root=1-67891233", 200},
		{http.MethodPost, responsesPath, `{"input":"a"}`, "key", "aGk+/w==", 200},
		{http.MethodPost, "/v1/messages", `{"max_tokens":1,` + helloMessages + `}`, "key", "job_7:step.2@host", 200},
		{http.MethodPost, "/v1/messages", `{`, "key", "a", 400},
		{http.MethodPost, chatPath, `{}`, "wrong", strings.Repeat("x", 128), 401},
		{http.MethodGet, "/nowhere", "", "key", "0", 404},
		{http.MethodGet, "/health", "", "", "probe", 200},
	} {
		resp := server.sendRequest(server.newRequest(test.method, test.path, test.body, "X-Api-Key", test.key, "X-Request-Id", test.requestID))
		assertEqual(t, "status, header and log field of "+test.path,
			jsonArray{resp.status, resp.header.Get("X-Request-Id"), gjson.Get(<-server.logLines, "id").Str},
			jsonArray{test.expectedStatus, test.requestID, test.requestID})
		if test.path == "/v1/messages" {
			assertEqual(t, "Request-Id", resp.header.Get("Request-Id"), test.requestID)
		}
		if test.expectedStatus == 200 && strings.Contains(resp.body, test.requestID) {
			t.Errorf("the body for %s contains the request id: %s", test.path, resp.body)
		}
	}
}

func TestInvalidRequestIDIsReplaced(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	for _, requestID := range []string{"", strings.Repeat("x", 129), "a b", "a,b", `a"b`, "<b>", "a\tb", "é", "a\xff", "%0a"} {
		resp := server.post(completionsPath, `{"prompt":"a"}`, "X-Request-Id", requestID).assertOK()
		actual := resp.header.Get("X-Request-Id")
		assertEqual(t, "length of the replacement for "+requestID, len(actual), 26)
		assertEqual(t, "log field", gjson.Get(<-server.logLines, "id").Str, actual)
		resp.assertField("id", "cmpl-"+actual)
	}
}

func TestRequestIDSelectsNoStoredResponseOrSeed(t *testing.T) {
	server := newStoringFixture(t, "")
	server.SetKeys([]string{"red", "blue"}, quota.Limits{}, nil)
	firstID := server.createTurn("", `"first"`, "X-Api-Key", "red")
	responseIDs := map[string]bool{firstID: true}
	for _, key := range []string{"red", "red", "blue"} {
		responseIDs[server.createTurn("", `"second"`, "X-Api-Key", key, "X-Request-Id", strings.TrimPrefix(firstID, "resp_"))] = true
	}
	assertEqual(t, "distinct response ids", len(responseIDs), 4)
	server.get(responsesPath+"/"+firstID+"/input_items", "X-Api-Key", "red").assertOK().assertField("data.0.content.0.text", "first")
	assertEqual(t, "status for another tenant", server.get(responsesPath+"/"+firstID, "X-Api-Key", "blue").status, 404)
	seeds := map[uint64]bool{}
	requests, _ := server.engine.GetRequests()
	for _, req := range requests {
		seeds[req.Seed] = true
	}
	assertEqual(t, "distinct seeds", len(seeds), 4)
}
