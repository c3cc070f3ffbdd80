package vllm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strconv"
	"strings"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	prommodel "github.com/prometheus/common/model"
	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
)

const (
	// testedRelease is the minor release of vLLM that this package is tested with.
	testedRelease = "0.36"
	reportPath    = "/kvrelay/report"
)

// ProbeServer implements [httpworker.Dialect].
func (d *Dialect) ProbeServer(ctx context.Context, client *httpworker.Client, previous httpworker.ServerState) (state httpworker.ServerState, err error) {
	if _, err := client.FetchEndpoint(ctx, "/health", nil); err != nil {
		return state, err
	}
	card, err := d.findModel(ctx, client)
	if err != nil {
		return state, err
	}
	families, err := fetchMetrics(ctx, client)
	if err != nil {
		return state, err
	}
	state = httpworker.ServerState{
		Model: card.ID, StartTime: families.sumSeries("process_start_time_seconds"), Status: families.getStatus(), Store: families.getStoreState(),
		Description: previous.Description, Tasks: previous.Tasks,
	}
	families.updateSaveState(&state, &previous)
	if d.UsesNIXL {
		state.Store = engine.StoreUp
	}
	if !state.IsSameInstance(&previous) {
		if state.Tasks, err = discoverTasks(ctx, client); err != nil {
			return state, err
		}
		if err := d.compareTokenizers(ctx, client, card.ID); err != nil {
			return state, err
		}
		if state.Description, state.Warnings, err = fetchReport(ctx, client); err != nil {
			return state, err
		}
		state.Warnings = append(state.Warnings, d.listFlagWarnings(gjson.ParseBytes(state.Description))...)
		if err := d.compareTemplates(ctx, client, &state); err != nil {
			return state, err
		}
	}
	report := gjson.ParseBytes(state.Description)
	state.Info, state.KVBytesPerToken = buildInfo(card, families.getCacheSetting("block_size"), report), httpworker.ReadCount(report.Get("kv_bytes_per_token"))
	return state, nil
}

// fetchReport returns the report of kvrelay's Python package, or nil if the server has none, and warnings for its operator.
func fetchReport(ctx context.Context, client *httpworker.Client) (report []byte, warnings []string, err error) {
	versionBody, err := client.FetchOptionalEndpoint(ctx, "/version")
	if err != nil {
		return nil, nil, err
	}
	if version := cmp.Or(gjson.GetBytes(versionBody, "version").Str, "unknown"); !strings.HasPrefix(version, testedRelease+".") {
		warnings = append(warnings, fmt.Sprintf("the worker's vLLM version is %.40s, but this gateway is tested only with vLLM %s.x: "+
			"requests may fail, and a failover may change the answer", version, testedRelease))
	}
	if report, err = client.FetchOptionalEndpoint(ctx, reportPath); err == nil && report == nil {
		warnings = append(warnings, "the worker has no "+reportPath+", so its weights are identified only by their path and its failovers have no forced prefix; "+
			"install kvrelay-vllm, and start vLLM with --middleware kvrelay_vllm.worker_report.ReportMiddleware")
	}
	return report, warnings, err
}

// buildInfo uses the properties that vLLM's own API has where report has none.
func buildInfo(card modelCard, blockSize int, report gjson.Result) engine.Info {
	weights := cmp.Or(report.Get("weights").Str, card.Root)
	if card.adapterPath != "" {
		weights += " with " + card.adapterPath
	}
	return engine.Info{
		Fingerprint: engine.Fingerprint{
			Weights: weights, IsBatchInvariant: report.Get("batch_invariant").Bool(), CanForcePrefix: report.Get("forced_prefix").Bool(),
		},
		Namespace: cmp.Or(report.Get("namespace").Str, fmt.Sprintf("%s/%d/%d", weights, blockSize, card.MaxModelLen)),
		BlockSize: blockSize, ContextLen: card.MaxModelLen,
	}
}

type modelCard struct {
	ID          string `json:"id"`
	Root        string `json:"root"`   // the hub id or directory that the model was loaded from
	Parent      string `json:"parent"` // set for a LoRA adapter
	MaxModelLen int    `json:"max_model_len"`

	adapterPath string // if it is set, Root is that of the base model
}

