package api

import (
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/modelspec"
)

func TestModelSamplingDefaultsApplyOnlyToOmittedFields(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.updateModel(func(model *inference.Model) {
		model.SamplingDefaults = modelspec.SamplingDefaults{
			Temperature: new(float32(0.5)), TopP: new(float32(0.75)), TopK: new(20), MinP: new(float32(0.25)),
			RepetitionPenalty: new(float32(1.5)), FrequencyPenalty: new(float32(1)), PresencePenalty: new(float32(2)), MaxNewTokens: new(7),
		}
	})
	defaults := engine.Sampling{Temperature: 0.5, TopP: 0.75, TopK: 20, MinP: 0.25, RepetitionPenalty: 1.5, FrequencyPenalty: 1, PresencePenalty: 2}
	const neutralFields = `"temperature":0,"top_p":1,"top_k":0,"min_p":0,"repetition_penalty":1,"frequency_penalty":0,"presence_penalty":0`
	for _, testCase := range []struct {
		path, fields       string
		expectedSampling   engine.Sampling
		expectedTokenLimit int
	}{
		{chatPath, helloMessages, defaults, 7},
		{chatPath, helloMessages + `,"temperature":null,"max_tokens":9`, defaults, 9},
		{chatPath, helloMessages + "," + neutralFields, engine.Sampling{TopP: 1, RepetitionPenalty: 1}, 7},
		{responsesPath, `"input":"Hi"`, defaults, 7},
		{completionsPath, `"prompt":"Hi"`, defaults, 16},
	} {
		server.post(testCase.path, "{"+testCase.fields+"}").assertOK()
		actual := server.engine.GetLastRequest()
		assertEqual(t, "sampling of "+testCase.fields, actual.Sampling, testCase.expectedSampling)
		assertEqual(t, "token limit of "+testCase.fields, actual.MaxLen-len(actual.Prompt), testCase.expectedTokenLimit)
	}
	server.post(responsesPath, `{"input":"Hi"}`).assertField("temperature", 0.5).assertField("top_p", 0.75)
}

func TestFingerprintPinIsSharedOnlyWithinRequest(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.post(completionsPath, `{"prompt":"a","n":2}`).assertOK()
	server.post(completionsPath, `{"prompt":"a"}`).assertOK()
	requests, _ := server.engine.GetRequests()
	if requests[0].Pin == nil || requests[0].Pin != requests[1].Pin || requests[0].Pin == requests[2].Pin {
		t.Errorf("actual pins %p, %p and %p", requests[0].Pin, requests[1].Pin, requests[2].Pin)
	}
}
