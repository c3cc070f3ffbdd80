package api

import (
	"encoding/json/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"kvrelay/internal/inference/fake"

	"github.com/rs/zerolog"
)

func getSampleBodies() []string {
	return []string{
		`{"prompt":["a","é"],"n":2,"echo":true,"logprobs":2,"max_tokens":3,"stop":["b"],"seed":-1}`,
		`{"prompt":[[1,329],[200]],"echo":true,"logprobs":0,"max_tokens":0,"stream":true,"logit_bias":{"1":2},"stop_token_ids":[3]}`,
		`{"prompt":"<|im_end|>","top_k":5,"top_p":0,"min_tokens":1,"ignore_eos":true,"add_special_tokens":false,"return_token_strs":true}`,
		`{"messages":[{"role":"developer","content":[{"type":"text","text":"a"}]},{"role":"assistant","content":null,
			"tool_calls":[{"id":"1","type":"function","function":{"name":"f","arguments":"{\"a\":1}"}}]},
			{"role":"tool","tool_call_id":"1","content":"b"}],"chat_template_kwargs":{"a":[1,{"b":null}]},
			"logprobs":true,"top_logprobs":1,"max_tokens":4,"stream":true,"stream_options":{"include_usage":true}}`,
		`{"model":"alias","tokens":[0,200,329],"tools":[],"response_format":{"type":"text"}}`,
		`{` + helloMessages + `,` + strictTools + `,` + cityFormat + `,"tool_choice":{"type":"function","function":{"name":"time"}},"parallel_tool_calls":false}`,
		`{"input":[{"role":"user","content":[{"type":"input_text","text":"a"}]},{"type":"reasoning","content":[{"type":"reasoning_text","text":"b"}]},
			{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},{"type":"function_call_output","call_id":"1","output":"c"}],
			"instructions":"d","metadata":{"a":"b"},"include":[""],"reasoning":{"effort":null},"max_output_tokens":3,"stream":true}`,
		`{"input":"a",` + responsesTools + `,"tool_choice":"required",
			"text":{"verbosity":"medium","format":{"type":"json_schema","name":"n","strict":true,"schema":{"enum":[1]}}}}`,
	}
}

// newFuzzTarget returns a function that sends a body to every endpoint. It checks that each response
// conforms to openapi.yaml and is not a 5xx, and that the engine receives only valid requests.
func newFuzzTarget() func(t *testing.T, body string) {
	server, backend := New(Config{Log: zerolog.Nop()}), &fake.Engine{Script: fake.EmitText("aé\xffb" + timeCall)}
	model := fake.NewModel(backend)
	model.ContextLen = 1 << 10
	server.SetModels(model)
	return func(t *testing.T, body string) {
		backend.Reset(t)
		for _, path := range []string{completionsPath, chatPath, responsesPath, "/tokenize", "/detokenize"} {
			req, w := httptest.NewRequest(http.MethodPost, path, strings.NewReader(body)), httptest.NewRecorder()
			server.ServeHTTP(w, req)
			if w.Code >= http.StatusInternalServerError {
				t.Fatalf("%s %s: %d %s", path, body, w.Code, w.Body)
			}
			(&response{t: t, status: w.Code, header: w.Header(), body: w.Body.String()}).parseBody(req)
		}
	}
}

func FuzzRequests(f *testing.F) {
	for _, body := range getSampleBodies() {
		f.Add(body)
	}
	f.Fuzz(newFuzzTarget())
}

// Each value in the sample bodies is replaced by a value of each JSON type.
func TestWrongTypeInAnyFieldCausesNoServerError(t *testing.T) {
	sendBody := newFuzzTarget()
	for _, body := range getSampleBodies() {
		var root any
		if err := json.Unmarshal([]byte(body), &root); err != nil {
			t.Fatal(err)
		}
		var visitValue func(value any, setValue func(any))
		visitValue = func(value any, setValue func(any)) {
			for _, replacement := range (jsonArray{nil, true, -1, 1e30, "", jsonArray{nil}, jsonObject{}}) {
				setValue(replacement)
				sendBody(t, toJSON(root))
			}
			setValue(value)
			switch value := value.(type) {
			case jsonArray:
				for i, item := range value {
					visitValue(item, func(v any) { value[i] = v })
				}
			case jsonObject:
				for name, member := range value {
					visitValue(member, func(v any) { value[name] = v })
				}
			}
		}
		visitValue(root, func(v any) { root = v })
	}
}
