package api

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/grammar"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
)

const (
	strictTools = `"tools":[{"type":"function","function":{"strict":true,` + weatherFunction + `}},{"type":"function","function":{"name":"time"}}]`
	cityFormat  = `"response_format":{"type":"json_schema","json_schema":{"name":"c","schema":` + citySchema + `}}`
	// unenforceableSchema has a keyword that no grammar can enforce.
	unenforceableSchema = `{"type":"object","properties":{"a":{"type":"array","uniqueItems":true}}}`
)

// assertGrammarMatches checks, for each output in expectedMatches, whether the last request's grammar matches it.
func (f *fixture) assertGrammarMatches(processor *chat.Processor, expectedMatches map[string]bool) {
	f.t.Helper()
	vocabulary := grammar.NewVocabulary(processor.Tokenizer)
	for output, expected := range expectedMatches {
		matcher, ok := must(vocabulary.NewMatcher(f.engine.GetLastRequest().Grammar)), true
		for _, id := range processor.Tokenizer.Encode(output, false) {
			ok = ok && matcher.AcceptToken(id)
		}
		assertEqual(f.t, "the grammar matches "+output, ok && matcher.IsAccepting(), expected)
	}
}

func TestGrammarMatchesOnlyAllowedOutputs(t *testing.T) {
	const freeText, otherJSON = "Fog <b>here</b>.", `{"a": [1]}`
	bothCalls, invalidCall := weatherCall+"\n"+timeCall, strings.Replace(weatherCall, "city", "town", 1)
	outputs := []string{"", freeText, otherJSON, limaArguments, weatherCall, timeCall, bothCalls, invalidCall, freeText + "\n" + weatherCall}
	for fields, allowedOutputs := range map[string][]string{
		`"response_format":{"type":"json_object"}`: {otherJSON, limaArguments},
		cityFormat:                              {limaArguments},
		chatTools + `,"tool_choice":"required"`: {weatherCall, timeCall, bothCalls},
		chatTools + `,"tool_choice":"required","parallel_tool_calls":false`:         {weatherCall, timeCall},
		chatTools + `,"tool_choice":{"type":"function","function":{"name":"time"}}`: {timeCall},
		chatTools + "," + cityFormat:                               {limaArguments, weatherCall, timeCall, bothCalls},
		chatTools + "," + cityFormat + `,"tool_choice":"none"`:     {limaArguments},
		chatTools + "," + cityFormat + `,"tool_choice":"required"`: {weatherCall, timeCall, bothCalls},
		strictTools: {"", freeText, otherJSON, limaArguments, weatherCall, timeCall, bothCalls, freeText + "\n" + weatherCall},
	} {
		t.Run("", func(t *testing.T) {
			t.Log(fields)
			withoutReasoning, withReasoning := map[string]bool{}, map[string]bool{}
			for i, output := range append(outputs, allowedOutputs...) {
				withoutReasoning[output], withReasoning["<think>\n{ Hm.\n</think>\n\n"+output] = i >= len(outputs), i >= len(outputs)
			}
			server := newFixture(t, fake.EmitTokens()).withReasoning()
			server.post(chatPath, `{`+helloMessages+`,`+fields+`}`).assertOK()
			server.assertGrammarMatches(fake.GetProcessor(), withoutReasoning)
			server.assertGrammarMatches(fake.GetProcessor(), withReasoning)
		})
	}
}

func TestGrammarCacheHitsOnlyForEqualInputs(t *testing.T) {
	const requiredChoice = `,"tool_choice":"required"`
	cachedFixture := newFixture(t, fake.EmitTokens()).withReasoning()
	getGrammar := func(f *fixture, fields string) []byte {
		f.post(chatPath, `{`+helloMessages+`,`+fields+`}`).assertOK()
		return f.engine.GetLastRequest().Grammar
	}
	for _, fields := range []string{
		cityFormat,
		strings.ReplaceAll(cityFormat, "city", "town"),
		`"response_format":{"type":"json_object"}`,
		cityFormat + `,"chat_template_kwargs":{"enable_thinking":false}`,
		cityFormat + "," + strictTools,
		strictTools,
		strictTools + requiredChoice,
		strings.ReplaceAll(strictTools, "city", "town") + requiredChoice,
		strings.Replace(strictTools, "time", "date", 1) + requiredChoice,
		strictTools + requiredChoice + `,"parallel_tool_calls":false`,
		strictTools + `,"tool_choice":{"type":"function","function":{"name":"time"}}`,
	} {
		firstGrammar := getGrammar(cachedFixture, fields)
		assertEqual(t, "the grammar of "+fields, firstGrammar, getGrammar(newFixture(t, fake.EmitTokens()).withReasoning(), fields))
		repeatedGrammar, saltedGrammar := getGrammar(cachedFixture, fields), getGrammar(cachedFixture, fields+`,"cache_salt":"s"`)
		assertEqual(t, "cache hit for the same request, and for another salt", jsonArray{&firstGrammar[0] == &repeatedGrammar[0], &firstGrammar[0] == &saltedGrammar[0]}, jsonArray{true, false})
	}

	bodyFormat := `{` + helloMessages + requiredChoice + `,"tools":[{"type":"function","function":{"name":"f","strict":%t,"parameters":` + unenforceableSchema + `}}]}`
	cachedFixture.post(chatPath, fmt.Sprintf(bodyFormat, false)).assertOK()
	cachedFixture.post(chatPath, fmt.Sprintf(bodyFormat, true)).assertError(400, "invalid_value", "uniqueItems")
}

