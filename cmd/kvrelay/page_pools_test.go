package main

import (
	"math"
	"slices"
	"testing"

	"kvrelay/engine/native"
	"kvrelay/internal/modelspec"
)

func TestPagePoolsShareOneBudget(t *testing.T) {
	const mib = 1 << 20
	// A token takes 2 (key and value) × 2 bytes × layers × heads × head size.
	newRequest := func(tokenKiB, contextLen, cacheTokens int) poolRequest {
		return poolRequest{
			limits: native.Limits{ContextLen: contextLen, CacheTokens: cacheTokens, BlockSize: 16, MaxBatchTokens: 1, MaxSeqs: 1},
			spec:   modelspec.Config{ContextLen: 65536, LayerCount: tokenKiB, KVHeadCount: 4, HeadSize: 64},
		}
	}
	small, large, drafted := newRequest(16, 0, 0), newRequest(112, 0, 0), newRequest(112, 0, 0)
	drafted.draftSpec = small.spec
	for _, testCase := range []struct {
		name           string
		requests       []poolRequest
		budgetBytes    int
		expectedTokens []int
	}{
		{"one model", []poolRequest{small}, 256 * mib, []int{16384}},
		{"equal token counts", []poolRequest{small, large}, 256 * mib, []int{2048, 2048}},
		{"a draft model's pages count", []poolRequest{drafted}, 256 * mib, []int{2048}},
		{"an explicit size is subtracted", []poolRequest{small, newRequest(112, 0, 1024)}, 256 * mib, []int{9216, 1024}},
		{"a context length is subtracted", []poolRequest{small, newRequest(16, 12288, 0)}, 256 * mib, []int{4096, 12288}},
		{"upper bounds", []poolRequest{small, newRequest(128, 0, 0)}, math.MaxInt, []int{32768, 16384}},
		{"lower bound", []poolRequest{small, newRequest(128, 0, 0)}, -mib, []int{2048, 256}},
	} {
		var actualTokens []int
		for _, limits := range sizePagePools(testCase.requests, testCase.budgetBytes) {
			actualTokens = append(actualTokens, limits.CacheTokens)
		}
		// The estimate of a page includes the header of its block, which can cost one page.
		if !slices.EqualFunc(actualTokens, testCase.expectedTokens, func(actual, expected int) bool { return actual == expected || actual == expected-16 }) {
			t.Errorf("%s: actual %v tokens, expected %v", testCase.name, actualTokens, testCase.expectedTokens)
		}
	}
}
