package proxy

import (
	"encoding/json/v2"
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/rawjson"
)

func TestCountSequences(t *testing.T) {
	const contextLen = 1000
	for _, test := range []struct {
		path, body string
		expected   [2]int
	}{
		{engine.PathCompletions, `{"prompt":[1,2,3],"n":2}`, [2]int{2, 16}},
		{engine.PathCompletions, `{"prompt":["a","b","c"],"n":2,"max_tokens":7}`, [2]int{6, 7}},
		{engine.PathCompletions, `{"prompt":[[1],[2]],"max_tokens":null}`, [2]int{2, contextLen}},
		{engine.PathCompletions, `{"prompt":"a","n":2,"max_tokens":"7"}`, [2]int{2, contextLen}},
		{engine.PathChat, `{"n":3}`, [2]int{3, contextLen}},
		{engine.PathChat, `{"n":3,"max_tokens":1,"max_completion_tokens":1e30}`, [2]int{3, contextLen}},
	} {
		var fields passthroughRequest
		if err := json.Unmarshal([]byte(test.body), &fields); err != nil {
			t.Fatal(err)
		}
		if count, maxTokens := countSequences(rawjson.ParseObject([]byte(test.body)), &fields, test.path, contextLen); [2]int{count, maxTokens} != test.expected {
			t.Errorf("%s: actual %d sequences of %d tokens, expected %v", test.body, count, maxTokens, test.expected)
		}
	}
}
