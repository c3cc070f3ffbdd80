package cpu

import (
	"fmt"

	"kvrelay/engine/native/kernel"
	"kvrelay/internal/modelspec"
)

// ParseConfig is [modelspec.ParseConfig], and also rejects sizes that the kernels do not support.
func ParseConfig(data []byte) (modelspec.Config, error) {
	config, err := modelspec.ParseConfig(data)
	if err != nil {
		return config, err
	}
	for _, size := range []struct {
		key              string
		value, alignment int
	}{
		{"hidden_size", config.HiddenSize, kernel.Panel},
		{"intermediate_size", config.IntermediateSize, kernel.Stripe},
		{"head_dim", config.HeadSize, kernel.Panel},
	} {
		if size.value%size.alignment != 0 {
			return config, fmt.Errorf("%s %d is not supported: choose a model in which it is a multiple of %d", size.key, size.value, size.alignment)
		}
	}
	if config.HeadSize > kernel.MaxHeadSize {
		return config, fmt.Errorf("head_dim %d is not supported: choose a model in which it is at most %d", config.HeadSize, kernel.MaxHeadSize)
	}
	return config, nil
}
