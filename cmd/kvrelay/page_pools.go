package main

import (
	"math"
	"sort"

	"kvrelay/engine/native"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/internal/modelspec"
)

// The bounds on a page pool of the default size, without the draft model's pages.
const minPoolBytes, maxPoolBytes = 32 << 20, 2 << 30

// A poolRequest holds what determines the size of one model's page pool.
type poolRequest struct {
	limits native.Limits // validated; 0 selects a default
	spec   modelspec.Config
	// draftSpec is the zero value without a draft model.
	draftSpec modelspec.Config
}

func countTokenBytes(spec modelspec.Config) int {
	return paged.GetBlockShape(spec, kernel.Tile).Size() / kernel.Tile
}

// countPoolBytes returns the size of a pool of limits.CacheTokens, with the draft model's pages.
func (r poolRequest) countPoolBytes(limits native.Limits) int {
	return limits.CacheTokens * (countTokenBytes(r.spec) + countTokenBytes(r.draftSpec))
}

// computePoolBudget returns the memory for one page pool of every model: a quarter
// of the memory that is not in usedBytes, so that the two engines of serve use half.
func computePoolBudget(usedBytes int) int {
	totalBytes, _, err := readTotalMemory()
	if err != nil {
		return math.MaxInt
	}
	return (totalBytes - usedBytes) / 4
}

// sizePagePools returns the limits of each request, with its defaults resolved. Pools of the default size
// get the same number of tokens: the largest with which all pools, of any size, fit in budgetBytes.
func sizePagePools(requests []poolRequest, budgetBytes int) []native.Limits {
	limits := make([]native.Limits, len(requests))
	resolveLimits := func(tokenCount int) (totalBytes int) {
		for i, request := range requests {
			poolBytes := min(max(tokenCount*countTokenBytes(request.spec), minPoolBytes), maxPoolBytes)
			limits[i], _ = request.limits.ResolveDefaults(request.spec, poolBytes) // Whether they are valid does not depend on poolBytes.
			totalBytes += request.countPoolBytes(limits[i])
		}
		return totalBytes
	}
	resolveLimits(sort.Search(maxPoolBytes, func(tokenCount int) bool { return resolveLimits(tokenCount+1) > budgetBytes }))
	return limits
}
