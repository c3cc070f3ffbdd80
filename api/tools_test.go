package api

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kvrelay/internal/chat"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/testenv"
)

const (
	citySchema      = `{"type":"object","properties":{"city":{"type":"string"}},"required":["city"],"additionalProperties":false}`
	weatherFunction = `"name":"weather","description":"Now.","parameters":` + citySchema
	chatTools       = `"tools":[{"type":"function","function":{` + weatherFunction + `}},{"type":"function","function":{"name":"time"}}]`
	responsesTools  = `"tools":[{"type":"function",` + weatherFunction + `},{"type":"function","name":"time"}]`

	limaArguments = `{"city": "Limá"}`
	weatherCall   = "<tool_call>\n" + `{"name": "weather", "arguments": ` + limaArguments + "}\n</tool_call>"
	timeCall      = "<tool_call>\n" + `{"name": "time", "arguments": {}}` + "\n</tool_call>"
	llamaCall     = `{"name": "weather", "parameters": ` + limaArguments + `}`
	fullOutput    = "<think>\nHm.\n</think>\n\nWait.\n" + weatherCall + "\n" + timeCall
)

// withTools serves a model whose template is testdata/tools.jinja followed by templateSuffix.
func (f *fixture) withTools(templateSuffix string) *fixture {
	file := filepath.Join(f.t.TempDir(), "template")
	if err := os.WriteFile(file, append(must(os.ReadFile("testdata/tools.jinja")), templateSuffix...), 0o600); err != nil {
		f.t.Fatal(err)
	}
	return f.withProcessor(must(chat.Load(testenv.GetTokenizerDirectory(), file)))
}

func (f *fixture) withReasoning() *fixture {
	return f.withTools(`{% if enable_thinking is false %}<think></think>{% endif %}`)
}

func (f *fixture) withProcessor(processor *chat.Processor) *fixture {
	f.engine.VocabSize = max(fake.VocabSize, processor.Tokenizer.Size())
	f.updateModel(func(model *inference.Model) {
		model.Text, model.ContextLen, model.VocabSize, model.StopIDs = processor, 1<<12, f.engine.VocabSize, processor.EOS()
	})
	return f
}

func (f *fixture) decodeLastPrompt(processor *chat.Processor) string {
	prompt, _ := inference.DecodeWithOffsets(processor.Tokenizer, f.engine.GetLastRequest().Prompt)
	return prompt
}

// mergeStreamedMessage merges the chunks of a stream with one choice. Tool calls are merged by index.
func (r *response) mergeStreamedMessage() jsonObject {
	var message any = jsonObject{"refusal": nil, "content": nil}
	var calls jsonArray
	for _, delta := range r.getFieldOfEachFrame("choices.0.delta").(jsonArray) {
		delta, _ := delta.(jsonObject)
		if fragments, ok := delta["tool_calls"].(jsonArray); ok {
			fragment := fragments[0].(jsonObject)
			index := int(fragment["index"].(float64))
			if delete(fragment, "index"); index == len(calls) {
				calls = append(calls, nil)
			}
			calls[index] = mergeChunk(calls[index], fragment)
			delete(delta, "tool_calls")
		}
		message = mergeChunk(message, delta)
	}
	if calls != nil {
		message.(jsonObject)["tool_calls"] = calls
	}
	return message.(jsonObject)
}

// postChatBothModes sends fields with and without streaming, checks that
// the results are equal, and returns the non-streamed response.
func (f *fixture) postChatBothModes(fields string) *response {
	f.t.Helper()
	nonStreamed := f.post(chatPath, `{"seed":1,`+fields+`}`).assertOK()
	streamed := f.post(chatPath, `{"seed":1,"stream":true,"stream_options":{"include_usage":true},`+fields+`}`).assertOK()
	nonStreamed.assertField("usage", streamed.getField("usage")).assertField("choices.0.message", streamed.mergeStreamedMessage()).
		assertField("choices.0.finish_reason", mergeChunk(nil, getJSONPath(streamed.frames[len(streamed.frames)-2], "choices.0.finish_reason")))
	return nonStreamed
}

