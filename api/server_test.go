package api

import (
	"encoding/json/v2"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"

	"kvrelay"

	"github.com/go-chi/chi/v5"
)

func TestOpenAPISpecIsValidCompleteAndServed(t *testing.T) {
	if err := getOpenAPISpec().Validate(t.Context()); err != nil {
		t.Error(err)
	}
	server := newFixture(t, fake.EmitTokens())
	assertEqual(t, "/openapi.yaml", server.get("/openapi.yaml").assertOK().body, kvrelay.OpenAPI)

	actualRoutes, expectedRoutes := map[string]bool{}, map[string]bool{}
	_ = chi.Walk(server.router, func(method, route string, _ http.Handler, _ ...func(http.Handler) http.Handler) error {
		actualRoutes[method+" "+strings.Replace(route, "*", "{id}", 1)] = true
		return nil
	})
	for path, item := range getOpenAPISpec().Paths.Map() {
		if len(item.Servers) > 0 {
			continue // The path is on the admin listener.
		}
		for method := range item.Operations() {
			expectedRoutes[method+" "+path] = true
		}
	}
	assertEqual(t, "routes", actualRoutes, expectedRoutes)
}

func TestModelsAreListedAndResolvedByName(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.get("/v1/models/").assertOK().assertField("data.*.id", jsonArray{fake.ModelName, "alias"}).assertField("data.0.max_model_len", fake.ContextLen)
	for _, id := range []string{"acme/tiny", "acme%2Ftiny", "acme/tiny/"} {
		server.get("/v1/models/"+id).assertOK().assertField("id", fake.ModelName)
	}
	for _, resp := range []*response{
		server.get("/v1/models/gpt-4"), server.get("/v1/models/%ff"), server.get("/tokenizer_info?model=gpt-4"),
		server.post(chatPath, `{"model":"gpt-4",`+helloMessages+`}`), server.post("/tokenize", `{"model":"gpt-4","prompt":"a"}`),
	} {
		resp.assertError(404, "model_not_found", "acme/tiny, alias").assertField("error.param", "model")
	}

	otherModel := fake.NewModel(&fake.Engine{TB: t, Script: fake.EmitText("other")})
	otherModel.Names = []string{"/models/other"}
	server.SetModels(fake.NewModel(server.engine), otherModel)
	server.get("/v1/models//models/other").assertOK()
	server.post(completionsPath, `{"prompt":"a"}`).assertError(400, "invalid_value", "'model' is required", "/models/other")
	server.post(completionsPath, `{"prompt":"a","model":"/models/other"}`).assertOK().assertField("choices.0.text", "other")
}

func TestUnknownURLsAndMethodsAreRejected(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.post("/chat/completions", `{}`).assertError(404, "unknown_url", "/v1").assertField("error.param", nil)
	assertEqual(t, "Allow", server.get(chatPath).assertError(405, "method_not_allowed").header.Get("Allow"), "POST")
	assertEqual(t, "Allow", server.post("/health/", "").assertError(405, "method_not_allowed").header.Get("Allow"), "GET")
	server.sendRequest(server.newRequest("BREW", "/nowhere", "")).assertError(404, "unknown_url")
}

func TestAPIKeysAuthenticateAndIsolateCaches(t *testing.T) {
	server := newFixtureWithConfig(t, Config{Keys: []string{"red-key", "blue-key"}}, fake.EmitTokens())
	for _, publicPath := range []string{"/health", "/ready", "/openapi.yaml"} {
		server.get(publicPath).assertOK()
	}
	for _, header := range []string{"", "Bearer", "Bearer red", "Bearer red-key2", "Basic red-key", "red-key"} {
		for _, path := range []string{completionsPath, chatPath, responsesPath, "/tokenize", "/detokenize"} {
			server.post(path, `{}`, "Authorization", header).assertError(401, "invalid_api_key")
		}
		for _, path := range []string{"/v1/models", "/v1/models/alias", "/tokenizer_info"} {
			server.get(path, "Authorization", header).assertError(401, "invalid_api_key")
		}
	}

	getRootHash := func(server *fixture, header, salt string) [32]byte {
		server.post(completionsPath, `{"prompt":"a","cache_salt":"`+salt+`"}`, "Authorization", header).assertOK()
		return server.engine.GetLastRequest().RootHash
	}
	redRootHash := getRootHash(server, "Bearer red-key", "")
	if redRootHash == getRootHash(server, "Bearer blue-key", "") || redRootHash == getRootHash(server, "Bearer red-key", "salt") {
		t.Error("another key or salt shares the cache")
	}
	reordered := newFixtureWithConfig(t, Config{Keys: []string{"blue-key", "red-key"}}, fake.EmitTokens())
	assertEqual(t, "root hash on another gateway", getRootHash(reordered, "bearer  red-key", ""), redRootHash)
}

