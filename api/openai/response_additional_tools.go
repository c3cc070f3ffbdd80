package openai

import (
	"encoding/json/jsontext"
	"fmt"

	"github.com/tidwall/gjson"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
)

const additionalToolsType = "additional_tools"

// A toolList is the tool definitions in the request field param.
type toolList struct {
	param string
	tools []jsontext.Value
}

// collectAdditionalTools returns the tools of the conversation's additional_tools items, oldest first.
func (t *turn) collectAdditionalTools() (lists []toolList, _ error) {
	toolCount := 0
	for param, item := range t.iterateItems {
		if gjson.GetBytes(item, "type").Str != additionalToolsType {
			continue
		}
		var fields struct {
			Tools []jsontext.Value `json:"tools"`
		}
		if err := httpio.DecodeField(param, item, &fields); err != nil {
			return nil, err
		}
		if fields.Tools == nil {
			return nil, inference.NewInvalidValueError(param+".tools", "is required")
		}
		if toolCount += len(fields.Tools); toolCount > maxInputItems {
			return nil, inference.NewInvalidValueError(param+".tools", "makes the conversation define more than %d tools", maxInputItems)
		}
		lists = append(lists, toolList{param + ".tools", fields.Tools})
	}
	return lists, nil
}

// A toolOverrides has the request field of the last definition of each tool, by its qualified name.
type toolOverrides map[string]string

// findToolOverrides stops after [inference.MaxToolCount] names, because a request with more is rejected.
func findToolOverrides(lists []toolList) toolOverrides {
	overrides := toolOverrides{}
	for _, list := range lists {
		for i, toolJSON := range list.tools {
			param, tool := fmt.Sprintf("%s[%d]", list.param, i), gjson.ParseBytes(toolJSON)
			switch name := tool.Get("name").Str; tool.Get("type").Str {
			case "function", "custom":
				overrides[name] = param
			case "namespace":
				for index, member := range tool.Get("tools").ForEach {
					if overrides[qualifyToolName(name, member.Get("name").Str)] = fmt.Sprintf("%s.tools[%d]", param, index.Int()); len(overrides) > inference.MaxToolCount {
						return overrides
					}
				}
			}
		}
	}
	return overrides
}

// isReplaced reports whether a later definition replaces toolJSON, which is the request field param.
func (o toolOverrides) isReplaced(param, namespace string, toolJSON jsontext.Value) bool {
	if len(o) == 0 {
		return false
	}
	lastParam := o[qualifyToolName(namespace, gjson.GetBytes(toolJSON, "name").Str)]
	return lastParam != "" && lastParam != param
}