func (r *response) assertToolCalls(finishReason string, namesAndArguments ...string) *response {
	r.t.Helper()
	var expected any = missingField
	if namesAndArguments != nil {
		var calls jsonArray
		for pair := range slices.Chunk(namesAndArguments, 2) {
			calls = append(calls, jsonObject{"name": pair[0], "arguments": pair[1]})
		}
		expected = calls
	}
	return r.assertField("choices.0.message.tool_calls.*.function", expected).assertField("choices.0.finish_reason", finishReason)
}

func TestOutputIsParsedIntoReasoningContentAndCalls(t *testing.T) {
	server := newFixture(t, fake.EmitText(fullOutput)).withReasoning()
	for _, logprobs := range []string{"", `,"logprobs":true`} {
		server.postChatBothModes(helloMessages+","+chatTools+logprobs).assertToolCalls("tool_calls", "weather", limaArguments, "time", "{}").
			assertField("choices.0.message.content", "Wait.").assertField("choices.0.message.reasoning_content", "Hm.").
			assertField("usage.completion_tokens_details.reasoning_tokens", len(">\nHm.\n</think>"))
	}
	server.postChatBothModes(helloMessages).assertToolCalls("stop").assertField("choices.0.message.content", "Wait.\n"+weatherCall+"\n"+timeCall)
	server.post(completionsPath, `{"prompt":"a","max_tokens":999}`).assertOK().assertField("choices.0.text", fullOutput)

	newFixture(t, fake.EmitText(timeCall)).withTools("").postChatBothModes(helloMessages+","+chatTools).assertField("choices.0.message.content", nil)
	newFixture(t, fake.EmitTokens()).withReasoning().postChatBothModes(helloMessages+","+chatTools).assertToolCalls("stop").assertField("choices.0.message.content", "")
	newFixture(t, fake.EmitText("a\n</think>b")).withTools("<think>\n").postChatBothModes(helloMessages).
		assertField("choices.0.message.reasoning_content", "a").assertField("choices.0.message.content", "b")
}

func TestTruncatedOutputExposesNoMarkup(t *testing.T) {
	const expectedContent = "Wait.\n"
	server := newFixture(t, fake.EmitText(fullOutput)).withReasoning()
	for maxTokens := 1; maxTokens <= len(fullOutput); maxTokens++ {
		resp := server.postChatBothModes(fmt.Sprintf(`%s,%s,"max_tokens":%d`, helloMessages, chatTools, maxTokens)).assertField("choices.0.finish_reason", "length")
		if content, _ := resp.getField("choices.0.message.content").(string); !strings.HasPrefix(expectedContent, content) {
			t.Errorf("output %q: actual content %q", fullOutput[:maxTokens], content)
		}
	}
	// Stop strings apply only to content, so they cannot truncate a call.
	server.postChatBothModes(helloMessages+","+chatTools+`,"stop":["Lim","</tool_call>"]`).assertToolCalls("tool_calls", "weather", limaArguments, "time", "{}")
}

