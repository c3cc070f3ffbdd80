package inference

import (
	"context"
	"crypto/sha256"
	"fmt"

	"kvrelay/engine"
	"kvrelay/internal/grammar"
	"kvrelay/internal/optional"
	"kvrelay/internal/toolcall"
)

// buildGrammar returns the output constraint in the backend's format, or nil if the output is unconstrained.
func (r *Request) buildGrammar(chatRequest *ChatRequest) ([]byte, error) {
	format, tools := chatRequest.Format, &chatRequest.Tools
	if format.Type != FormatJSONSchema && !optional.IsAbsent(format.Schema) {
		return nil, NewInvalidValueError(format.Param+".type", `must be "json_schema", since a schema is given`)
	}
	if !format.IsConstrained() && (r.parserConfig.MaxCalls == 0 || tools.mode == ToolModeAuto && !tools.hasStrictTool()) {
		return nil, nil
	}
	return r.getOrCompileGrammar(r.computeGrammarKey(chatRequest), func(ctx context.Context) ([]byte, error) {
		return chatRequest.compileGrammar(ctx, &toolcall.ConstraintBuilder{
			Config: r.parserConfig, GetTokenID: r.model.Text.GetTokenID, StopIDs: r.model.StopIDs,
			NeedsTag: r.model.GrammarFormat == engine.GrammarStructuredOutputs,
		})
	})
}

// computeGrammarKey hashes every input of the grammar. It includes the root hash, so
// that the latency of a cache hit does not reveal one tenant's schema to another.
func (r *Request) computeGrammarKey(chatRequest *ChatRequest) string {
	hash, format, tools := sha256.New(), chatRequest.Format, &chatRequest.Tools
	fmt.Fprintf(hash, "%x %#v %d %q %q %q %s",
		r.baseRequest.RootHash, r.parserConfig, tools.mode, tools.forcedName, chatRequest.MessagesParam, format.Type, []byte(format.Schema))
	fmt.Fprintf(hash, "\x00%d", r.model.GrammarFormat)
	fmt.Fprintf(hash, " %q %q %q", format.Regex, format.Choices, format.CompactParam)
	for _, tool := range tools.tools {
		fmt.Fprintf(hash, "\x00%t %s", tool.isStrict(), []byte(tool.Parameters)) // JSON cannot contain the NUL separator.
	}
	return string(hash.Sum(nil))
}

// compileGrammar returns the native grammar, or vLLM's structured_outputs if builder.NeedsTag. Both reject the
// requests that the native grammar cannot enforce.
func (c *ChatRequest) compileGrammar(ctx context.Context, builder *toolcall.ConstraintBuilder) ([]byte, error) {
	param := "tools"
	if c.Format.IsConstrained() {
		param = c.Format.Param
	}
	// The schema of a non-strict tool must never cause an error, so a failure is retried without those schemas.
	for isStrictOnly := builder.MaxCalls == 0; ; isStrictOnly = true {
		compiler := grammar.NewCompiler(ctx)
		output, err := c.buildOutputConstraint(ctx, builder, compiler, isStrictOnly)
		if err != nil {
			return nil, err
		}
		compiled, err := compiler.Compile(output.Rule)
		switch {
		case err == nil && builder.NeedsTag:
			return c.encodeStructuredOutputs(&builder.Config, output.Tag)
		case err == nil:
			return compiled, nil
		case isStrictOnly:
			return nil, NewInvalidValueError(param, "cannot be enforced: %s", TruncateText(err.Error()))
		}
	}
}

// buildOutputConstraint returns the constraint of the whole output. compiler is for the schemas that must be
// enforced.
func (c *ChatRequest) buildOutputConstraint(
	ctx context.Context, builder *toolcall.ConstraintBuilder, compiler grammar.SchemaCompiler, isStrictOnly bool,
) (output toolcall.Constraint, err error) {
	var content toolcall.Constraint
	if c.Format.IsConstrained() {
		if content.Rule, err = c.Format.buildRule(compiler); err == nil && builder.NeedsTag && !builder.IsVerbatim() {
			content.Tag, err = c.Format.buildTagFormat()
		}
	}
	var functions []toolcall.Function
	if err == nil && builder.MaxCalls > 0 {
		functions, err = c.Tools.buildFunctions(ctx, builder, compiler, isStrictOnly)
	}
	switch {
	case err != nil:
		return output, err
	case c.Tools.mode == ToolModeRequired:
		return builder.BuildOutput(nil, functions), nil
	case c.Format.IsConstrained():
		// Agents send a format and tools on every turn, and the model chooses between them.
		return builder.BuildOutput(&content, functions), nil
	}
	return builder.BuildFreeOutput(functions), nil
}
