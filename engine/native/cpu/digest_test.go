package cpu

import (
	"testing"

	"kvrelay/internal/testenv"
)

// Release 1bf6bb3 printed the expected values in this file. Stored blocks' keys depend on them.

func TestDigestEqualsReleasedDigest(t *testing.T) {
	for architecture, expected := range map[string]struct{ text, digest string }{
		"llama": {
			"{Vocab:330 Hidden:64 Intermediate:96 Layers:2 Heads:4 KVHeads:2 HeadSize:64 Epsilon:0.01 Rope:{Type:llama3 OldType: Theta:500 Factor:8 LowFactor:1 HighFactor:4 OriginalLen:32} Tied:true QKVBias:true OutputBias:true MLPBias:true QKNorm:false ContextLen:4096}",
			"cfba8bca23911d3c7636095c54ad9b63b0de32e39c6f1dbe63e4641067e1afe1",
		},
		"qwen2": {
			"{Vocab:330 Hidden:128 Intermediate:32 Layers:2 Heads:2 KVHeads:1 HeadSize:64 Epsilon:1e-06 Rope:{Type:default OldType: Theta:1e+06 Factor:0 LowFactor:0 HighFactor:0 OriginalLen:0} Tied:false QKVBias:true OutputBias:false MLPBias:false QKNorm:false ContextLen:4096}",
			"a21ebcb45763c3a04ca61319701fb1ff641c800ab007bf5e3f52e01b57254bdb",
		},
		"qwen3": {
			"{Vocab:330 Hidden:64 Intermediate:32 Layers:2 Heads:2 KVHeads:1 HeadSize:128 Epsilon:1e-06 Rope:{Type:default OldType: Theta:1000 Factor:0 LowFactor:0 HighFactor:0 OriginalLen:0} Tied:true QKVBias:false OutputBias:false MLPBias:false QKNorm:true ContextLen:4096}",
			"799417a511e38dedb44acfc0e5b8606903d143d59e58f9d39d0d84ca4f4f0eeb",
		},
	} {
		model := loadModel(t, testenv.CreateTinyModel(t, architecture))
		if actual := model.FormatDigestText(); actual != expected.text {
			t.Errorf("%s: the text is\n%s, expected\n%s", architecture, actual, expected.text)
		}
		if model.Digest != expected.digest {
			t.Errorf("%s: the digest is %s, expected %s", architecture, model.Digest, expected.digest)
		}
	}
}