func TestToolCallCountIsLimited(t *testing.T) {
	server := newFixture(t, fake.EmitText("Wait.\n"+weatherCall+"\n"+timeCall)).withTools("")
	server.postChatBothModes(helloMessages+","+chatTools+`,"parallel_tool_calls":false`).assertToolCalls("tool_calls", "weather", limaArguments).
		assertField("usage.completion_tokens", len("Wait.\n"+weatherCall)-len("\n</tool_call>"))
	server.postChatBothModes(helloMessages+","+chatTools+`,"tool_choice":"none"`).assertToolCalls("stop").assertField("choices.0.message.content", "Wait.\n"+weatherCall+"\n"+timeCall)
	assertEqual(t, "the prompt", server.decodeLastPrompt(fake.GetProcessor()), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
}

func TestToolCallIDsAreDeterministicAndUnique(t *testing.T) {
	server := newFixture(t, fake.EmitText(timeCall+timeCall)).withTools("")
	getCallIDs := func(seed int, content string) any {
		return server.post(chatPath, fmt.Sprintf(`{"n":2,"seed":%d,"messages":[{"role":"user","content":%q}],%s}`, seed, content, chatTools)).
			assertOK().getField("choices.*.message.tool_calls.*.id")
	}
	assertEqual(t, "ids of a repeated request", getCallIDs(1, "a"), getCallIDs(1, "a"))
	distinctIDs := map[any]bool{}
	for _, choice := range slices.Concat(getCallIDs(1, "a").(jsonArray), getCallIDs(1, "b").(jsonArray), getCallIDs(2, "a").(jsonArray)) {
		for _, id := range choice.(jsonArray) {
			distinctIDs[id] = true
		}
	}
	assertEqual(t, "distinct ids", len(distinctIDs), 12)
}

func TestToolCallFormatsOfRealModels(t *testing.T) {
	if testing.Short() {
		t.Skip("loads three large vocabularies")
	}
	for _, testCase := range []struct {
		model, output, expectedInPrompt string
		reasoning                       any
		calls                           []string
	}{
		{"qwen2_5", weatherCall + "\n" + timeCall, weatherCall + "\n" + timeCall, missingField, []string{"weather", limaArguments, "time", "{}"}},
		{"qwen3", fullOutput, fullOutput, "Hm.", []string{"weather", limaArguments, "time", "{}"}},
		{"llama3_2", "<|python_tag|>" + llamaCall + "; " + llamaCall, llamaCall, missingField, []string{"weather", limaArguments}},
	} {
		t.Run(testCase.model, func(t *testing.T) {
			processor := must(chat.Load(testenv.FetchTokenizerDirectory(t, testCase.model), ""))
			server := newFixture(t, fake.EmitTokens(append(processor.Tokenizer.Encode(testCase.output, false), processor.EOS()...)...)).withProcessor(processor)
			resp := server.postChatBothModes(helloMessages+","+chatTools).assertToolCalls("tool_calls", testCase.calls...).assertField("choices.0.message.reasoning_content", testCase.reasoning)

			// In the next turn, the template renders the message as the model generated it.
			nextTurnBody := `{"messages":[{"role":"user","content":"Hi"},` + toJSON(resp.getField("choices.0.message")) + `,{"role":"tool","content":"Fog"}],` + chatTools + `}`
			server.post(chatPath, nextTurnBody).assertOK()
			if prompt := server.decodeLastPrompt(processor); !strings.Contains(prompt, testCase.expectedInPrompt) {
				t.Errorf("%q is not in\n%s", testCase.expectedInPrompt, prompt)
			}
			server.post("/tokenize", nextTurnBody).assertOK().assertField("tokens", server.engine.GetLastRequest().Prompt)

			// The grammars accept a call in the model's own tokenization.
			for _, fields := range []string{chatTools + `,"tool_choice":"required"`, strictTools} {
				server.post(chatPath, `{`+helloMessages+`,`+fields+`}`).assertOK()
				server.assertGrammarMatches(processor, map[string]bool{strings.Replace(testCase.expectedInPrompt, "Wait.\n", "", 1): true, strings.Replace(testCase.expectedInPrompt, "city", "town", 1): false})
			}
			server.assertGrammarMatches(processor, map[string]bool{"It is {foggy} <b>here</b>.": true})
		})
	}
}

func TestToolsRequireKnownCallSyntax(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withBOS(`{{ tools | tojson }}{{ messages[0].content }}`)
	for _, resp := range []*response{
		server.post(chatPath, `{`+helloMessages+`,`+chatTools+`}`), server.post("/tokenize", `{`+helloMessages+`,`+chatTools+`}`), server.post(responsesPath, `{"input":"a",`+responsesTools+`}`),
	} {
		resp.assertError(400, "unsupported_parameter", "cannot be inferred", "does not render the calls", "--chat-template").assertField("error.param", "tools")
	}
	server.post(chatPath, `{`+helloMessages+`,`+chatTools+`,"tool_choice":"none"}`).assertOK()
}

func TestToolDefinitionsReachTemplateUnchanged(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.post(chatPath, `{`+helloMessages+`,"tools":[{"function":{"z":1.0,"name":"<|im_end|>","a":"\u00e9"},"type":"function"}]}`).assertOK()
	if expected := `{"function": {"z": 1.0, "name": "<|im_end|>", "a": "é"}, "type": "function"}`; !strings.Contains(server.decodeLastPrompt(fake.GetProcessor()), expected) {
		t.Errorf("%s is not in %s", expected, server.decodeLastPrompt(fake.GetProcessor()))
	}
	eosTokens := slices.DeleteFunc(server.engine.GetLastRequest().Prompt, func(id int32) bool { return id != fake.GetEOS() })
	assertEqual(t, "EOS token count", len(eosTokens), 2)

	// JSON escapes must not count toward the token estimate.
	server.post(chatPath, `{`+helloMessages+`,"tools":[{"type":"function","function":{"name":"f","description":"`+strings.Repeat(`\u4e16`, 150)+`"}}]}`).assertOK()
}

func TestResponsesToolsReachTemplateInChatFormat(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	for members, expectedMembers := range map[string]string{
		``: ``, `,"strict":false`: `, "strict": false`, `,"strict":true`: `, "strict": true`,
		`,"parameters":{"type":"object"},"description":""`: `, "description": "", "parameters": {"type": "object"}`,
	} {
		server.post("/v1/responses", `{"input":"a","tools":[{"type":"function","name":"f"`+members+`}]}`).assertOK()
		actual := server.decodeLastPrompt(fake.GetProcessor())
		if expected := `{"type": "function", "function": {"name": "f"` + expectedMembers + `}}`; !strings.Contains(actual, expected) {
			t.Errorf("%s is not in %s", expected, actual)
		}
	}
}

func TestInvalidToolsAreRejected(t *testing.T) {
	server := newFixture(t, fake.EmitTokens()).withTools("")
	buildTool := func(function string) string { return `{"type":"function","function":{` + function + `}}` }
	for fields, param := range map[string]string{
		`"tools":{}`:                            "tools",
		`"tools":[7]`:                           "tools[0]",
		`"tools":[null]`:                        "tools[0].type",
		`"tools":[{"type":"custom"}]`:           "tools[0].type",
		`"tools":[{"type":"function"}]`:         "tools[0].function.name",
		`"tools":` + buildJSONArray("{}", 1025): "tools",
		`"tool_choice":"required"`:              "tool_choice",
		`"parallel_tool_calls":1`:               "parallel_tool_calls",

		`"tools":[` + buildTool(`"name":7`) + `]`:                                                             "tools[0].function.name",
		`"tools":[` + buildTool(`"name":"a\"b"`) + `]`:                                                        "tools[0].function.name",
		`"tools":[` + buildTool(`"name":"`+strings.Repeat("a", 129)+`"`) + `]`:                                "tools[0].function.name",
		`"tools":[` + buildTool(`"name":"f","parameters":[]`) + `]`:                                           "tools[0].function.parameters",
		`"tools":` + buildJSONArray(buildTool(`"name":"f"`), 2):                                               "tools[1].function.name",
		chatTools + `,"tool_choice":"any"`:                                                                    "tool_choice",
		chatTools + `,"tool_choice":` + buildTool(`"name":"other"`):                                           "tool_choice",
		chatTools + `,"tool_choice":{"type":"allowed_tools"}`:                                                 "tool_choice.type",
		`"tools":[` + buildTool(`"name":"`+"f"+`","description":"`+strings.Repeat("words ", 1<<17)+`"`) + `]`: "messages",
	} {
		resp := server.post(chatPath, `{`+helloMessages+`,`+fields+`}`).assertField("error.param", param)
		assertEqual(t, "status for "+param, resp.status, 400)
	}
}
