package native

import (
	"testing"

	"kvrelay/internal/modelspec"
)

func TestDefaultLimitsFitModelAndMemory(t *testing.T) {
	// A block of 16 tokens takes 8,256 bytes.
	spec := modelspec.Config{LayerCount: 2, KVHeadCount: 1, HeadSize: 64, ContextLen: 100_000}
	for name, testCase := range map[string]struct{ contextLen, cacheTokens, maxPoolBytes, expectedContextLen, expectedCacheTokens int }{
		"ample memory":                    {0, 0, 1 << 30, 32768, 32768},
		"memory for ten blocks":           {0, 0, 90_000, 160, 160},
		"a context beyond that memory":    {1000, 0, 90_000, 1000, 1008},
		"a short context":                 {100, 0, 1 << 30, 100, 32768},
		"a pool above the context length": {0, 200_000, 90_000, 100_000, 200_000},
	} {
		actual, err := Limits{ContextLen: testCase.contextLen, CacheTokens: testCase.cacheTokens, BlockSize: testBlockSize, MaxBatchTokens: 1, MaxSeqs: 1}.ResolveDefaults(spec, testCase.maxPoolBytes)
		if err != nil || actual.ContextLen != testCase.expectedContextLen || actual.CacheTokens != testCase.expectedCacheTokens {
			t.Errorf("%s: %+v, %v", name, actual, err)
		}
	}
}
