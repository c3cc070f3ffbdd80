package gateway

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/httpworker/openai"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

// OpenAIOptions holds the settings that only the openai backend accepts.
type OpenAIOptions struct {
	WorkerModels      []string // the workers' names for the model
	WorkerConcurrency int      // 0 for the number that a worker reports
}

// requireDefaults returns an error if any option is set. The drivers of other backends call it.
func (o OpenAIOptions) requireDefaults() error {
	if len(o.WorkerModels) > 0 || o.WorkerConcurrency != 0 {
		return errors.New("--worker-model and --worker-concurrency are for --engine openai")
	}
	return nil
}

// An openAIDriver connects a model to servers with an OpenAI-compatible API.
type openAIDriver struct {
	options HTTPWorkerOptions
	dialect *openai.Dialect
}

func newOpenAIDriver(cfg RemoteModelConfig) (backendDriver, error) {
	switch {
	case len(cfg.PrefillURLs)+len(cfg.DecodeURLs) > 0:
		return nil, errors.New("--engine openai has no hand-off, so give every server as --worker, not --prefill or --decode")
	case cfg.ChatTemplate != "" || cfg.UsesOpenAIDefaults:
		return nil, errors.New("with --engine openai the server applies the chat template and the sampling defaults, so remove --chat-template and --sampling-defaults")
	case cfg.OpenAI.WorkerConcurrency < 0:
		return nil, fmt.Errorf("--worker-concurrency is %d, expected a positive number", cfg.OpenAI.WorkerConcurrency)
	}
	mediaPolicy, err := cfg.HTTP.parseMediaPolicy()
	dialect := &openai.Dialect{ModelNames: cfg.OpenAI.WorkerModels, MaxRunning: cfg.OpenAI.WorkerConcurrency, MediaPolicy: mediaPolicy}
	if len(dialect.ModelNames) == 0 {
		dialect.ModelNames, dialect.AcceptsOnlyModel = slices.Compact(slices.Concat([]string{cfg.Model}, cfg.ServedNames)), true
	}
	return openAIDriver{cfg.HTTP, dialect}, errors.Join(err, cfg.VLLM.requireDefaults())
}

// loadMetadata reads no file: the model's name need not exist on the hub.
func (openAIDriver) loadMetadata(context.Context, driverEnvironment) (*ModelMetadata, error) {
	metadata := &ModelMetadata{}
	metadata.spec.ContextLen = openai.UnknownContextLen
	return metadata, nil
}

func (openAIDriver) needsModelFiles() bool { return false }

func (d openAIDriver) formatPoolSettings() string {
	return fmt.Sprintf("%q %t %d %q", d.dialect.ModelNames, d.dialect.AcceptsOnlyModel, d.dialect.MaxRunning, d.options.APIKey)
}

func (d openAIDriver) newPoolConfig(env driverEnvironment, _ *ModelMetadata) pool.Config {
	return d.options.newPoolConfig(env, d.dialect)
}

func (d openAIDriver) newBackend(env driverEnvironment, _ *ModelMetadata, cfg relay.Config) engine.Backend {
	return d.dialect.NewBackend(cfg, env.getCacheCounters())
}
