package modelspec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// Config holds the settings of config.json that affect the forward pass. Every
// field is part of the block keys, through [Config.FormatDigestText].
type Config struct {
	VocabSize, HiddenSize, IntermediateSize      int
	LayerCount, HeadCount, KVHeadCount, HeadSize int
	NormEpsilon                                  float32
	RoPE                                         RoPE

	HasTiedEmbeddings                     bool // the embedding matrix is also the output layer
	HasQKVBias, HasOutputBias, HasMLPBias bool
	HasQKNorm                             bool

	ContextLen int
}

// A configFile is the JSON form of config.json.
type configFile struct {
	ModelType  string   `json:"model_type"`
	ClassNames []string `json:"architectures"`

	VocabSize        int     `json:"vocab_size"`
	HiddenSize       int     `json:"hidden_size"`
	IntermediateSize int     `json:"intermediate_size"`
	LayerCount       int     `json:"num_hidden_layers"`
	HeadCount        int     `json:"num_attention_heads"`
	KVHeadCount      int     `json:"num_key_value_heads"`
	HeadSize         int     `json:"head_dim"`
	ContextLen       int     `json:"max_position_embeddings"`
	NormEpsilon      float32 `json:"rms_norm_eps"`
	Activation       string  `json:"hidden_act"`

	HasTiedEmbeddings bool `json:"tie_word_embeddings"`
	HasAttentionBias  bool `json:"attention_bias"`
	HasMLPBias        bool `json:"mlp_bias"`
	HasSlidingWindow  bool `json:"use_sliding_window"`
	Quantization      any  `json:"quantization_config"`

	// transformers 4 writes rope_theta and rope_scaling; version 5 writes rope_parameters.
	RoPETheta      float64   `json:"rope_theta"`
	RoPEScaling    *ropeFile `json:"rope_scaling"`
	RoPEParameters *ropeFile `json:"rope_parameters"`
	// YaRN also reads these at the top level.
	OriginalContextLen float32 `json:"original_max_position_embeddings"`
	RotaryFraction     float64 `json:"partial_rotary_factor"`
}

// ParseConfig parses the contents of config.json and applies transformers'
// defaults. It rejects an unsupported architecture or feature, and invalid sizes.
func ParseConfig(data []byte) (Config, error) {
	var file configFile
	if err := DecodeJSON(configFileName, data, &file); err != nil {
		return Config{}, err
	}
	config, err := file.resolveConfig()
	if err != nil {
		return Config{}, fmt.Errorf("%w: choose an unquantized Llama, Qwen2 or Qwen3 model", err)
	}
	config.RoPE, err = file.resolveRoPE(config.ContextLen)
	return config, err
}

func (f *configFile) resolveConfig() (Config, error) {
	arch, ok := architectures[f.ModelType]
	switch {
	case !ok:
		return Config{}, fmt.Errorf("the architecture %q is not supported", f.ModelType)
	case len(f.ClassNames) > 0 && !slices.Contains(f.ClassNames, arch.className):
		return Config{}, fmt.Errorf("the architecture %q is not supported", f.ClassNames[0])
	case f.Quantization != nil:
		return Config{}, errors.New("quantized weights (quantization_config) are not supported")
	case f.NormEpsilon < 0:
		return Config{}, fmt.Errorf("config.json: rms_norm_eps is %g, expected a positive number", f.NormEpsilon)
	case f.HasSlidingWindow:
		return Config{}, errors.New("sliding-window attention (use_sliding_window) is not supported")
	case cmp.Or(f.Activation, "silu") != "silu":
		return Config{}, fmt.Errorf("the activation %q is not supported", f.Activation)
	}

	config := Config{
		VocabSize: f.VocabSize, HiddenSize: f.HiddenSize, IntermediateSize: f.IntermediateSize,
		LayerCount: f.LayerCount, HeadCount: f.HeadCount, KVHeadCount: cmp.Or(f.KVHeadCount, f.HeadCount),
		HeadSize:    cmp.Or(f.HeadSize, arch.defaultHeadSize, f.HiddenSize/max(f.HeadCount, 1)),
		NormEpsilon: cmp.Or(f.NormEpsilon, 1e-6),

		HasTiedEmbeddings: f.HasTiedEmbeddings,
		HasQKVBias:        f.HasAttentionBias || arch.hasFixedQKVBias,
		HasOutputBias:     f.HasAttentionBias && !arch.hasFixedQKVBias,
		HasMLPBias:        f.HasMLPBias && arch.supportsMLPBias,
		HasQKNorm:         arch.hasQKNorm,

		ContextLen: cmp.Or(f.ContextLen, arch.defaultContextLen),
	}
	return config, config.validateSizes()
}

func (c Config) validateSizes() error {
	const maxSize = 1 << 24 // float32 represents every position up to this one exactly
	for _, size := range []struct {
		key   string
		value int
	}{
		{"vocab_size", c.VocabSize},
		{"hidden_size", c.HiddenSize},
		{"intermediate_size", c.IntermediateSize},
		{"num_hidden_layers", c.LayerCount},
		{"num_key_value_heads", c.KVHeadCount},
		{"num_attention_heads", c.HeadCount},
		{"head_dim", c.HeadSize},
		{"max_position_embeddings", c.ContextLen},
	} {
		if size.value <= 0 || size.value > maxSize {
			return fmt.Errorf("config.json: %s is %d, expected 1 to %d", size.key, size.value, maxSize)
		}
	}
	if c.HeadCount%c.KVHeadCount != 0 {
		return fmt.Errorf("config.json: num_attention_heads is %d, expected a multiple of num_key_value_heads (%d)", c.HeadCount, c.KVHeadCount)
	}
	return nil
}
