package pool

import (
	"cmp"
	"hash/fnv"
	"slices"
)

const (
	hitWeight      = 2
	affinityWeight = 0.4
)

// selectWorker is the routing policy. It returns the candidate with the highest
//
//	2·hitRatio + 0.4·affinity − (load + 2) / (minLoad + 2)
//
// hitRatio is the estimated fraction of the sequence's unique blocks in the worker's
// pages. Unique blocks are those after the first sharedBlockCount, such as a system
// prompt. Every worker soon caches shared blocks, and counting them would route all
// conversations to the first worker that did.
//
// affinity is 1 for one worker, chosen by rendezvous hashing of the first unique block.
// That block is the same in every turn of a conversation, so gateways choose the
// same worker without shared state. The same hash breaks ties.
//
// load is the worker's sequence count from all gateways, and minLoad is the lowest
// load among the candidates.
func selectWorker(candidates []*memberState, hashes *PrefixHashes, sharedBlockCount int) *memberState {
	affinityKey, uniqueBlockCount := hashes.getBlockKey(sharedBlockCount), max(1, len(hashes.blockKeys)-sharedBlockCount)
	computeRank := func(candidate *memberState) uint64 { return mixBits(affinityKey ^ candidate.hashSeed) }
	affinityWorker := slices.MaxFunc(candidates, func(a, b *memberState) int { return cmp.Compare(computeRank(a), computeRank(b)) })
	minLoad := slices.MinFunc(candidates, func(a, b *memberState) int { return cmp.Compare(a.getLoad(), b.getLoad()) }).getLoad()

	var bestCandidate *memberState
	var bestScore float64
	for _, candidate := range candidates {
		hitRatio := float64(max(0, candidate.countCachedBlocks(hashes)-sharedBlockCount)) / float64(uniqueBlockCount)
		score := hitWeight*hitRatio - float64(candidate.getLoad()+2)/float64(minLoad+2)
		if candidate == affinityWorker {
			score += affinityWeight
		}
		if bestCandidate == nil || score > bestScore || score == bestScore && computeRank(candidate) > computeRank(bestCandidate) {
			bestCandidate, bestScore = candidate, score
		}
	}
	return bestCandidate
}

func (m *memberState) getLoad() int { return len(m.leases) + max(0, m.report.PeerSequenceCount) }

// hashWorkerID has no random seed, because all gateways must compute the same value.
func hashWorkerID(id string) uint64 {
	hasher := fnv.New64a()
	hasher.Write([]byte(id))
	return mixBits(hasher.Sum64())
}

// mixBits is the finalizer of SplitMix64.
func mixBits(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
