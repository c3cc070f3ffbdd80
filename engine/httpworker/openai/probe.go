package openai

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
)

// UnknownContextLen is the context length of a server that reports none. That server enforces its own.
const UnknownContextLen = 1 << 21

// ProbeServer implements [httpworker.Dialect]. /v1/models is the only health check that all servers have.
func (d *Dialect) ProbeServer(ctx context.Context, client *httpworker.Client, previous httpworker.ServerState) (state httpworker.ServerState, err error) {
	body, err := client.FetchEndpoint(ctx, "/v1/models", nil)
	if err != nil {
		return state, err
	}
	card, warnings, err := d.findModel(gjson.GetBytes(body, "data").Array())
	if err != nil {
		return state, err
	}
	weights := identifyWeights(card)
	state = httpworker.ServerState{
		Model: card.Get("id").Str, Store: engine.StorePrivate, LacksProgress: true, Warnings: warnings, Status: previous.Status,
		Info: engine.Info{
			Fingerprint: engine.Fingerprint{Weights: weights}, Namespace: weights, BlockSize: 1,
			ContextLen: cmp.Or(httpworker.ReadCount(card.Get("max_model_len")), httpworker.ReadCount(card.Get("meta.n_ctx")), UnknownContextLen),
		},
	}
	if !state.IsSameInstance(&previous) {
		state.Status.MaxRunning, err = d.fetchMaxRunning(ctx, client, card)
	}
	return state, err
}

func (d *Dialect) findModel(cards []gjson.Result) (card gjson.Result, warnings []string, _ error) {
	var ids []string
	for _, card := range cards {
		ids = append(ids, card.Get("id").Str)
	}
	if len(ids) == 0 || slices.Contains(ids, "") {
		return card, nil, engine.NewConfigError("/v1/models lists no model; load one, and check that the server has an OpenAI-compatible API")
	}
	for _, name := range d.ModelNames {
		for _, id := range []string{name, name + ":latest"} { // Ollama adds the default tag.
			if i := slices.Index(ids, id); i >= 0 {
				return cards[i], nil, nil
			}
		}
	}
	if d.AcceptsOnlyModel && len(cards) == 1 {
		return cards[0], []string{fmt.Sprintf("the worker's only model, %.200q, is served as %q; set --worker-model to the worker's name for it, so that a worker with another model is refused", ids[0], d.ModelNames[0])}, nil
	}
	const maxListedCount = 10
	return card, nil, engine.NewConfigError("the server has the models %.200q, expected one of %q; set --worker-model to the server's name for the model",
		ids[:min(len(ids), maxListedCount)], d.ModelNames)
}

// identifyWeights prefers llama-server's description of its file, which does not depend on the file's path or alias.
func identifyWeights(card gjson.Result) string {
	if meta := card.Get("meta"); meta.Get("n_params").Exists() {
		return fmt.Sprintf("%d parameters in %d bytes, vocabulary of %d", meta.Get("n_params").Int(), meta.Get("size").Int(), meta.Get("n_vocab").Int())
	}
	return cmp.Or(card.Get("root").Str, card.Get("id").Str)
}

// fetchMaxRunning returns 0 if the number is unknown. llama-server reports it as its slot count.
func (d *Dialect) fetchMaxRunning(ctx context.Context, client *httpworker.Client, card gjson.Result) (int, error) {
	if d.MaxRunning > 0 || card.Get("owned_by").Str != "llamacpp" {
		return d.MaxRunning, nil
	}
	properties, err := client.FetchOptionalEndpoint(ctx, "/props")
	return httpworker.ReadCount(gjson.GetBytes(properties, "total_slots")), err
}
