package vllm_test

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"iter"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/api"
	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/inference"
	"kvrelay/internal/testenv"
)

// A grammarRecorder is a fake engine that records the request's grammar and generates nothing.
type grammarRecorder struct{ grammar []byte }

func (r *grammarRecorder) Continue(_ context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	r.grammar = req.Grammar
	return func(yield func(*engine.Event, error) bool) {
		yield(&engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishLength}, nil)
	}
}

const tagMatchScript = `
import json, sys, xgrammar
from xgrammar.testing import _is_grammar_accept_string as accepts
for case in json.load(sys.stdin):
    grammar = xgrammar.Grammar.from_structural_tag(case["tag"])
    for text, expected in case["texts"].items():
        if accepts(grammar, text) != expected:
            print(case["name"], "must match" if expected else "must not match", repr(text))
print("checked")
`

// TestRealVLLMParsesStructuralTags checks with vLLM's xgrammar which outputs the structural tags of real chat templates allow.
func TestRealVLLMParsesStructuralTags(t *testing.T) {
	skipWithoutVLLM(t)
	const (
		schema = `{"type":"object","properties":{"n":{"$ref":"#/$defs/n"}},"required":["n"],"additionalProperties":false,"$defs":{"n":{"type":"integer"}}}`
		tools  = `"tools":[{"type":"function","function":{"name":"f","strict":true,"parameters":` + schema + `}},{"type":"function","function":{"name":"g"}}]`
		format = `"response_format":{"type":"json_schema","json_schema":{"name":"n","schema":` + schema + `}}`

		validValue, invalidValue = `{"n": 1}`, `{"n": "x"}`
		reasoning                = "<think>\nHm.\n</think>\n\n"
	)
	formatHermesCall := func(name, arguments string) string {
		return "<tool_call>\n" + `{"name": "` + name + `", "arguments": ` + arguments + "}\n</tool_call>"
	}
	callF, callG, invalidCall := formatHermesCall("f", validValue), formatHermesCall("g", "{}"), formatHermesCall("f", invalidValue)
	formatLlamaCall := func(arguments string) string { return `{"name": "f", "parameters": ` + arguments + "}" }
	type expectedMatches map[string]bool
	var cases []jsonObject
	for _, testCase := range []struct {
		model, extraMembers string
		expected            expectedMatches
	}{
		{"qwen2_5", tools + `,"tool_choice":"required"`, expectedMatches{callF: true, callF + "\n" + callG: true, invalidCall: false, "Hi": false, "": false, formatHermesCall("g", validValue): false, formatHermesCall("h", "{}"): false}},
		{"qwen2_5", tools + `,"tool_choice":{"type":"function","function":{"name":"g"}}`, expectedMatches{callG: true, callF: false, callG + "\n" + callG: false}},
		{"qwen2_5", tools, expectedMatches{"Hi": true, "Wait.\n" + callF + "\n" + callG: true, "Wait.\n" + invalidCall: false}},
		{"qwen2_5", tools + "," + format, expectedMatches{validValue: true, callF: true, invalidValue: false, "Hi": false}},
		{"qwen3", format, expectedMatches{validValue: true, reasoning + validValue: true, reasoning + invalidValue: false, reasoning: false, reasoning + "Hi</think>" + validValue: false}},
		{"qwen3", `"response_format":{"type":"json_object"}`, expectedMatches{reasoning + `{"a": [1, {"b": null}]}`: true, reasoning + "[]": false}},
		{"qwen3", tools + `,"tool_choice":"required"`, expectedMatches{reasoning + callF: true, callF: true, reasoning + "Hi": false}},
		{"llama3_2", tools, expectedMatches{"Hi {\nü": true, formatLlamaCall(validValue): true, formatLlamaCall(invalidValue): false, " " + formatLlamaCall(invalidValue): false}},
	} {
		processor, fakeEngine, server := must(chat.Load(testenv.FetchTokenizerDirectory(t, testCase.model), "")), &grammarRecorder{}, api.New(api.Config{})
		server.SetModels(inference.Model{Names: []string{"m"}, Text: processor, Engine: fakeEngine, GrammarFormat: engine.GrammarStructuredOutputs, ContextLen: 4096, VocabSize: processor.Tokenizer.Size()})
		response := httptest.NewRecorder()
		server.ServeHTTP(response, httptest.NewRequest(http.MethodPost, chatPath, strings.NewReader(`{"messages":[{"role":"user","content":"Hi"}],`+testCase.extraMembers+"}")))
		if response.Code != http.StatusOK {
			t.Fatal(response.Body)
		}
		cases = append(cases, jsonObject{"name": len(cases), "tag": gjson.GetBytes(fakeEngine.grammar, "structural_tag").Str, "texts": testCase.expected})
	}
	python := exec.Command(findPython(t), "-c", tagMatchScript)
	python.Stdin, python.Stderr = bytes.NewReader(must(json.Marshal(cases))), t.Output()
	if output, err := python.Output(); err != nil || string(output) != "checked\n" {
		t.Errorf("%v\n%s", err, output)
	}
}
