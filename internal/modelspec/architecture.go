package modelspec

// An architecture is what a model_type changes in the Llama forward pass, and the
// defaults that transformers applies to its config.json.
type architecture struct {
	className         string // the entry of "architectures" that has a language-model head
	defaultContextLen int
	defaultHeadSize   int // 0 for hidden_size / num_attention_heads

	// hasFixedQKVBias gives q, k and v a bias and the output projection none, whatever attention_bias says.
	hasFixedQKVBias bool
	supportsMLPBias bool // mlp_bias is honoured
	hasQKNorm       bool
}

// architectures are the supported values of model_type.
var architectures = map[string]architecture{
	"llama": {className: "LlamaForCausalLM", defaultContextLen: 2048, supportsMLPBias: true},
	"qwen2": {className: "Qwen2ForCausalLM", defaultContextLen: 32768, hasFixedQKVBias: true},
	"qwen3": {className: "Qwen3ForCausalLM", defaultContextLen: 32768, defaultHeadSize: 128, hasQKNorm: true},
}