func TestOnlyAllowedOriginsAreAccepted(t *testing.T) {
	const appOrigin = "https://app.example"
	server := newFixtureWithConfig(t, Config{Keys: []string{"k"}, AllowedOrigins: []string{"https://App.example/"}}, fake.EmitTokens())
	postFromOrigin := func(origin string) *response {
		return server.post(completionsPath, `{"prompt":"a"}`, "Origin", origin, "Authorization", "Bearer k")
	}
	assertEqual(t, "allowed origin", postFromOrigin(appOrigin).assertOK().header.Get("Access-Control-Allow-Origin"), appOrigin)
	postFromOrigin("http://localhost").assertOK()
	for _, origin := range []string{"https://other.example", appOrigin + ".other.example", "http://localhost:3000", "null"} {
		postFromOrigin(origin).assertError(403, "origin_not_allowed", origin)
	}

	preflight := server.sendRequest(server.newRequest(http.MethodOptions, chatPath, "",
		"Origin", appOrigin, "Access-Control-Request-Method", "POST", "Access-Control-Request-Headers", "authorization,x-stainless-os")).assertOK()
	assertEqual(t, "allowed headers", preflight.header.Get("Access-Control-Allow-Headers"), "Authorization, X-Stainless-Os")

	newFixture(t, fake.EmitTokens()).get("/v1/models", "Origin", appOrigin).assertError(403, "origin_not_allowed")
	newFixtureWithConfig(t, Config{AllowedOrigins: []string{"*"}}, fake.EmitTokens()).get("/v1/models", "Origin", appOrigin).assertOK()
}

func TestKeylessLoopbackServerValidatesHost(t *testing.T) {
	server := newFixtureWithConfig(t, Config{IsLoopback: true}, fake.EmitTokens())
	for _, host := range []string{"localhost:8000", "LOCALHOST", "127.0.0.1:8000", "[::1]:8000", "0.0.0.0:8000", "app.localhost"} {
		server.get("/v1/models", "Host", host).assertOK()
	}
	for _, host := range []string{"other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "192.0.2.1"} {
		server.get("/v1/models", "Host", host, "Origin", "http://"+host).assertError(403, "host_not_allowed")
	}
	newFixture(t, fake.EmitTokens()).get("/v1/models", "Host", "api.example").assertOK()
	newFixtureWithConfig(t, Config{IsLoopback: true, Keys: []string{"k"}}, fake.EmitTokens()).get("/v1/models", "Host", "api.example", "Authorization", "Bearer k").assertOK()
}

func TestRequestLogsOneLineWithoutSecrets(t *testing.T) {
	server := newFixtureWithConfig(t, Config{Keys: []string{"secret-key"}}, fake.EmitText("secret"))
	readLogFields := func(r *response) jsonObject {
		t.Helper()
		line, fields := <-server.logLines, jsonObject{}
		if err := json.Unmarshal([]byte(line), &fields); err != nil || strings.Contains(line, "secret") {
			t.Errorf("logged %s (%v)", line, err)
		}
		if r.status != http.StatusOK && strings.Contains(r.body, "secret") {
			t.Errorf("the error quotes the request: %s", r.body)
		}
		assertEqualJSON(t, "id and status", jsonArray{fields["id"], fields["status"]}, jsonArray{r.header.Get("X-Request-Id"), r.status})
		return fields
	}
	postCompletion := func(body string) *response {
		return server.post(completionsPath+"?key=secret", body, "Authorization", "Bearer secret-key")
	}

	fields := readLogFields(postCompletion(`{"prompt":"secret","user":"secret","stream":true}`))
	assertEqual(t, "fields", slices.Sorted(maps.Keys(fields)),
		strings.Fields(`blocks_bad blocks_loaded cached_tokens completion_tokens failovers first_token_ms id legs level message method
			model ms outcome path preemptions prompt_tokens queue_ms status tenant tokens_recomputed`))
	assertEqualJSON(t, "completion_tokens", fields["completion_tokens"], 7)
	readLogFields(postCompletion(`{"prompt":{"a":"secret"}}`))
	readLogFields(postCompletion(`{"prompt":"a","n":"secret"}`))
	readLogFields(postCompletion(`{"prompt":"secret`))
	readLogFields(server.get("/v1/models", "Authorization", "Bearer secret-typo"))
	assertEqual(t, "a probe's level", readLogFields(server.get("/health"))["level"], "debug")

	server.updateModel(func(model *inference.Model) {
		model.Engine = &fake.Engine{TB: t, Script: fake.ReturnError(errors.New("the disk is full"))}
	})
	fields = readLogFields(postCompletion(`{"prompt":"secret"}`))
	assertEqual(t, "level and error of an internal error", jsonArray{fields["level"], fields["error"]}, jsonArray{"error", "the disk is full"})
	assertEqual(t, "remaining log lines", len(server.logLines), 0)
}
