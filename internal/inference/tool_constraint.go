package inference

import (
	"context"
	"encoding/json/jsontext"

	"kvrelay/internal/grammar"
	"kvrelay/internal/optional"
	"kvrelay/internal/toolcall"

	"github.com/tidwall/gjson"
)

// The schemas of a function without parameters, and of one whose own schema is not enforced.
const (
	noArgumentsSchema  = `{"type":"object","properties":{}}`
	anyArgumentsSchema = `{"type":"object"}`
)

// buildFunctions returns the callable tools with the constraints of their arguments. If isStrictOnly is set, a
// non-strict tool accepts any arguments.
func (c *ToolConfig) buildFunctions(
	ctx context.Context, builder *toolcall.ConstraintBuilder, strictCompiler grammar.SchemaCompiler, isStrictOnly bool,
) ([]toolcall.Function, error) {
	tools, totalBytes, strictBytes := c.getCallableTools(), 0, 0
	for _, tool := range tools {
		if totalBytes += len(tool.Parameters); tool.isStrict() {
			strictBytes += len(tool.Parameters)
		}
	}
	if strictBytes > maxSchemaBytes {
		return nil, NewInvalidValueError("tools", "has more than %d KiB of strict schemas", maxSchemaBytes>>10)
	}
	anyArguments, err := builder.BuildArguments(grammar.NewCompiler(ctx), []byte(anyArgumentsSchema), false)
	if err != nil {
		return nil, err
	}

	// Non-strict schemas have their own budget, so that they cannot make a strict one fail.
	nonStrictCompiler, functions := grammar.NewCompiler(ctx), make([]toolcall.Function, len(tools))
	for i, tool := range tools {
		functions[i] = toolcall.Function{Name: tool.Name, Arguments: anyArguments}
		switch {
		case tool.isStrict():
			if functions[i].Arguments, err = tool.buildStrictArguments(builder, strictCompiler); err != nil {
				return nil, err
			}
		case !isStrictOnly && totalBytes <= maxSchemaBytes:
			if arguments, err := builder.BuildArguments(nonStrictCompiler, tool.getSchema(), false); err == nil {
				functions[i].Arguments = arguments
			}
		}
	}
	return functions, nil
}

func (t Tool) getSchema() jsontext.Value {
	if optional.IsAbsent(t.Parameters) {
		return jsontext.Value(noArgumentsSchema)
	}
	return t.Parameters
}

func (t Tool) buildStrictArguments(builder *toolcall.ConstraintBuilder, compiler grammar.SchemaCompiler) (arguments toolcall.Constraint, err error) {
	param, schema := t.getSchemaParam(), t.getSchema()
	if schemaType := gjson.GetBytes(schema, "type"); schemaType.Exists() && schemaType.Str != "object" {
		return arguments, NewInvalidValueError(param+".type", `must be "object"`)
	}
	if arguments, err = builder.BuildArguments(compiler, schema, true); err != nil {
		return arguments, NewInvalidValueError(param, "cannot be enforced: %s", TruncateText(err.Error()))
	}
	if builder.NeedsTag {
		err = validateTagSchema(param, schema)
	}
	return arguments, err
}
