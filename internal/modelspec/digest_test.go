package modelspec

import (
	"reflect"
	"testing"
)

// Release 1bf6bb3 printed the expected text. Stored blocks' keys depend on it.
func TestDigestTextFormatsNumbersAsReleased(t *testing.T) {
	config, err := ParseConfig([]byte(`{"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
		"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
		"rms_norm_eps": 1e-05, "mlp_bias": true, "rope_theta": 123456789.5, "rope_scaling": {"type": "llama3", "factor": 32.1,
		"low_freq_factor": 1.1, "high_freq_factor": 4.3, "original_max_position_embeddings": 2097152}}`))
	if err != nil {
		t.Fatal(err)
	}
	const expected = "{Vocab:128256 Hidden:2048 Intermediate:8192 Layers:16 Heads:32 KVHeads:8 HeadSize:64 Epsilon:1e-05 Rope:{Type:llama3 OldType: Theta:1.234567895e+08 Factor:32.1 LowFactor:1.1 HighFactor:4.3 OriginalLen:2.097152e+06} Tied:false QKVBias:false OutputBias:false MLPBias:true QKNorm:false ContextLen:131072}"
	if actual := config.FormatDigestText(); actual != expected {
		t.Errorf("the text is\n%s, expected\n%s", actual, expected)
	}
}

// A field that the text omits would let models with different results share blocks.
func TestEveryConfigFieldChangesTheDigestText(t *testing.T) {
	var config Config
	zeroText := config.FormatDigestText()
	var checkField func(path string, value reflect.Value)
	checkField = func(path string, value reflect.Value) {
		switch {
		case value.Kind() == reflect.Struct:
			for field, fieldValue := range value.Fields() {
				checkField(path+"."+field.Name, fieldValue)
			}
			return
		case value.Kind() == reflect.Bool:
			value.SetBool(true)
		case value.Kind() == reflect.String:
			value.SetString("x")
		case value.CanInt():
			value.SetInt(1)
		case value.CanFloat():
			value.SetFloat(1)
		}
		if config.FormatDigestText() == zeroText {
			t.Errorf("%s (%s) does not change FormatDigestText: add it there, or move it out of Config if it affects no result", path, value.Type())
		}
		value.SetZero()
	}
	checkField("Config", reflect.ValueOf(&config).Elem())
}
