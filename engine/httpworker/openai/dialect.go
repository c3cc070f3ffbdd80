// Package openai is the [httpworker.Dialect] of any server with an OpenAI-compatible API,
// such as llama-server, Ollama and SGLang.
//
// It relies only on /v1/models and the endpoint that a client calls. So there is no hand-off, the
// server's cache is not isolated between tenants, and no other worker continues a stream that has started.
package openai

import (
	"maps"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/relay"
	"kvrelay/internal/rawjson"
	"kvrelay/internal/telemetry"
)

// A Dialect holds the settings of one model's servers.
type Dialect struct {
	// ModelNames are the accepted names of the model, in order of preference.
	ModelNames []string
	// AcceptsOnlyModel also accepts a server that has exactly one model, under any name.
	AcceptsOnlyModel bool
	// MaxRunning is the number of requests that one server runs concurrently. 0 means the number that it reports, if any.
	MaxRunning  int
	MediaPolicy httpworker.MediaPolicy
}

// NewBackend returns the backend of relayConfig.Pool, whose workers must all be [httpworker.Worker]s of this dialect.
func (d *Dialect) NewBackend(relayConfig relay.Config, counters *telemetry.CacheCounters) engine.Backend {
	return engine.Backend{Forwarder: &httpworker.Model{Relay: relay.New(relayConfig), Pool: relayConfig.Pool, Dialect: d, Counters: counters}}
}

// PlanRequest implements [httpworker.Dialect].
func (d *Dialect) PlanRequest(req *engine.ForwardRequest) (httpworker.RequestPlan, error) {
	return httpworker.RequestPlan{ForbidsReplay: true}, d.validateRequest(req)
}

// BuildRequest implements [httpworker.Dialect]. It removes the fields that only the gateway may act on.
func (d *Dialect) BuildRequest(input httpworker.StageInput) []byte {
	patch := httpworker.JSONPatch{"model": httpworker.QuoteJSON(input.Model), "cache_salt": nil, "priority": nil}
	maps.Copy(patch, input.Patch)
	return patch.Apply(input.Body)
}

func (d *Dialect) validateRequest(req *engine.ForwardRequest) error {
	const unsupported = "is not supported by this model's server"
	if !req.IsGeneration() && !engine.IsPoolingPath(req.Path) {
		return httpworker.NewParamError("model", "names a model whose server does not count or return tokens, so %s is not available", req.Path)
	}
	body := rawjson.ParseObject(req.Body)
	for _, param := range listRejectedFields(req.Path) {
		if body.Get(param).Type != gjson.Null {
			return httpworker.NewParamError(param, unsupported+": omit it")
		}
	}
	// llama-server reports the usage of only one choice, and Ollama ignores n.
	if body.Get("n").Int() > 1 {
		return httpworker.NewParamError("n", "above 1 "+unsupported+": send one request for each choice")
	}
	if req.Path == engine.PathCompletions && engine.CountPrompts(body.GetRaw("prompt")) > 1 {
		return httpworker.NewParamError("prompt", "as a list of prompts "+unsupported+": send one request for each")
	}
	if req.IsGeneration() {
		for _, param := range []string{"messages", "input", "system"} {
			if err := d.MediaPolicy.ValidateMessages(param, body.GetRaw(param)); err != nil {
				return err
			}
		}
	}
	return nil
}

func listRejectedFields(path string) []string {
	if engine.IsPoolingPath(path) { // These are vLLM's, and another server would ignore them.
		return []string{"truncate_prompt_tokens", "truncation_side", "add_special_tokens", "use_activation", "instruction", "max_tokens_per_query", "max_tokens_per_doc"}
	}
	return []string{
		"previous_response_id", "conversation", "session_params", "id_slot", // state on the server, which has no tenants
		"lora", "lora_path", // other weights
		"n_cmpl",                                                         // llama-server's name for n
		"kv_transfer_params", "bootstrap_host", "custom_logit_processor", // a peer to connect to, or code to run
	}
}
