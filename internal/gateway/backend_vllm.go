package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/tidwall/gjson"
	"golang.org/x/sync/errgroup"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/httpworker/vllm"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/internal/hub"
)

// VLLMOptions holds the settings that only the vLLM backend accepts.
type VLLMOptions struct {
	Mode    string // "auto", "tokens" or "passthrough"
	HandOff string // "store" or "nixl"
	LoRA    string
}

// requireDefaults returns an error if any option differs from its default. The drivers of other backends call it.
func (o VLLMOptions) requireDefaults() error {
	if o.Mode != "auto" || o.HandOff != "store" || o.LoRA != "" {
		return errors.New("--lora, --mode and --hand-off are for --engine vllm")
	}
	return nil
}

// vllmMaxContextLen is the context length until a worker reports its own. The
// value in config.json is not an upper bound, because RoPE scaling can exceed it.
const vllmMaxContextLen = 1 << 21

// A vllmDriver connects a model to vLLM servers.
type vllmDriver struct {
	cfg         RemoteModelConfig
	mediaPolicy httpworker.MediaPolicy
}

func newVLLMDriver(cfg RemoteModelConfig) (backendDriver, error) {
	mediaPolicy, err := cfg.HTTP.parseMediaPolicy()
	return &vllmDriver{cfg, mediaPolicy}, cmp.Or(err, cfg.OpenAI.requireDefaults())
}

func (d *vllmDriver) needsModelFiles() bool { return d.cfg.VLLM.Mode != "passthrough" }

func (d *vllmDriver) formatPoolSettings() string {
	return fmt.Sprintf("%s %q %t %q", d.cfg.VLLM.HandOff, d.listWorkerModelNames(), d.requiresSameTemplate(), d.cfg.HTTP.APIKey)
}

// requiresSameTemplate reports whether nothing in the settings asks for the gateway's template over the workers'.
func (d *vllmDriver) requiresSameTemplate() bool {
	return d.cfg.VLLM.Mode == "auto" && d.cfg.ChatTemplate == ""
}

// getHTTPOptions makes the worker secret the default API key. Only vLLM gets it, because another server may be a third party's.
func (d *vllmDriver) getHTTPOptions(env driverEnvironment) HTTPWorkerOptions {
	options := d.cfg.HTTP
	options.APIKey = cmp.Or(options.APIKey, env.workerSecret)
	return options
}

func (d *vllmDriver) newPoolConfig(env driverEnvironment, metadata *ModelMetadata) pool.Config {
	return d.getHTTPOptions(env).newPoolConfig(env, d.newDialect(metadata))
}

func (d *vllmDriver) newBackend(env driverEnvironment, metadata *ModelMetadata, cfg relay.Config) engine.Backend {
	return d.newDialect(metadata).NewBackend(cfg, env.getCacheCounters())
}

func (d *vllmDriver) newDialect(metadata *ModelMetadata) *vllm.Dialect {
	dialect := &vllm.Dialect{ModelNames: d.listWorkerModelNames(), UsesNIXL: d.cfg.VLLM.HandOff == "nixl", MediaPolicy: d.mediaPolicy}
	if metadata.Processor != nil {
		dialect.Tokenizer = metadata.Processor.Tokenizer
		if d.cfg.ChatTemplate == "" {
			dialect.Processor, dialect.RequiresSameTemplate = metadata.Processor, d.requiresSameTemplate()
		}
	}
	return dialect
}

// listWorkerModelNames returns the names under which a worker may serve the model.
func (d *vllmDriver) listWorkerModelNames() []string {
	if d.cfg.VLLM.LoRA != "" {
		return []string{d.cfg.VLLM.LoRA} // The base model must not serve the adapter's requests.
	}
	modelID, _, _ := strings.Cut(strings.TrimSpace(d.cfg.Model), "@")
	return append(slices.Clone(d.cfg.ServedNames), modelID, strings.TrimSuffix(modelID, "/"))
}

