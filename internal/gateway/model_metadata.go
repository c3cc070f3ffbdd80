package gateway

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/rs/zerolog"

	"kvrelay/internal/chat"
	"kvrelay/internal/hub"
	"kvrelay/internal/modelspec"
)

// ModelMetadata is everything that a gateway needs of a model, which excludes the weights.
type ModelMetadata struct {
	Directory string
	Processor *chat.Processor // nil in passthrough mode

	spec             modelspec.Config
	stopIDs          []int32
	samplingDefaults modelspec.SamplingDefaults
}

// GetSpec returns the model's config.json.
func (m *ModelMetadata) GetSpec() modelspec.Config { return m.spec }

// A ModelSource locates the files of a model.
type ModelSource struct {
	Model        string // hub id or directory
	ChatTemplate string // path of a template that replaces the model's, or ""
}

// ValidateTemplateFile returns an error if s has a ChatTemplate that cannot be read.
func (s ModelSource) ValidateTemplateFile() error {
	if _, err := os.ReadFile(s.ChatTemplate); s.ChatTemplate != "" && err != nil {
		return fmt.Errorf("--chat-template: %w", err)
	}
	return nil
}

// LoadModelMetadata downloads the model unless it is cached or parseConfig rejects its config.json.
func LoadModelMetadata(ctx context.Context, source ModelSource, options hub.Options, parseConfig func([]byte) (modelspec.Config, error)) (metadata *ModelMetadata, err error) {
	metadata = &ModelMetadata{}
	options.CheckConfig = func(data []byte) (err error) {
		metadata.spec, err = parseConfig(data)
		return err
	}
	if metadata.Directory, err = hub.Resolve(ctx, source.Model, options); err != nil {
		return nil, err
	}
	if err := metadata.loadProcessor(source.ChatTemplate); err != nil {
		return nil, err
	}
	return metadata, nil
}

// loadProcessor sets m.Processor and m.stopIDs from the files in m.Directory.
func (m *ModelMetadata) loadProcessor(chatTemplatePath string) (err error) {
	if m.Processor, err = chat.Load(m.Directory, chatTemplatePath); err != nil {
		return err
	}
	stopIDs, err := modelspec.ReadStopIDs(m.Directory)
	if err != nil {
		return err
	}
	m.stopIDs = slices.Compact(slices.Sorted(slices.Values(append(stopIDs, m.Processor.EOS()...))))
	return nil
}

// loadSamplingDefaults sets m.samplingDefaults, except in passthrough mode, where the worker applies them.
func (m *ModelMetadata) loadSamplingDefaults(cfg ModelConfig, log zerolog.Logger) (err error) {
	if cfg.UsesOpenAIDefaults || m.Processor == nil {
		return nil
	}
	if m.samplingDefaults, err = modelspec.ReadSamplingDefaults(m.Directory); err != nil {
		return fmt.Errorf("model %q: %w; correct the file, or ignore it with --sampling-defaults openai", cfg.Model, err)
	}
	if m.samplingDefaults != (modelspec.SamplingDefaults{}) {
		log.Info().Str("model", cfg.Model).Any("defaults", m.samplingDefaults).Msg("generation_config.json sets sampling defaults; --sampling-defaults openai ignores them")
	}
	return nil
}
