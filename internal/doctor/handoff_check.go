package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/kvstore"
)

const (
	// Each pair hands off a short prompt. One that succeeds then hands off a long one, which measures the prefill rate.
	shortPromptBlockCount = 2
	longPromptTokenCount  = 512
	maxConcurrentHandOffs = 8
)

// selectPairs returns pairs that include each of members that can take part in a hand-off.
func selectPairs(members []pool.Member) (pairs []workerPair) {
	pairCounts := map[string]int{}
	for _, role := range []engine.Role{engine.Decode, engine.Prefill} {
		for _, member := range members {
			// The relay runs no prefill stage for a decode worker that has both roles.
			peers := slices.DeleteFunc(slices.Clone(members), func(peer pool.Member) bool {
				return (peer.Role == engine.Decode) == (role == engine.Decode) || !canHandOff(member, peer)
			})
			if member.Role != role || pairCounts[member.Address] > 0 || len(peers) == 0 {
				continue
			}
			peer := slices.MinFunc(peers, func(a, b pool.Member) int { return cmp.Compare(pairCounts[a.Address], pairCounts[b.Address]) })
			pair := workerPair{prefill: peer, decode: member}
			if role == engine.Prefill {
				pair = workerPair{prefill: member, decode: peer}
			}
			pairs = append(pairs, pair)
			pairCounts[member.Address]++
			pairCounts[peer.Address]++
		}
	}
	return pairs
}

// checkHandOffs runs a hand-off through each of members that can take part in one. blockStore may be nil.
func (f *fleet) checkHandOffs(ctx context.Context, members []pool.Member, blockStore *storeChecker) (findings []Finding, demand kvDemand) {
	pairs := selectPairs(members)
	if len(pairs) == 0 {
		reason := "no prefill worker and decode worker share a store, a fingerprint and a namespace"
		if len(members) == 0 {
			reason = "no worker is in service"
		} else if !slices.ContainsFunc(members, func(member pool.Member) bool { return member.Role != pool.Both }) {
			reason = "every worker has both roles"
		}
		return []Finding{Finding{Check: checkHandOff}.withResult(StatusSkipped, reason, "")}, kvDemand{}
	}
	findings = make([]Finding, len(pairs))
	var group errgroup.Group
	group.SetLimit(maxConcurrentHandOffs)
	for i, pair := range pairs {
		group.Go(func() error {
			findings[i], _ = f.checkHandOff(ctx, pair, shortPromptBlockCount, blockStore)
			return nil
		})
	}
	_ = group.Wait()
	if f.driver.UsesNIXL {
		return findings, kvDemand{}
	}
	demand = kvDemand{
		bytesPerToken: f.driver.GetKVBytesPerToken(f.getWorker(pairs[0].prefill)), contextLen: f.pool.ContextLen(),
		prefillWorkerCount: len(listMembersWithRole(members, engine.Prefill)),
	}
	if i := slices.IndexFunc(findings, func(finding Finding) bool { return finding.Status == StatusOK }); i >= 0 {
		blockCount := max(shortPromptBlockCount, min(longPromptTokenCount, demand.contextLen/2)/pairs[i].decode.BlockSize)
		var result handOffResult
		if findings[i], result = f.checkHandOff(ctx, pairs[i], blockCount, blockStore); result.err == nil {
			demand.prefillTokenRate = float64(len(result.request.Prompt)) / result.prefillDuration.Seconds()
		}
	}
	return findings, demand
}

// checkHandOff runs one hand-off, and deletes its blocks from blockStore if their keys are known.
func (f *fleet) checkHandOff(ctx context.Context, pair workerPair, blockCount int, blockStore *storeChecker) (Finding, handOffResult) {
	result, location := f.runHandOff(ctx, pair, blockCount), locationUnknown
	if blockStore != nil && f.driver.HasNativeKeys {
		keys := result.listNativeKeys(pair.prefill)
		if sizes, err := blockStore.store.Lookup(ctx, keys); err == nil && slices.Max(sizes) == kvstore.Absent {
			location = locationElsewhere
		} else if err == nil {
			location = locationInStore
		}
		blockStore.deleteKeys(ctx, keys)
	}
	finding := evaluateHandOff(result, location, f.driver.UsesNIXL)
	finding.Subject = formatMember(pair.prefill) + " to " + formatMember(pair.decode)
	return finding, result
}

// A blockLocation tells whether --store had any of a prompt's blocks after its hand-off.
type blockLocation int

const (
	locationUnknown blockLocation = iota
	locationInStore
	locationElsewhere
)

func evaluateHandOff(result handOffResult, location blockLocation, usesNIXL bool) Finding {
	finding := Finding{Check: checkHandOff}
	if result.err != nil {
		return finding.withResult(StatusFailed, result.err.Error(), "read that worker's log; if it is only busy or slow, raise --check-timeout")
	}
	loadedCount, badCount := result.counters.BlocksLoaded, result.counters.BlocksBad
	finding.Values = map[string]float64{
		"prompt_tokens": float64(len(result.request.Prompt)), "blocks": float64(result.blockCount), "blocks_loaded": float64(loadedCount), "blocks_bad": float64(badCount),
		"prefill_seconds": result.prefillDuration.Seconds(), "hand_off_seconds": result.handOffDuration.Seconds(),
	}
	observed := fmt.Sprintf("decode loaded %d of %d blocks (prefill %v, hand-off %v)", loadedCount, result.blockCount,
		result.prefillDuration.Round(100*time.Microsecond), result.handOffDuration.Round(100*time.Microsecond))
	const sameStoreFix = "give both workers the same Redis URL, including the database number"
	switch {
	case badCount > 0:
		return finding.withResult(StatusFailed, fmt.Sprintf("%s, and %d failed to load or verify", observed, badCount),
			"read the decode worker's log for the cause; kvrelay kv verify checks a Redis store")
	case loadedCount == 0 && usesNIXL:
		return finding.withResult(StatusWarning, observed+", or its connector has no counters", `start both workers with "kv_connector": "NixlConnector" and `+
			`"kv_connector_module_path": "kvrelay_vllm.nixl" in --kv-transfer-config (docs/vllm.md), and check VLLM_NIXL_SIDE_CHANNEL_HOST`)
	case loadedCount == 0 && location == locationInStore:
		return finding.withResult(StatusFailed, observed+", although prefill saved them in --store",
			"give the decode worker this --store, including the database number; if it has it, its log tells why it skips loads")
	case loadedCount == 0 && location == locationElsewhere:
		return finding.withResult(StatusFailed, observed+", and --store does not have them",
			"give the prefill worker this --store, including the database number; if it has it, check that Redis accepts its writes")
	case loadedCount == 0:
		return finding.withResult(StatusFailed, observed, sameStoreFix+", and check that Redis accepts their writes")
	case loadedCount < result.blockCount:
		return finding.withResult(StatusWarning, observed, "Redis evicted, rejected or delayed the others: check its maxmemory, CPU and bandwidth")
	case location == locationElsewhere:
		return finding.withResult(StatusWarning, observed+", but not from --store, so the Redis checks do not cover the workers' store",
			"run doctor with the workers' Redis URL as --store")
	}
	return finding.withResult(StatusOK, observed, "")
}