func TestGrammarFollowsReasoningModeOfPrompt(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withReasoning()
	server.post(chatPath, `{`+helloMessages+`,`+cityFormat+`,"chat_template_kwargs":{"enable_thinking":false}}`).assertOK()
	server.assertGrammarMatches(fake.GetProcessor(), map[string]bool{limaArguments: true, "<think>a</think>" + limaArguments: false})
	server.withTools("<think>\n").post(chatPath, `{`+helloMessages+`,`+cityFormat+`}`).assertOK()
	server.assertGrammarMatches(fake.GetProcessor(), map[string]bool{limaArguments: false, "a</think>" + limaArguments: true})
}

func TestUnconstrainedRequestsHaveNoGrammar(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withReasoning()
	for _, fields := range []string{chatTools, strictTools + `,"tool_choice":"none"`, `"response_format":{"type":"text"}`} {
		server.post(chatPath, `{`+helloMessages+`,`+fields+`}`).assertOK()
		assertEqual(t, "the grammar of "+fields, server.engine.GetLastRequest().Grammar, nil)
	}
}

func TestTagsInJSONOutputAreNotParsed(t *testing.T) {
	const output = `{"city": "<tool_call>{</think>"}`
	newFixture(t, fake.EmitText(output)).withReasoning().postChatBothModes(helloMessages+","+chatTools+","+cityFormat).assertToolCalls("stop").assertField("choices.0.message.content", output)
}

func TestConstrainedOutputCanFinishWithoutToken(t *testing.T) {
	server := newFixture(t, fake.EmitEvents(func(_ context.Context, _ engine.Request, yield func(*engine.Event, error) bool) {
		yield(&engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishStop}, nil)
	}, fake.NewTokenEvent("{"), fake.NewTokenEvent("}")))
	server.postChatBothModes(helloMessages+`,"stop":"}!","response_format":{"type":"json_object"}`).assertField("choices.0.message.content", "{}")
}

func TestToolArgumentsMustBeObject(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withTools("")
	buildCall := func(arguments string) string { return strings.Replace(timeCall, "{}", arguments, 1) }
	for _, parameters := range []string{`{ }`, `{"properties":{"a":{}}}`, `{"type":"string"}`, unenforceableSchema, `{"type":"object","enum":[]}`} {
		server.post(chatPath, `{`+helloMessages+`,"tool_choice":"required","tools":[{"type":"function","function":{"name":"time","parameters":`+parameters+`}}]}`).assertOK()
		server.assertGrammarMatches(fake.GetProcessor(), map[string]bool{buildCall(`{"a": []}`): true, buildCall(`"a"`): false})
	}

	// An unenforceable non-strict schema does not disable enforcement of the other schemas.
	tools := strings.Replace(chatTools, "[", `[{"type":"function","function":{"name":"odd","parameters":`+unenforceableSchema+`}},`, 1)
	server.post(chatPath, `{`+helloMessages+`,"tool_choice":"required",`+tools+`}`).assertOK()
	server.assertGrammarMatches(fake.GetProcessor(), map[string]bool{weatherCall: true, strings.Replace(weatherCall, "city", "town", 1): false})
}

func TestUnenforceableSchemasAreRejected(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withTools("")
	server.updateModel(func(model *inference.Model) { model.ContextLen = 1 << 20 })
	buildFormatBody := func(schema string) string {
		return `{` + helloMessages + `,"response_format":{"type":"json_schema","json_schema":{"schema":` + schema + `}}}`
	}
	buildStrictTool := func(name, schema string) string {
		return fmt.Sprintf(`{"type":"function","function":{"name":%q,"strict":true,"parameters":%s}}`, name, schema)
	}
	buildLargeSchema := func(size int) string { return `{"description":"` + strings.Repeat(" ", size) + `"}` }
	for _, testCase := range []struct{ path, body, param, expectedText string }{
		{chatPath, buildFormatBody(unenforceableSchema), "response_format.json_schema.schema", "uniqueItems"},
		{chatPath, buildFormatBody("null"), "response_format.json_schema.schema", "is required"},
		{chatPath, buildFormatBody(buildLargeSchema(512 << 10)), "response_format.json_schema.schema", "512 KiB"},
		{chatPath, `{` + helloMessages + `,"response_format":{"type":"regex"}}`, "response_format.type", "json_object"},
		{chatPath, strings.Replace(buildFormatBody(citySchema), "json_schema", "json_object", 1), "response_format.type", "a schema is given"},
		{responsesPath, `{"input":"a","text":{"format":{"schema":` + citySchema + `}}}`, "text.format.type", "a schema is given"},
		{chatPath, `{` + helloMessages + `,"tools":[` + buildStrictTool("f", unenforceableSchema) + `]}`, "tools[0].function.parameters", "uniqueItems"},
		{chatPath, `{` + helloMessages + `,"tools":[` + buildStrictTool("f", `{"type":"string"}`) + `]}`, "tools[0].function.parameters.type", "object"},
		{chatPath, `{` + helloMessages + `,"tools":[` + buildStrictTool("f", buildLargeSchema(256<<10)) + "," + buildStrictTool("g", buildLargeSchema(256<<10)) + `]}`, "tools", "512 KiB"},
		{responsesPath, `{"input":"a","text":{"format":{"type":"json_schema","schema":` + unenforceableSchema + `}}}`, "text.format.schema", "uniqueItems"},
		{responsesPath, `{"input":"a","tools":[{"type":"function","name":"f","strict":true,"parameters":` + unenforceableSchema + `}]}`, "tools[0].parameters", "uniqueItems"},
	} {
		server.post(testCase.path, testCase.body).assertError(400, "invalid_value", testCase.expectedText).assertField("error.param", testCase.param)
	}
	server.post(chatPath, `{`+helloMessages+`,"response_format":{"type":"json_object","schema":`+citySchema+`}}`).
		assertError(400, "unsupported_parameter", "json_schema").assertField("error.param", "response_format.schema")
}
