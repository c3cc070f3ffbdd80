package openai

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
	"kvrelay/internal/optional"
)

// toolParams are the tool fields of Chat Completions and Responses, which differ only in the format of a tool.
type toolParams struct {
	Tools             []jsontext.Value `json:"tools" validate:"max=1024"`
	ToolChoice        jsontext.Value   `json:"tool_choice"`
	ParallelToolCalls *bool            `json:"parallel_tool_calls"`
}

type functionDefinition struct {
	Name        string         `json:"name"`
	Description *string        `json:"description,omitzero"`
	Parameters  jsontext.Value `json:"parameters,omitzero"`
	Strict      *bool          `json:"strict,omitzero"`
}

func (d functionDefinition) toTool(param string, templateJSON jsontext.Value) inference.Tool {
	return inference.Tool{
		Name: d.Name, Description: d.Description, Parameters: d.Parameters, Strict: d.Strict,
		TemplateJSON: templateJSON, Param: param,
	}
}

// buildToolConfig validates the fields of Chat Completions.
func (p *toolParams) buildToolConfig() (inference.ToolConfig, error) {
	var config inference.ToolConfig
	for i, toolJSON := range p.Tools {
		param := fmt.Sprintf("tools[%d]", i)
		toolType, err := decodeTypeField(param, toolJSON)
		if err != nil {
			return config, err
		}
		if toolType != "function" {
			return config, inference.NewUnsupportedError(param+".type", `it must be "function", because this server has no built-in tools`)
		}
		tool, err := parseChatTool(param, toolJSON)
		if err != nil {
			return config, err
		}
		if err := config.AddTool(tool); err != nil {
			return config, err
		}
	}
	err := applyToolChoice(&config, p.ToolChoice)
	return config, err
}

// decodeTypeField returns the "type" member of the object in the request field param.
func decodeTypeField(param string, objectJSON jsontext.Value) (string, error) {
	var object struct {
		Type string `json:"type"`
	}
	err := httpio.DecodeField(param, objectJSON, &object)
	return object.Type, err
}

func parseChatTool(param string, toolJSON jsontext.Value) (inference.Tool, error) {
	var chatTool struct {
		Function functionDefinition `json:"function"`
	}
	err := httpio.DecodeField(param, toolJSON, &chatTool)
	return chatTool.Function.toTool(param+".function", toolJSON), err
}

// applyToolChoice decodes "tool_choice". Chat Completions nests a function's name, and Responses does not.
func applyToolChoice(config *inference.ToolConfig, toolChoice jsontext.Value) error {
	const param = "tool_choice"
	if optional.IsAbsent(toolChoice) {
		return nil
	}
	if toolChoice.Kind() == '{' {
		var namedChoice struct {
			Type     string `json:"type"`
			Name     string `json:"name"`
			Function struct {
				Name string `json:"name"`
			} `json:"function"`
		}
		if err := httpio.DecodeField(param, toolChoice, &namedChoice); err != nil {
			return err
		}
		if namedChoice.Type != "function" {
			return inference.NewUnsupportedError(param+".type", `it must be "function"`)
		}
		return config.ForceTool(cmp.Or(namedChoice.Function.Name, namedChoice.Name))
	}
	var modeName string
	if json.Unmarshal(toolChoice, &modeName) == nil {
		for _, mode := range []inference.ToolMode{inference.ToolModeNone, inference.ToolModeAuto, inference.ToolModeRequired} {
			if modeName == formatToolMode(mode) {
				return config.SetMode(mode)
			}
		}
	}
	return inference.NewInvalidValueError(param, `must be "none", "auto", "required" or an object that names a function`)
}

func formatToolMode(mode inference.ToolMode) string {
	return [...]string{inference.ToolModeAuto: "auto", inference.ToolModeNone: "none", inference.ToolModeRequired: "required"}[mode]
}
