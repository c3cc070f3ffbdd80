package doctor

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/dustin/go-humanize"

	"kvrelay/kvstore/redis"
)

// A kvDemand is what one model's workers require of the store. It is zero if that is unknown.
type kvDemand struct {
	bytesPerToken int
	contextLen    int
	// prefillTokenRate is one worker's, in tokens per second, or 0 if it was not measured.
	prefillTokenRate   float64
	prefillWorkerCount int
}

// allocatorOverhead is the ratio of Redis's memory usage to the size of its blocks.
const allocatorOverhead = 1.25

func (c *storeChecker) compareWithDemand(demand kvDemand) (findings []Finding) {
	if len(c.servers) > 0 {
		// Blocks are distributed evenly, so the smallest master is full first.
		smallest := slices.MinFunc(c.servers, func(a, b redis.ServerInfo) int { return cmp.Compare(a.MaxBytes, b.MaxBytes) })
		if smallest.MaxBytes > 0 {
			findings = append(findings, compareCapacity(demand, smallest.MaxBytes, len(c.servers)))
		}
	}
	if demand.prefillTokenRate > 0 {
		findings = append(findings, compareRate(demand, c.bandwidth))
	}
	return findings
}

// compareCapacity requires memory for one full context from each prefill worker.
func compareCapacity(demand kvDemand, maxBytesPerMaster int64, masterCount int) Finding {
	storedBytesPerToken := allocatorOverhead * float64(demand.bytesPerToken)
	capacity := int64(float64(maxBytesPerMaster) * float64(masterCount) / storedBytesPerToken)
	finding := Finding{Check: checkKVCapacity, Values: map[string]float64{"kv_bytes_per_token": float64(demand.bytesPerToken), "capacity_tokens": float64(capacity)}}
	observed := fmt.Sprintf("at %s per token, Redis holds about %s tokens", formatBytes(demand.bytesPerToken), humanize.Comma(capacity))
	requiredCount := int64(demand.contextLen * max(1, demand.prefillWorkerCount))
	if capacity >= requiredCount {
		return finding.withResult(StatusOK, observed, "")
	}
	requiredMiB := math.Ceil(float64(requiredCount) * storedBytesPerToken / float64(masterCount) / humanize.MiByte)
	return finding.withResult(StatusWarning,
		fmt.Sprintf("%s, and one full context from each prefill worker has %s, so blocks can be evicted before they are loaded", observed, humanize.Comma(requiredCount)),
		fmt.Sprintf("raise maxmemory to at least %.0fmb on each master (docs/sizing.md), or lower the workers' --max-model-len", requiredMiB))
}

// compareRate requires that the store transfers blocks as fast as all prefill workers compute them.
func compareRate(demand kvDemand, storeBandwidth bandwidth) Finding {
	kvRate := demand.prefillTokenRate * float64(demand.bytesPerToken*demand.prefillWorkerCount)
	finding := Finding{Check: checkKVRate, Values: map[string]float64{"prefill_tokens_per_second": demand.prefillTokenRate, "kv_bytes_per_second": kvRate}}
	observed := fmt.Sprintf("prefill produces %s/s (%d × %s tokens/s × %s)", formatBytes(kvRate), demand.prefillWorkerCount,
		humanize.Comma(int64(demand.prefillTokenRate)), formatBytes(demand.bytesPerToken))
	storeRate := min(storeBandwidth.write, storeBandwidth.read)
	if storeRate == 0 {
		return finding.withResult(StatusSkipped, observed+", and Redis's bandwidth was not measured", "")
	}
	observed += fmt.Sprintf(", and Redis transfers %s/s", formatBytes(storeRate))
	if storeRate >= kvRate {
		return finding.withResult(StatusOK, observed, "")
	}
	return finding.withResult(StatusWarning, observed, fmt.Sprintf("raise Redis's bandwidth %.1f-fold with a faster network or more Cluster shards; "+
		"or avoid the store with --hand-off nixl on vLLM, or by listing the workers as --worker", kvRate/storeRate))
}
