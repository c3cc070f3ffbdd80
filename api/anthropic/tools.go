package anthropic

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"

	"kvrelay/internal/inference"
	"kvrelay/internal/optional"
)

type toolDefinition struct {
	Type           string           `json:"type"`
	Name           string           `json:"name"`
	Description    *string          `json:"description"`
	InputSchema    jsontext.Value   `json:"input_schema"`
	InputExamples  []jsontext.Value `json:"input_examples"`
	Strict         bool             `json:"strict"`
	DeferLoading   bool             `json:"defer_loading"`
	AllowedCallers []string         `json:"allowed_callers"`
}

type toolChoice struct {
	Type                   string `json:"type" validate:"required,oneof=auto any tool none"`
	Name                   string `json:"name"`
	DisableParallelToolUse bool   `json:"disable_parallel_tool_use"`
}

// A toolChange is the tool of a tool_addition or tool_removal block.
type toolChange struct {
	Type       string         `json:"type"`
	Name       string         `json:"name"`
	Definition toolDefinition `json:"definition"`
}

// A toolSet tracks which tools the model may call, as the conversation loads, adds and removes them.
type toolSet struct {
	tools           []*declaredTool // in the order of their first declaration
	toolsByName     map[string]*declaredTool
	serverToolNames []string
	hasToolSearch   bool // a server tool would load the deferred tools
}

type declaredTool struct {
	inference.Tool
	isDeferred, isRemoved bool
}

func newToolSet(definitions []toolDefinition) (*toolSet, error) {
	set := &toolSet{toolsByName: map[string]*declaredTool{}}
	for i := range definitions {
		param := fmt.Sprintf("tools[%d]", i)
		if set.toolsByName[definitions[i].Name] != nil {
			return nil, inference.NewInvalidValueError(param+".name", "is also the name of an earlier tool")
		}
		if err := set.declareTool(&definitions[i], param); err != nil {
			return nil, err
		}
	}
	return set, nil
}

// isServerTool reports whether Anthropic's servers, and not the client, run tools of this versioned type.
func isServerTool(toolType string) bool {
	return slices.ContainsFunc([]string{"web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_"},
		func(prefix string) bool { return strings.HasPrefix(toolType, prefix) })
}

// declareTool adds definition, or replaces the tool that has its name. param names its request field.
func (s *toolSet) declareTool(definition *toolDefinition, param string) error {
	switch {
	case len(s.tools)+len(s.serverToolNames) >= inference.MaxToolCount:
		return inference.NewInvalidValueError(param, "exceeds the maximum of %d tools", inference.MaxToolCount)
	case isServerTool(definition.Type):
		s.serverToolNames = append(s.serverToolNames, definition.Name)
		s.hasToolSearch = s.hasToolSearch || strings.HasPrefix(definition.Type, "tool_search_tool_")
		return nil
	case definition.Type != "" && definition.Type != "custom":
		return inference.NewUnsupportedError(param+".type", "omit it, and describe the tool with an 'input_schema'")
	case definition.InputSchema.Kind() != '{':
		return inference.NewInvalidValueError(param+".input_schema", "is required, and must be an object")
	case definition.AllowedCallers != nil && !slices.Contains(definition.AllowedCallers, "direct"):
		return inference.NewUnsupportedError(param+".allowed_callers", `it must include "direct"`)
	}
	tool := s.toolsByName[definition.Name]
	if tool == nil {
		tool = new(declaredTool)
		s.tools, s.toolsByName[definition.Name] = append(s.tools, tool), tool
	}
	*tool = declaredTool{
		isDeferred: definition.DeferLoading,
		Name:       definition.Name, Description: definition.buildDescription(), Parameters: definition.InputSchema,
		Param: param, SchemaField: "input_schema",
	}
	if definition.Strict {
		tool.Strict = new(true)
	}
	return nil
}

// buildDescription appends the input examples, for which chat templates have no field.
func (d *toolDefinition) buildDescription() *string {
	if len(d.InputExamples) == 0 {
		return d.Description
	}
	lines := []string{optional.GetOrDefault(d.Description, "")}
	for _, example := range d.InputExamples {
		_ = example.Compact() // The body was valid JSON.
		lines = append(lines, "Example input: "+string(example))
	}
	return new(strings.TrimSpace(strings.Join(lines, "\n")))
}

// loadReferencedTool offers a deferred tool, and returns the text that replaces its tool_reference block.
func (s *toolSet) loadReferencedTool(name string) string {
	tool := s.toolsByName[name]
	if tool == nil || tool.isRemoved {
		return "The tool " + name + " is not available."
	}
	tool.isDeferred = false
	return "The tool " + name + " is available."
}

// applyChange applies the tool of a tool_addition or tool_removal block, whose request field is param.
func (s *toolSet) applyChange(change *toolChange, isRemoval bool, param string) error {
	switch {
	case change == nil:
		return inference.NewInvalidValueError(param, "is required")
	case change.Type == "tool_definition" && !isRemoval:
		return s.declareTool(&change.Definition, param+".definition")
	case change.Type != "tool_reference":
		return inference.NewUnsupportedError(param+".type", `it must be "tool_reference", or "tool_definition" in an addition`)
	case slices.Contains(s.serverToolNames, change.Name):
		return nil
	case s.toolsByName[change.Name] == nil:
		return inference.NewInvalidValueError(param+".name", "must name a tool that is in 'tools'")
	}
	tool := s.toolsByName[change.Name]
	tool.isDeferred, tool.isRemoved = false, isRemoval
	return nil
}

// buildConfig returns the tools that are offered at the end of the conversation. choice may be nil.
func (s *toolSet) buildConfig(choice *toolChoice) (config inference.ToolConfig, err error) {
	if choice == nil {
		choice = &toolChoice{Type: "auto"}
	}
	for _, tool := range s.tools {
		if tool.isRemoved || tool.isDeferred && !s.hasToolSearch && tool.Name != choice.Name {
			continue
		}
		if tool.TemplateJSON, err = tool.BuildTemplateJSON(); err != nil {
			return config, err
		}
		if err := config.AddTool(tool.Tool); err != nil {
			return config, err
		}
	}
	switch {
	case choice.Type == "tool" && slices.Contains(s.serverToolNames, choice.Name),
		choice.Type == "any" && len(config.Tools()) == 0 && s.serverToolNames != nil:
		err = inference.NewUnsupportedError("tool_choice", "it forces a server tool, and this server runs none")
	case choice.Type == "tool":
		err = config.ForceTool(choice.Name)
	case choice.Type == "any":
		err = config.SetMode(inference.ToolModeRequired)
	case choice.Type == "none":
		err = config.SetMode(inference.ToolModeNone)
	}
	return config, err
}
