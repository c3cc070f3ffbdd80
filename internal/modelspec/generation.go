package modelspec

import (
	"cmp"
	"encoding/json/v2"
	"fmt"
	"math"
)

// SamplingDefaults are the values of generation_config.json that apply when a
// request omits the field. Nil is unset. As in vLLM, do_sample has no effect.
type SamplingDefaults struct {
	Temperature       *float32 `json:"temperature,omitzero"`
	TopP              *float32 `json:"top_p,omitzero"`
	TopK              *int     `json:"top_k,omitzero"`
	MinP              *float32 `json:"min_p,omitzero"`
	RepetitionPenalty *float32 `json:"repetition_penalty,omitzero"`
	FrequencyPenalty  *float32 `json:"frequency_penalty,omitzero"`
	PresencePenalty   *float32 `json:"presence_penalty,omitzero"`
	MaxNewTokens      *int     `json:"max_new_tokens,omitzero"`
}

// ReadSamplingDefaults returns the defaults of the model in directory. It rejects
// values that a request could not set.
func ReadSamplingDefaults(directory string) (SamplingDefaults, error) {
	var defaults SamplingDefaults
	if err := readOptionalFile(directory, generationConfigFileName, &defaults); err != nil {
		return defaults, err
	}
	return defaults, cmp.Or(
		checkRange("temperature", defaults.Temperature, 0, 2),
		checkRange("top_p", defaults.TopP, 0, 1),
		checkRange("top_k", defaults.TopK, -1, math.MaxInt32),
		checkRange("min_p", defaults.MinP, 0, 1),
		checkRange("repetition_penalty", defaults.RepetitionPenalty, 0.01, 100),
		checkRange("frequency_penalty", defaults.FrequencyPenalty, -2, 2),
		checkRange("presence_penalty", defaults.PresencePenalty, -2, 2),
		checkRange("max_new_tokens", defaults.MaxNewTokens, 1, math.MaxInt32),
	)
}

func checkRange[T int | float32](name string, value *T, minimum, maximum T) error {
	if value != nil && (*value < minimum || *value > maximum) {
		return fmt.Errorf("%s: %s is %v, expected %v to %v", generationConfigFileName, name, *value, minimum, maximum)
	}
	return nil
}

// ReadStopIDs returns the end-of-sequence tokens that the model in directory declares.
func ReadStopIDs(directory string) ([]int32, error) {
	var ids []int32
	for _, name := range []string{configFileName, generationConfigFileName} {
		var file struct {
			EOS tokenIDList `json:"eos_token_id"`
		}
		if err := readOptionalFile(directory, name, &file); err != nil {
			return nil, err
		}
		ids = append(ids, file.EOS...)
	}
	return ids, nil
}

// A tokenIDList is a JSON list of token ids, or a single id.
type tokenIDList []int32

func (ids *tokenIDList) UnmarshalJSON(data []byte) error {
	if data[0] == '[' || data[0] == 'n' {
		return json.Unmarshal(data, (*[]int32)(ids))
	}
	*ids = tokenIDList{0}
	return json.Unmarshal(data, &(*ids)[0])
}