func (d *Dialect) findModel(ctx context.Context, client *httpworker.Client) (modelCard, error) {
	body, err := client.FetchEndpoint(ctx, "/v1/models", nil)
	if err != nil {
		return modelCard{}, err
	}
	var modelList struct {
		Data []modelCard `json:"data"`
	}
	if json.Unmarshal(body, &modelList) != nil || len(modelList.Data) == 0 {
		return modelCard{}, engine.NewConfigError("/v1/models lists no model, so the server is not vLLM")
	}
	for _, name := range d.ModelNames {
		if i := slices.IndexFunc(modelList.Data, func(c modelCard) bool { return c.ID == name || c.Root == name }); i >= 0 {
			card := modelList.Data[i]
			if baseCard := modelList.Data[0]; card.Parent != "" { // An adapter's output depends on its base model.
				card.adapterPath, card.Root, card.MaxModelLen = card.Root, baseCard.Root, baseCard.MaxModelLen
			}
			return card, nil
		}
	}
	return modelCard{}, engine.NewConfigError("the server has model %.200q, expected %q; start vLLM with that model, --served-model-name, or for an adapter --lora-modules",
		modelList.Data[0].ID, d.ModelNames[0])
}

// compareTokenizers detects a different model under the expected name, for which the gateway's token ids would be wrong.
func (d *Dialect) compareTokenizers(ctx context.Context, client *httpworker.Client, model string) error {
	if d.Tokenizer == nil {
		return nil
	}
	const sampleText = "The harbour's 12,345 cranes weren't idle:\n\n\tfor (i = 0; i < n; i++) {}  Grüße, 世界 🌊"
	tokenIDs, err := fetchTokenIDs(ctx, client, model, fmt.Appendf(nil, `{"prompt":%s}`, httpworker.QuoteJSON(sampleText)))
	if err != nil {
		return err
	}
	if !slices.Equal(tokenIDs, d.Tokenizer.Encode(sampleText, false)) {
		return engine.NewConfigError("the server's tokenizer differs from the gateway's; configure both with the same model, or use --mode passthrough")
	}
	return nil
}

// metricFamilies is vLLM's parsed /metrics, by name. With data parallelism a family has one series per engine.
type metricFamilies map[string]*dto.MetricFamily

func fetchMetrics(ctx context.Context, client *httpworker.Client) (metricFamilies, error) {
	body, err := client.FetchEndpoint(ctx, "/metrics", nil)
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(prommodel.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(body))
	if err != nil || len(families["vllm:cache_config_info"].GetMetric()) == 0 {
		return nil, engine.NewConfigError("/metrics has no vllm:cache_config_info; start vLLM without --disable-log-stats")
	}
	return families, nil
}

// sumSeries sums the gauge values, or the histogram sample counts, of the family name.
func (f metricFamilies) sumSeries(name string) (sum float64) {
	for _, series := range f[name].GetMetric() {
		sum += series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount()) + series.GetHistogram().GetSampleCountFloat()
	}
	return sum
}

func (f metricFamilies) getCacheSetting(name string) (value int) {
	for _, label := range f["vllm:cache_config_info"].GetMetric()[0].GetLabel() {
		if label.GetName() == name {
			value, _ = strconv.Atoi(label.GetValue())
		}
	}
	return value
}

func (f metricFamilies) getStatus() engine.Status {
	const usageMetric = "vllm:kv_cache_usage_perc" // from 0 to 1
	pageCount := f.getCacheSetting("num_gpu_blocks")
	return engine.Status{
		Running: int(f.sumSeries("vllm:num_requests_running")), Waiting: int(f.sumSeries("vllm:num_requests_waiting")),
		Pages: pageCount, PagesInUse: int(float64(pageCount) * f.sumSeries(usageMetric) / float64(max(1, len(f[usageMetric].GetMetric())))),
		Progress: uint64(f.sumSeries("vllm:iteration_tokens_total")),
	}
}

// getStoreState reads the connector's series. vllm:kvrelay_store_up is absent until the engine's first step.
func (f metricFamilies) getStoreState() engine.StoreState {
	const storeUpMetric = "vllm:kvrelay_store_up"
	switch {
	case f["vllm:kvrelay_kv_blocks_loaded_total"] == nil:
		return engine.StorePrivate
	case f.sumSeries(storeUpMetric) < float64(len(f[storeUpMetric].GetMetric())):
		return engine.StoreDown
	}
	return engine.StoreUp
}
