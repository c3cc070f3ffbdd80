package sample

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/kernel"
)

func padLogits(logits ...float32) []float32 {
	for len(logits)%kernel.Stripe != 0 {
		logits = append(logits, float32(math.Inf(-1)))
	}
	return logits
}

func generateLogits(seed, count int, stddev float64) []float32 {
	rng := rand.New(rand.NewPCG(uint64(seed), 0))
	logits := make([]float32, count)
	for i := range logits {
		logits[i] = float32(rng.NormFloat64() * stddev)
	}
	return padLogits(logits...)
}

func newTestWorkspace() *Workspace { return NewWorkspace(kernel.ListAvailable()[0]) }

// computeReferenceDistribution sorts all tokens by logit, then applies MinP, TopK and TopP in float64.
func computeReferenceDistribution(logits []float32, params engine.Sampling) map[int32]float64 {
	var ids []int32
	for id := range logits {
		ids = append(ids, int32(id))
	}
	slices.SortStableFunc(ids, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
	maxLogit := logits[ids[0]]
	computeWeight := func(id int32) float64 { return math.Exp(float64(logits[id]-maxLogit) / float64(params.Temperature)) }
	sumWeights := func(ids []int32) (sum float64) {
		for _, id := range ids {
			sum += computeWeight(id)
		}
		return sum
	}
	ids = slices.DeleteFunc(ids, func(id int32) bool { return computeWeight(id) < float64(params.MinP) })
	if params.TopK > 0 {
		ids = ids[:min(params.TopK, len(ids))]
	}
	if params.TopP > 0 {
		nucleusSize := 1
		for totalWeight := sumWeights(ids); sumWeights(ids[:nucleusSize]) < float64(params.TopP)*totalWeight; {
			nucleusSize++
		}
		ids = ids[:nucleusSize]
	}
	probabilities, sum := map[int32]float64{}, sumWeights(ids)
	for _, id := range ids {
		probabilities[id] = computeWeight(id) / sum
	}
	return probabilities
}

func TestSamplesFollowReferenceDistribution(t *testing.T) {
	const drawCount = 4000
	for i, params := range []engine.Sampling{
		{Temperature: 1},
		{Temperature: 0.5},
		{Temperature: 1, TopK: 5},
		{Temperature: 1, TopK: 1 << 30},
		{Temperature: 1.5, TopP: 0.6},
		{Temperature: 1, TopP: 1e-9},
		{Temperature: 1, MinP: 0.05},
		{Temperature: 2, MinP: 0.01, TopK: 40, TopP: 0.8},
	} {
		logits, workspace, actual := generateLogits(i, 2500, 3), newTestWorkspace(), map[int32]float64{}
		for drawIndex := range drawCount { // evenly spaced, so each frequency is accurate to 1/drawCount
			actual[workspace.sampleToken(logits, &params, (float64(drawIndex)+0.5)/drawCount)] += 1.0 / drawCount
		}
		expected := computeReferenceDistribution(logits, params)
		for id := range int32(len(logits)) {
			if math.Abs(actual[id]-expected[id]) > 1.1/drawCount || actual[id] > 0 && expected[id] == 0 {
				t.Errorf("%+v: token %d has frequency %.5f, expected %.5f", params, id, actual[id], expected[id])
			}
		}
	}
}

func TestRandomNumbersAreKeyedBySeedChoiceAndPosition(t *testing.T) {
	// From Python: int.from_bytes(sha256(struct.pack("<3Q", 7, 1, 42)).digest()[:8], "little") >> 11
	if actual := New(&engine.Request{Seed: 7, Choice: 1}).generateUniform(42) * (1 << 53); actual != 2281565661386253 {
		t.Errorf("actual %.0f, expected 2281565661386253", actual)
	}
}

func TestSampleSelectsMaxAdjustedLogit(t *testing.T) {
	type sampling = engine.Sampling
	for name, testCase := range map[string]struct {
		request  engine.Request
		expected int32
	}{
		"tie selects the lower id":        {engine.Request{}, 1},
		"top-k tie selects the lower id":  {engine.Request{Sampling: sampling{Temperature: 1, TopK: 1}}, 1},
		"near-zero temperature is greedy": {engine.Request{Sampling: sampling{Temperature: 1e-44}}, 1},
		"logit bias":                      {engine.Request{Sampling: sampling{LogitBias: map[int32]float32{0: 5.5}}}, 0},
		"repetition penalty includes the prompt": {
			engine.Request{Prompt: []int32{1, 2}, Sampling: sampling{RepetitionPenalty: 1.5}}, 3,
		},
		"presence penalty excludes the prompt": {
			engine.Request{Prompt: []int32{2}, Generated: []int32{1}, Sampling: sampling{PresencePenalty: 2}}, 2,
		},
		"frequency penalty scales with the count": {
			engine.Request{Generated: []int32{1, 1, 1, 2, 2}, Sampling: sampling{FrequencyPenalty: 0.4}}, 2,
		},
		"overflowing penalty is clamped": {
			engine.Request{Prompt: []int32{3}, Sampling: sampling{RepetitionPenalty: 1e-44, Temperature: 1}}, 3,
		},
		"stop tokens are suppressed below MinLen": {engine.Request{MinLen: 11, StopIDs: []int32{1, 2}}, 3},
		"stop tokens are allowed at MinLen":       {engine.Request{MinLen: 10, StopIDs: []int32{1, 2}}, 1},
		"all tokens are suppressed":               {engine.Request{MinLen: 11, StopIDs: []int32{0, 1, 2, 3}}, 0},
	} {
		if actual := New(&testCase.request).Sample(newTestWorkspace(), padLogits(-1, 4, 4, 3), 10).ID; actual != testCase.expected {
			t.Errorf("%s: actual token %d, expected %d", name, actual, testCase.expected)
		}
	}
}

func TestLogprobsUseUnadjustedLogits(t *testing.T) {
	logits := generateLogits(1, 50000, 4)
	request := engine.Request{Logprobs: true, TopLogprobs: 20, Sampling: engine.Sampling{Temperature: 0.3, LogitBias: map[int32]float32{77: 100}}}
	token := New(&request).Sample(newTestWorkspace(), logits, 0)

	expected := computeReferenceDistribution(logits, engine.Sampling{Temperature: 1})
	expectedTop := computeReferenceDistribution(logits, engine.Sampling{Temperature: 1, TopK: 20})
	if token.ID != 77 || len(token.TopCandidates) != 20 || math.Abs(float64(token.Logprob)-math.Log(expected[77])) > 1e-5 {
		t.Fatalf("actual %+v, expected token 77 with logprob %v", token, math.Log(expected[77]))
	}
	for i, topCandidate := range token.TopCandidates {
		if expectedTop[topCandidate.ID] == 0 || math.Abs(float64(topCandidate.Logprob)-math.Log(expected[topCandidate.ID])) > 1e-5 ||
			i > 0 && topCandidate.Logprob >= token.TopCandidates[i-1].Logprob {
			t.Errorf("candidate %d is %+v, expected logprob %v", i, topCandidate, math.Log(expected[topCandidate.ID]))
		}
	}
}

func TestNewSamplerContinuesSequenceIdentically(t *testing.T) {
	request := engine.Request{
		Prompt: []int32{5, 6, 7}, Seed: 9, Logprobs: true, TopLogprobs: 3,
		Sampling: engine.Sampling{Temperature: 0.9, TopP: 0.9, RepetitionPenalty: 1.3, FrequencyPenalty: 0.3, PresencePenalty: 0.1},
	}
	continued, uninterrupted := request, New(&request)
	for position := 3; position < 100; position++ {
		logits := generateLogits(position, 40, 1)
		expected := uninterrupted.Sample(newTestWorkspace(), logits, position)
		for _, kernels := range kernel.ListAvailable() {
			if actual := New(&continued).Sample(NewWorkspace(kernels), logits, position); !reflect.DeepEqual(actual, expected) {
				t.Fatalf("%s, position %d: actual %+v, expected %+v", kernels, position, actual, expected)
			}
		}
		continued.Advance(&engine.Event{Kind: engine.EventToken, Token: expected})
	}
}

// A failure means that the same logits now produce different tokens, which requires incrementing Version.
func TestSampledTokensMatchGoldenDigest(t *testing.T) {
	digest, workspace := sha256.New(), newTestWorkspace()
	for seed := range 60 {
		logits := generateLogits(seed, []int{40, 3000, 50000}[seed%3], []float64{0, 0.3, 3, 9}[seed%4])
		for i, params := range []engine.Sampling{
			{},
			{TopP: 0.1},
			{TopP: 0.9},
			{TopP: 0.9999},
			{TopK: 1},
			{TopK: 50},
			{TopK: 2000},
			{TopK: 1 << 30},
			{MinP: 0.05},
			{TopK: 40, TopP: 0.8},
			{MinP: 0.001, TopK: 500, TopP: 0.95},
		} {
			params.Temperature = 0.8
			fmt.Fprintln(digest, New(&engine.Request{Seed: uint64(seed), Sampling: params}).Sample(workspace, logits, i).ID)
		}
	}
	if actual := fmt.Sprintf("%d %x", Version, digest.Sum(nil)[:8]); actual != "1 ab5c41d7578a890c" {
		t.Errorf("version and digest %s differ from the golden value", actual)
	}
}

func BenchmarkSample(b *testing.B) {
	flat, workspace := generateLogits(0, 151936, 3), newTestWorkspace()
	peaked := slices.Clone(flat) // like typical model output: a few tokens hold nearly all the probability mass
	for i := range 20 {
		peaked[i*7001] = 20 - float32(i)/3
	}
	for _, request := range []engine.Request{
		{},
		{Logprobs: true, TopLogprobs: 5},
		{Sampling: engine.Sampling{Temperature: 1}},
		{Sampling: engine.Sampling{Temperature: 1, TopP: 0.9}},
		{Sampling: engine.Sampling{Temperature: 1, TopK: 50}},
	} {
		params, sampler := request.Sampling, New(&request)
		for shape, logits := range map[string][]float32{"flat": flat, "peaked": peaked} {
			b.Run(fmt.Sprintf("%s,temperature=%v,top_p=%v,top_k=%v,logprobs=%v", shape, params.Temperature, params.TopP, params.TopK, request.Logprobs), func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					sampler.Sample(workspace, logits, i)
				}
			})
		}
	}
}
