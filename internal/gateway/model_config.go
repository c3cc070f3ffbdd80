package gateway

import (
	"errors"
	"fmt"
	"strings"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// ModelConfig holds the settings of one served model.
type ModelConfig struct {
	ModelSource
	ServedNames []string // replace Model as the names that clients use
	// UsesOpenAIDefaults ignores the sampling defaults in generation_config.json.
	UsesOpenAIDefaults bool
	MinPrefillTokens   int
}

// GetName returns the model's primary name.
func (c ModelConfig) GetName() string { return c.listNames()[0] }

// listNames returns the names by which clients request the model. The first is the primary name.
func (c ModelConfig) listNames() []string {
	if len(c.ServedNames) == 0 {
		return []string{c.Model}
	}
	return c.ServedNames
}

// RemoteModelConfig holds the settings of a model whose workers are other processes.
type RemoteModelConfig struct {
	ModelConfig
	PrefillURLs, DecodeURLs, WorkerURLs []string
	MaxModelLen                         int    // 0 for the workers' context length
	Backend                             string // one of [ListBackends]
	HTTP                                HTTPWorkerOptions
	OpenAI                              OpenAIOptions
	VLLM                                VLLMOptions
}

func (c RemoteModelConfig) parseTargets() (targets []pool.Target, _ error) {
	for _, group := range []struct {
		flagName string
		role     engine.Role
		urls     []string
	}{{"--prefill", engine.Prefill, c.PrefillURLs}, {"--decode", engine.Decode, c.DecodeURLs}, {"--worker", pool.Both, c.WorkerURLs}} {
		for i, url := range group.urls {
			if strings.TrimSpace(url) == "" {
				continue // A trailing comma produces an empty item.
			}
			target, err := pool.ParseTarget(group.role, url)
			if err != nil {
				return nil, fmt.Errorf("%s number %d: %w", group.flagName, i+1, err)
			}
			targets = append(targets, target)
		}
	}
	if len(targets) == 0 {
		return nil, errors.New("it has no workers; give --prefill URL and --decode URL, or --worker URL; only kvrelay serve runs a model in its own process")
	}
	return targets, nil
}

// ValidateLocalModel rejects the settings of cfg that only a model with remote workers can apply.
func ValidateLocalModel(cfg RemoteModelConfig) error {
	if cfg.Backend != "native" {
		return fmt.Errorf("--engine %s cannot run in this process; give --worker URL", cfg.Backend)
	}
	_, err := newNativeDriver(cfg)
	return err
}

// A NameSet holds the served names of a list of models.
type NameSet map[string]bool

// AddModel adds the names of cfg, or returns an error if one is already in s.
func (s NameSet) AddModel(cfg ModelConfig) error {
	for _, name := range cfg.listNames() {
		if s[name] {
			return fmt.Errorf("the name %q is served twice; give each model a distinct --served-model-name", name)
		}
		s[name] = true
	}
	return nil
}

// A Model is a validated model that a [Server] can serve.
type Model struct {
	cfg     RemoteModelConfig
	targets []pool.Target
	driver  backendDriver // nil for a local model
	engines LocalEngines  // zero for a remote model
}

// LocalEngines are the two native engines that serve a model in this process.
type LocalEngines struct {
	Metadata        *ModelMetadata
	Prefill, Decode pool.Worker
}

// NewRemoteModel validates cfg and selects its backend. It performs no I/O.
func NewRemoteModel(cfg RemoteModelConfig) (model Model, err error) {
	model.cfg = cfg
	if model.driver, err = newBackendDriver(cfg); err == nil {
		model.targets, err = cfg.parseTargets()
	}
	return model, err
}

// NeedsModelFiles reports whether a gateway may read the files of a remote model. It never reads the weights.
func NeedsModelFiles(cfg RemoteModelConfig) (bool, error) {
	driver, err := newBackendDriver(cfg)
	return err == nil && driver.needsModelFiles(), err
}

// NewLocalModel returns a model that runs on engines. Once it is served, every later call
// of [Server.SetModels] must include it.
func NewLocalModel(cfg ModelConfig, engines LocalEngines, log zerolog.Logger) (Model, error) {
	return Model{cfg: RemoteModelConfig{ModelConfig: cfg}, engines: engines}, engines.Metadata.loadSamplingDefaults(cfg, log)
}

func (m Model) isLocal() bool { return m.driver == nil }

// GetBackend returns the value of --engine of a remote model.
func (m Model) GetBackend() string { return m.cfg.Backend }