// loadMetadata also selects the mode. In passthrough mode the result has no Processor.
func (d *vllmDriver) loadMetadata(ctx context.Context, env driverEnvironment) (*ModelMetadata, error) {
	cfg := d.cfg
	mode, reason := cfg.VLLM.Mode, "set by --mode"
	if mode == "auto" && d.hasPoolingWorker(ctx, env) {
		mode, reason = "passthrough", "the model computes embeddings or scores"
	}
	var metadata *ModelMetadata
	if mode != "passthrough" {
		var unsupportedReason, err error
		metadata, unsupportedReason, err = d.checkTokensMode(ctx, env.getHubOptions())
		if err == nil && unsupportedReason == nil && d.requiresSameTemplate() {
			unsupportedReason = d.compareWorkerTemplates(ctx, env, metadata)
		}
		switch {
		case err != nil:
			return nil, fmt.Errorf("%w (--mode passthrough needs none of the model's files)", err)
		case mode == "tokens" && metadata == nil:
			return nil, fmt.Errorf("model %q cannot be served with --mode tokens: %w", cfg.Model, unsupportedReason)
		case mode == "tokens" && unsupportedReason != nil:
			reason += ", although " + unsupportedReason.Error()
		case mode == "auto" && unsupportedReason != nil:
			mode, reason = "passthrough", unsupportedReason.Error()
		case mode == "auto":
			mode, reason = "tokens", "the gateway supports the model's tokenizer and chat template"
		}
	}
	if mode == "passthrough" {
		if cfg.ChatTemplate != "" || cfg.MaxModelLen != 0 {
			return nil, fmt.Errorf("model %q is in passthrough mode (%s), so give --chat-template and --max-model-len to vLLM, not to the gateway", cfg.Model, reason)
		}
		if cfg.UsesOpenAIDefaults {
			return nil, fmt.Errorf("model %q is in passthrough mode (%s), so give vLLM --generation-config vllm instead of the gateway's --sampling-defaults", cfg.Model, reason)
		}
		metadata = &ModelMetadata{}
	}
	metadata.spec.ContextLen = vllmMaxContextLen
	env.log.Info().Str("model", cfg.Model).Str("mode", mode).Str("why", reason).Str("hand_off", cfg.VLLM.HandOff).Msg("chose the mode for vLLM")
	return metadata, nil
}

// hasPoolingWorker reports whether a worker that answers in time has a model that generates no text. Pooling
// requests are forwarded in either mode, so this only spares the gateway the model's files.
func (d *vllmDriver) hasPoolingWorker(ctx context.Context, env driverEnvironment) bool {
	var isFound atomic.Bool
	_ = d.queryWorkers(ctx, env, func(ctx context.Context, client *httpworker.Client) error {
		isPooling, err := vllm.IsPoolingServer(ctx, client)
		isFound.CompareAndSwap(false, isPooling)
		return err
	})
	return isFound.Load()
}

// compareWorkerTemplates returns an error if a worker renders the chat template differently from the gateway. A worker
// that does not answer in time is compared when it joins the pool.
func (d *vllmDriver) compareWorkerTemplates(ctx context.Context, env driverEnvironment, metadata *ModelMetadata) error {
	return d.queryWorkers(ctx, env, func(ctx context.Context, client *httpworker.Client) error {
		if difference, _ := d.newDialect(metadata).FindTemplateDifference(ctx, client); difference != "" {
			return errors.New(difference)
		}
		return nil
	})
}

// queryWorkers calls query concurrently for each target, with a timeout, and returns the first error.
func (d *vllmDriver) queryWorkers(ctx context.Context, env driverEnvironment, query func(context.Context, *httpworker.Client) error) error {
	const timeout = 5 * time.Second
	if env.isOffline {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	targets, _ := d.cfg.parseTargets() // NewRemoteModel has validated them.
	var group errgroup.Group
	for _, target := range targets {
		group.Go(func() error {
			client := httpworker.NewClient(d.getHTTPOptions(env).newWorkerConfig(env, nil), pool.Endpoint{URL: target.URL, Address: target.URL.Host})
			defer client.CloseIdleConnections()
			if err := query(ctx, client); err != nil {
				return fmt.Errorf("%s: %w", target.URL, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// checkTokensMode returns the model's metadata, or nil if it does not load, and an
// unsupportedReason if tokens mode would support less than vLLM's own processing.
// A download failure is returned as err, not unsupportedReason, so that a network
// error cannot change the selected mode.
func (d *vllmDriver) checkTokensMode(ctx context.Context, options hub.Options) (metadata *ModelMetadata, unsupportedReason, err error) {
	var configJSON gjson.Result
	metadata = &ModelMetadata{}
	options.CheckConfig = func(data []byte) error {
		configJSON = gjson.Parse(strings.TrimPrefix(string(data), "\ufeff"))
		return nil
	}
	metadata.Directory, err = hub.Resolve(ctx, d.cfg.Model, options)
	switch {
	case errors.Is(err, hub.MissingFileError("tokenizer.json")):
		return nil, errors.New("the model has no tokenizer.json"), nil
	case err != nil:
		return nil, nil, err
	}
	if unsupportedReason = metadata.loadProcessor(d.cfg.ChatTemplate); unsupportedReason != nil {
		return nil, unsupportedReason, nil
	}
	metadata.spec.VocabSize = int(cmp.Or(configJSON.Get("vocab_size").Int(), configJSON.Get("text_config.vocab_size").Int()))
	if metadata.spec.VocabSize <= 0 {
		return nil, errors.New("config.json has no vocab_size"), nil
	}
	for key := range configJSON.ForEach {
		for _, modality := range []string{"vision", "visual", "image", "video", "audio"} {
			if strings.Contains(key.Str, modality) {
				return metadata, fmt.Errorf("the model is multimodal: config.json has %.40q", key.Str), nil
			}
		}
	}
	_, unsupportedReason = metadata.Processor.GetOutputFormat()
	return metadata, unsupportedReason, nil
}
