package openai

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
	"kvrelay/internal/optional"
)

// A responseTool is a function, a custom tool or a namespace that is offered to the model.
// The model sees each as a function: see [qualifyToolName] and [encodeCustomInput].
type responseTool struct {
	Type        string            `json:"type"`
	Name        string            `json:"name"`
	Description *string           `json:"description"`
	Parameters  jsontext.Value    `json:"parameters,omitzero"`
	Strict      *bool             `json:"strict,omitzero"`
	Format      *customToolFormat `json:"format,omitzero"`
	Tools       []responseTool    `json:"tools,omitzero"`
}

type namedToolChoice struct {
	Type      string `json:"type"`
	Name      string `json:"name"`
	Namespace string `json:"namespace,omitzero"`
}

// isBuiltInToolType reports whether OpenAI runs or defines the tools of this type. Its name may end in a date.
func isBuiltInToolType(toolType string) bool {
	return slices.ContainsFunc([]string{
		"web_search", "file_search", "code_interpreter", "image_generation", "mcp", "computer", "tool_search",
		"programmatic_tool_calling", "clock", "shell", "local_shell", "apply_patch",
	}, func(name string) bool { return toolType == name || strings.HasPrefix(toolType, name+"_") })
}

// qualifyToolName returns the name by which the model calls a tool. vLLM uses the same one.
func qualifyToolName(namespace, name string) string {
	if namespace == "" {
		return name
	}
	return namespace + "__" + name
}

// findResponseTool returns the first function or custom tool that matches.
func findResponseTool(tools []responseTool, matches func(namespace, name string) bool) (_ namedToolChoice, ok bool) {
	for _, tool := range tools {
		if tool.Type != "namespace" && matches("", tool.Name) {
			return namedToolChoice{tool.Type, tool.Name, ""}, true
		}
		for _, member := range tool.Tools {
			if matches(tool.Name, member.Name) {
				return namedToolChoice{member.Type, member.Name, tool.Name}, true
			}
		}
	}
	return namedToolChoice{}, false
}

// resolveToolName is the inverse of [qualifyToolName]. A name that the model has invented is a function's.
func resolveToolName(tools []responseTool, qualifiedName string) namedToolChoice {
	if tool, ok := findResponseTool(tools, func(namespace, name string) bool { return qualifyToolName(namespace, name) == qualifiedName }); ok {
		return tool
	}
	return namedToolChoice{Type: "function", Name: qualifiedName}
}

// A responseToolSet is the tools of a request to /v1/responses.
type responseToolSet struct {
	config    inference.ToolConfig
	offered   []responseTool // without the built-in tools
	overrides toolOverrides
}

// buildResponseToolSet merges p.Tools with the tools of turn's additional_tools items, since a template has one list of tools.
func (p *toolParams) buildResponseToolSet(turn *turn) (*responseToolSet, error) {
	additionalLists, err := turn.collectAdditionalTools()
	if err != nil {
		return nil, err
	}
	set := &responseToolSet{overrides: findToolOverrides(additionalLists)}
	for _, list := range slices.Insert(additionalLists, 0, toolList{"tools", p.Tools}) {
		if err := set.addList(list); err != nil {
			return nil, err
		}
	}
	return set, set.applyChoice(p)
}

func (s *responseToolSet) addList(list toolList) error {
	for i, toolJSON := range list.tools {
		param := fmt.Sprintf("%s[%d]", list.param, i)
		toolType, err := decodeTypeField(param, toolJSON)
		var tool responseTool
		switch {
		case err != nil:
		case toolType == "namespace":
			tool, err = s.addNamespace(param, toolJSON)
		case isBuiltInToolType(toolType), s.overrides.isReplaced(param, "", toolJSON):
			continue
		default:
			tool, err = s.addTool(param, toolJSON, "", "")
		}
		if err != nil {
			return err
		}
		if toolType != "namespace" || len(tool.Tools) > 0 {
			s.offered = append(s.offered, tool)
		}
	}
	return nil
}

