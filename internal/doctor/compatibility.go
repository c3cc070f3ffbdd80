package doctor

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dustin/go-humanize/english"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// checkCompatibility compares members, which are in service. canFailOver is false for a backend that never continues a stream.
func checkCompatibility(members []pool.Member, canFailOver bool) []Finding {
	if len(members) == 0 {
		return nil
	}
	return slices.Concat(checkPoolRoles(members), checkFingerprints(members, canFailOver), checkNamespaces(members), checkContextLengths(members))
}

// listMembersWithRole includes the members that have both roles.
func listMembersWithRole(members []pool.Member, role engine.Role) []pool.Member {
	return slices.DeleteFunc(slices.Clone(members), func(member pool.Member) bool { return member.Role != role && member.Role != pool.Both })
}

func checkPoolRoles(members []pool.Member) (findings []Finding) {
	for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
		if len(listMembersWithRole(members, role)) == 0 {
			findings = append(findings, Finding{Check: checkRoles}.withResult(StatusWarning, fmt.Sprintf("no %s worker is in service, so the other pool does its work", role),
				fmt.Sprintf("restore or add a --%s worker, or list every worker as --worker", role)))
		}
	}
	return findings
}

// checkFingerprints compares each member with the first that has the most common fingerprint.
func checkFingerprints(members []pool.Member, canFailOver bool) (findings []Finding) {
	memberCounts := map[engine.Fingerprint]int{}
	for _, member := range members {
		memberCounts[member.Fingerprint]++
	}
	reference := slices.MaxFunc(members, func(a, b pool.Member) int {
		return cmp.Compare(memberCounts[a.Fingerprint], memberCounts[b.Fingerprint])
	})
	if len(memberCounts) == 1 {
		return []Finding{Finding{Check: checkFingerprint}.withResult(StatusOK, fmt.Sprintf("%s on %s", reference.Fingerprint.ComputeID(), english.Plural(len(members), "worker", "")), "")}
	}
	status, effect := StatusWarning, "their answers differ"
	fix := "load the same model file on both"
	if canFailOver {
		status, effect = StatusFailed, "their answers differ, and they share no hand-off or failover"
		fix = "give both the same release, --model and --quantize; on vLLM, the same --dtype, --quantization, --kv-cache-dtype, --middleware and VLLM_BATCH_INVARIANT"
	}
	for _, member := range members {
		if member.Fingerprint != reference.Fingerprint {
			findings = append(findings, Finding{Check: checkFingerprint, Subject: formatMember(member)}.withResult(status,
				fmt.Sprintf("differs from %s in %s, so %s", formatMember(reference), member.Fingerprint.FormatDifferences(reference.Fingerprint), effect), fix))
		}
	}
	return findings
}

// checkNamespaces finds the prefill and decode workers whose namespace no worker of the other role has. It ignores
// workers that other checks report: those without a usable store, and those whose fingerprint the other role lacks.
func checkNamespaces(members []pool.Member) (findings []Finding) {
	members = slices.DeleteFunc(slices.Clone(members), func(member pool.Member) bool { return member.Store != engine.StoreUp })
	var namespaces []string
	comparedPeers := map[string]string{} // by address
	for _, member := range members {
		otherRole := map[engine.Role]engine.Role{engine.Prefill: engine.Decode, engine.Decode: engine.Prefill}[member.Role]
		peers := slices.DeleteFunc(listMembersWithRole(members, otherRole), func(peer pool.Member) bool { return peer.Fingerprint != member.Fingerprint })
		if member.Role == pool.Both || len(peers) == 0 {
			continue
		}
		if slices.ContainsFunc(peers, func(peer pool.Member) bool { return canHandOff(member, peer) }) {
			namespaces = append(namespaces, member.Namespace)
			continue
		}
		if comparedPeers[peers[0].Address] != member.Address { // Otherwise it would repeat the peer's finding.
			comparedPeers[member.Address] = peers[0].Address
			findings = append(findings, describeNamespaceMismatch(member, peers[0]))
		}
	}
	if namespaces = slices.Compact(slices.Sorted(slices.Values(namespaces))); len(findings) == 0 && len(namespaces) > 0 {
		return []Finding{Finding{Check: checkNamespace}.withResult(StatusOK, "prefill and decode share "+english.WordSeries(namespaces, "and"), "")}
	}
	return findings
}

// canHandOff reports whether the relay can select both members for one request.
func canHandOff(a, b pool.Member) bool {
	return a.Store == engine.StoreUp && b.Store == engine.StoreUp && a.Fingerprint == b.Fingerprint && a.Namespace == b.Namespace
}

func describeNamespaceMismatch(member, peer pool.Member) Finding {
	difference := fmt.Sprintf("its namespace is %s, and that of %s is %s", member.Namespace, formatMember(peer), peer.Namespace)
	fix := "give both pools the same release, and on vLLM the same connector, tensor parallel size and attention backend; it logs the inputs after \"kvrelay namespace\""
	switch {
	case member.BlockSize != peer.BlockSize:
		difference = fmt.Sprintf("its block size is %d, and that of %s is %d", member.BlockSize, formatMember(peer), peer.BlockSize)
		fix = "give both pools the same --block-size"
	case member.ContextLen != peer.ContextLen:
		difference = fmt.Sprintf("its context length is %d, and that of %s is %d", member.ContextLen, formatMember(peer), peer.ContextLen)
		fix = "give both pools the same --max-model-len"
	}
	return Finding{Check: checkNamespace, Subject: formatMember(member)}.withResult(StatusFailed, "shares no block with the other pool: "+difference, fix)
}

func checkContextLengths(members []pool.Member) []Finding {
	compareContextLens := func(a, b pool.Member) int { return cmp.Compare(a.ContextLen, b.ContextLen) }
	shortest, longest := slices.MinFunc(members, compareContextLens), slices.MaxFunc(members, compareContextLens)
	if shortest.ContextLen == longest.ContextLen {
		return nil
	}
	return []Finding{Finding{Check: checkContextLength, Subject: formatMember(shortest)}.withResult(StatusWarning,
		fmt.Sprintf("its context length of %d limits every request, although %s has %d", shortest.ContextLen, formatMember(longest), longest.ContextLen),
		"give all workers the same context length: --max-model-len, and enough --kv-cache-tokens for it")}
}
