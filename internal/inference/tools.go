package inference

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json/jsontext"
	"fmt"
	"slices"
	"strings"

	"kvrelay/internal/optional"
)

// MaxToolCount is the maximum number of tools in a request.
const MaxToolCount = 1024

// A Tool is a function that the model may call.
type Tool struct {
	Name        string
	Description *string
	// Parameters is the JSON Schema of the arguments, or absent.
	Parameters jsontext.Value
	// Strict, if true, requires that Parameters is enforced. Otherwise enforcement is best effort.
	// Templates show false, and omit nil.
	Strict *bool
	// TemplateJSON is the tool in the Chat Completions format, which chat templates expect.
	TemplateJSON jsontext.Value
	// Param names the tool's request field in errors.
	Param string
	// SchemaField is the protocol's name of Parameters within that field, if it is not "parameters".
	SchemaField string
}

func (t *Tool) isStrict() bool { return optional.GetOrDefault(t.Strict, false) }

func (t *Tool) getSchemaParam() string { return t.Param + "." + cmp.Or(t.SchemaField, "parameters") }

// A ToolMode says whether the model may or must call a tool.
type ToolMode uint8

// The tool modes.
const (
	ToolModeAuto ToolMode = iota
	ToolModeNone
	ToolModeRequired
)

// A ToolConfig is the validated tools and tool choice of a request. The zero value has no tools.
type ToolConfig struct {
	tools      []Tool
	mode       ToolMode
	forcedName string
}

// Tools returns the tools in request order.
func (c *ToolConfig) Tools() []Tool { return c.tools }

// Mode returns the tool mode.
func (c *ToolConfig) Mode() ToolMode { return c.mode }

// ForcedName returns the name that was passed to [ToolConfig.ForceTool], or "".
func (c *ToolConfig) ForcedName() string { return c.forcedName }

// AddTool validates and appends tool.
func (c *ToolConfig) AddTool(tool Tool) error {
	// Templates print a name between quotes without escaping it.
	needsEscape := func(r rune) bool { return r < ' ' || r == '"' || r == '\\' }
	switch {
	case tool.Name == "":
		return NewInvalidValueError(tool.Param+".name", "is required")
	case len(tool.Name) > maxToolNameBytes || strings.ContainsFunc(tool.Name, needsEscape):
		return NewInvalidValueError(tool.Param+".name", "must be at most %d bytes, with no quote, backslash or control character", maxToolNameBytes)
	case c.hasTool(tool.Name):
		return NewInvalidValueError(tool.Param+".name", "is also the name of an earlier tool")
	case !optional.IsAbsent(tool.Parameters) && tool.Parameters.Kind() != '{':
		return NewInvalidValueError(tool.getSchemaParam(), "must be an object")
	}
	c.tools = append(c.tools, tool)
	return nil
}

// SetMode sets the tool mode. Call it after adding the tools.
func (c *ToolConfig) SetMode(mode ToolMode) error {
	if mode == ToolModeRequired && len(c.tools) == 0 {
		return NewInvalidValueError("tool_choice", "requires a tool call, but 'tools' is empty")
	}
	c.mode = mode
	return nil
}

// ForceTool requires exactly one call of the tool with this name. Call it after adding the tools.
func (c *ToolConfig) ForceTool(name string) error {
	if !c.hasTool(name) {
		return NewInvalidValueError("tool_choice", "must name a function that is in 'tools'")
	}
	c.mode, c.forcedName = ToolModeRequired, name
	return nil
}

func (c *ToolConfig) hasTool(name string) bool {
	return slices.ContainsFunc(c.tools, func(tool Tool) bool { return tool.Name == name })
}

func (c *ToolConfig) hasStrictTool() bool {
	return slices.ContainsFunc(c.tools, func(tool Tool) bool { return tool.isStrict() })
}

// getCallableTools returns the forced tool, or else all tools.
func (c *ToolConfig) getCallableTools() []Tool {
	if c.forcedName == "" {
		return c.tools
	}
	return slices.DeleteFunc(slices.Clone(c.tools), func(tool Tool) bool { return tool.Name != c.forcedName })
}

// getTemplateTools returns the tools to render in the prompt: none if the model may not call them.
func (c *ToolConfig) getTemplateTools() []jsontext.Value {
	if c.mode == ToolModeNone || len(c.tools) == 0 {
		return nil
	}
	templateTools := make([]jsontext.Value, len(c.tools))
	for i, tool := range c.tools {
		templateTools[i] = tool.TemplateJSON
	}
	return templateTools
}

// A toolCallSeed is the hash from which a request's tool-call ids are derived.
type toolCallSeed [sha256.Size]byte

func computeToolCallSeed(samplingSeed uint64, promptIDs []int32) toolCallSeed {
	hashInput := binary.LittleEndian.AppendUint64(nil, samplingSeed)
	for _, id := range promptIDs {
		hashInput = binary.LittleEndian.AppendUint32(hashInput, uint32(id))
	}
	return sha256.Sum256(hashInput)
}

// ComputeToolCallID returns the id of a tool call. Ids are part of the response, so they are
// a function of the seed and the prompt: equal for a repeated request, distinct between turns.
func (r *Request) ComputeToolCallID(choiceIndex, callIndex int) string {
	digest := sha256.Sum256(fmt.Append(r.toolCallSeed[:], choiceIndex, callIndex))
	return fmt.Sprintf("call_%x", digest[:12])
}
