package inference

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"kvrelay/internal/optional"
)

// ValidateTemplateKwargs checks the request field chat_template_kwargs.
func ValidateTemplateKwargs(kwargs jsontext.Value) error {
	if !optional.IsAbsent(kwargs) && kwargs.Kind() != '{' {
		return NewInvalidValueError("chat_template_kwargs", "must be an object")
	}
	return nil
}

// AddReasoningVariables returns kwargs, a JSON object or absent, with enable_thinking, and with
// reasoning_effort unless effort is empty. As in vLLM, an enable_thinking in kwargs has precedence.
func AddReasoningVariables(kwargs jsontext.Value, isEnabled bool, effort string) jsontext.Value {
	if optional.IsAbsent(kwargs) {
		kwargs = jsontext.Value("{}")
	}
	// sjson cannot fail for an object and these paths.
	if effort != "" {
		kwargs, _ = sjson.SetBytes(kwargs, "reasoning_effort", effort)
	}
	if !gjson.GetBytes(kwargs, "enable_thinking").Exists() {
		kwargs, _ = sjson.SetBytes(kwargs, "enable_thinking", isEnabled)
	}
	return kwargs
}

// BuildTemplateJSON returns the [Tool.TemplateJSON] of a tool that the client did not send in that format.
func (t *Tool) BuildTemplateJSON() (jsontext.Value, error) {
	type function struct {
		Name        string         `json:"name"`
		Description *string        `json:"description,omitzero"`
		Parameters  jsontext.Value `json:"parameters,omitzero"`
		Strict      *bool          `json:"strict,omitzero"`
	}
	return json.Marshal(struct {
		Type     string   `json:"type"`
		Function function `json:"function"`
	}{"function", function{t.Name, t.Description, t.Parameters, t.Strict}})
}