func (s *responseToolSet) addNamespace(param string, toolJSON jsontext.Value) (responseTool, error) {
	var namespace struct {
		Name        string           `json:"name"`
		Description string           `json:"description"`
		Tools       []jsontext.Value `json:"tools"`
	}
	if err := httpio.DecodeField(param, toolJSON, &namespace); err != nil {
		return responseTool{}, err
	}
	if namespace.Name == "" {
		return responseTool{}, inference.NewInvalidValueError(param+".name", "is required")
	}
	tool := responseTool{Type: "namespace", Name: namespace.Name, Description: &namespace.Description, Tools: []responseTool{}}
	for i, memberJSON := range namespace.Tools {
		memberParam := fmt.Sprintf("%s.tools[%d]", param, i)
		if s.overrides.isReplaced(memberParam, namespace.Name, memberJSON) {
			continue
		}
		preamble := "" // Templates have no namespaces, so the first member carries the description.
		if len(tool.Tools) == 0 && namespace.Description != "" {
			preamble = fmt.Sprintf("All %s tools: %s", qualifyToolName(namespace.Name, "*"), namespace.Description)
		}
		member, err := s.addTool(memberParam, memberJSON, namespace.Name, preamble)
		if err != nil {
			return tool, err
		}
		tool.Tools = append(tool.Tools, member)
	}
	return tool, nil
}

// addTool offers a function or a custom tool to the model, with preamble before its description.
func (s *responseToolSet) addTool(param string, toolJSON jsontext.Value, namespace, preamble string) (tool responseTool, err error) {
	if err := httpio.DecodeField(param, toolJSON, &tool); err != nil {
		return tool, err
	}
	definition := functionDefinition{qualifyToolName(namespace, tool.Name), tool.Description, tool.Parameters, tool.Strict}
	switch tool.Tools = nil; {
	case tool.Type != "function" && tool.Type != "custom":
		return tool, inference.NewUnsupportedError(param+".type", `it must be "function", "custom", or at the top level "namespace"`)
	case tool.Name == "":
		return tool, inference.NewInvalidValueError(param+".name", "is required")
	case len(s.config.Tools()) == inference.MaxToolCount:
		return tool, inference.NewInvalidValueError("tools", "must have at most %d tools, including those in namespaces", inference.MaxToolCount)
	case tool.Type == "custom":
		tool.Parameters, tool.Strict = nil, nil
		if tool.Format, err = definition.defineCustomInput(param+".format", tool.Format); err != nil {
			return tool, err
		}
	default:
		tool.Strict, tool.Format = new(optional.GetOrDefault(tool.Strict, false)), nil
		if tool.Parameters == nil {
			tool.Parameters = jsontext.Value("null")
		}
	}
	if preamble != "" {
		definition.Description = new(strings.TrimSpace(preamble + "\n\n" + optional.GetOrDefault(definition.Description, "")))
	}
	function := definition.toTool(param, nil)
	if function.TemplateJSON, err = function.BuildTemplateJSON(); err != nil {
		return tool, err
	}
	return tool, s.config.AddTool(function)
}

func (s *responseToolSet) applyChoice(params *toolParams) error {
	const param, builtInAdvice = "tool_choice", "this server does not run built-in tools, so they cannot be forced"
	var choice namedToolChoice
	if params.ToolChoice.Kind() == '{' {
		if err := httpio.DecodeField(param, params.ToolChoice, &choice); err != nil {
			return err
		}
	}
	switch {
	case isBuiltInToolType(choice.Type):
		return inference.NewUnsupportedError(param+".type", builtInAdvice)
	case string(params.ToolChoice) == `"required"` && len(s.offered) == 0 && len(params.Tools) > 0:
		return inference.NewUnsupportedError(param, builtInAdvice)
	case choice.Name == "" || choice.Type != "function" && choice.Type != "custom":
		return applyToolChoice(&s.config, params.ToolChoice)
	}
	// OpenAI's tool_choice has no namespace, so a name that is not at the top level selects a member.
	tool, ok := findResponseTool(s.offered, func(namespace, name string) bool { return namespace == choice.Namespace && name == choice.Name })
	if !ok && choice.Namespace == "" {
		tool, _ = findResponseTool(s.offered, func(_, name string) bool { return name == choice.Name })
	}
	if tool.Type != choice.Type {
		return inference.NewInvalidValueError(param, "must name a %s tool that is in 'tools'", choice.Type)
	}
	return s.config.ForceTool(qualifyToolName(tool.Namespace, tool.Name))
}
