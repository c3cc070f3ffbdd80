package sample

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"kvrelay/engine"
)

func TestSampleMaskedEqualsSampleOnMaskedLogits(t *testing.T) {
	for seed := range 300 {
		rng := rand.New(rand.NewPCG(uint64(seed), 1))
		logits, allowedFraction := generateLogits(seed, 200+rng.IntN(100), 2), rng.Float64()
		allowed, maskedLogits := make([]uint64, 2+rng.IntN(5)), slices.Clone(logits) // allowed may cover fewer or more tokens than logits
		for id := range max(len(logits), 64*len(allowed)) {
			if id < 64*len(allowed) && (id == 7 || rng.Float64() < allowedFraction) {
				allowed[id/64] |= 1 << (id % 64)
			} else if id < len(logits) {
				maskedLogits[id] = float32(math.Inf(-1))
			}
		}
		request := engine.Request{Seed: uint64(seed), Logprobs: true, TopLogprobs: 2, Sampling: []engine.Sampling{
			{}, {Temperature: 1}, {Temperature: 2, TopK: 5}, {Temperature: 0.7, TopP: 0.8}, {Temperature: 1, MinP: 0.1},
		}[seed%5]}
		actual, ok := New(&request).SampleMasked(newTestWorkspace(), logits, 3, allowed, false)
		expected := New(&request).ComputeLogprobs(newTestWorkspace(), logits, 3, New(&request).Sample(newTestWorkspace(), maskedLogits, 3).ID)
		if !ok || !reflect.DeepEqual(actual, expected) {
			t.Fatalf("seed %d: actual %+v, expected %+v", seed, actual, expected)
		}
	}
}

func TestSampleMaskedHandlesStopTokensAndBias(t *testing.T) {
	const stopID, noToken = 2, -1
	logits := padLogits(1, 2, 3, 0)
	for name, testCase := range map[string]struct {
		allowed       uint64
		isStopAllowed bool
		minLen        int
		bias          map[int32]float32
		expected      int32
	}{
		"stop token is suppressed although its bit is set": {allowed: 0b111, expected: 1},
		"stop token is allowed although its bit is clear":  {allowed: 0b011, isStopAllowed: true, expected: stopID},
		"stop token is suppressed below MinLen":            {allowed: 0b011, isStopAllowed: true, minLen: 9, expected: 1},
		"stop token is the only option below MinLen":       {isStopAllowed: true, minLen: 9, expected: stopID},
		"logit bias does not override the mask":            {allowed: 0b001, bias: map[int32]float32{0: -100, 3: 100, stopID: 100}, expected: 0},
		"no token is allowed":                              {allowed: 0b100, expected: noToken},
	} {
		for _, temperature := range []float32{0, 1e-3} {
			request := engine.Request{StopIDs: []int32{stopID}, MinLen: testCase.minLen, Sampling: engine.Sampling{Temperature: temperature, LogitBias: testCase.bias}}
			actual, ok := New(&request).SampleMasked(newTestWorkspace(), logits, 1, []uint64{testCase.allowed}, testCase.isStopAllowed)
			if ok != (testCase.expected != noToken) || ok && actual.ID != testCase.expected {
				t.Errorf("%s: actual token %d (ok: %v), expected %d", name, actual.ID, ok, testCase.expected)
			}
		}
	}
}
