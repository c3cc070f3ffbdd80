package pool

import (
	"math/rand/v2"
	"slices"
	"testing"

	"kvrelay/kvstore"
)

// serveRequest routes prompt and appends a random completion. It returns the worker's name and the full sequence.
func (f *fixture) serveRequest(rng *rand.Rand, prompt []int32) (worker string, sequence []int32) {
	lease := f.acquireDecodeLease(prompt...)
	defer lease.Release()
	sequence = append(slices.Clone(prompt), generateTokens(rng, 50)...)
	lease.RecordCachedPrefix(NewPrefixHashes(kvstore.BlockHash{}, sequence))
	return lease.Name, sequence
}

func TestConversationsWithSharedSystemPromptAreBalancedAndKeepAffinity(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(1, 1)), newDecodeFixture(t, 4)
	systemPrompt, conversationCounts := generateTokens(rng, 1000), map[string]int{}
	workers, sequences := make([]string, 80), make([][]int32, 80)
	for i := range sequences {
		workers[i], sequences[i] = f.serveRequest(rng, slices.Concat(systemPrompt, generateTokens(rng, 30)))
		conversationCounts[workers[i]]++
	}
	for turn := range 3 {
		for i := range sequences {
			var worker string
			if worker, sequences[i] = f.serveRequest(rng, append(sequences[i], generateTokens(rng, 30)...)); worker != workers[i] {
				t.Errorf("conversation %d moved from %s to %s in turn %d", i, workers[i], worker, turn+2)
			}
		}
	}
	for _, member := range f.ListMembers() {
		if conversationCounts[member.Name] < 10 {
			t.Errorf("actual conversation counts %v, expected at least 10 per worker", conversationCounts)
		}
	}
}

func TestBurstWithOnePrefixIsBalancedAcrossWorkers(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(2, 2)), newDecodeFixture(t, 4)
	prompt := generateTokens(rng, 1000)
	f.serveRequest(rng, prompt)
	for range 100 {
		f.acquireDecodeLease(prompt...).RecordCachedPrefix(NewPrefixHashes(kvstore.BlockHash{}, prompt))
	}
	for _, member := range f.ListMembers() {
		if member.Load < 15 || member.Load > 35 {
			t.Errorf("%s: actual load %d, expected 15 to 35", member.Name, member.Load)
		}
	}
}

func TestRoutingCountsLoadFromPeerGateways(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(3, 3)), newDecodeFixture(t, 2)
	busyWorker := f.getWorker("w0:1")
	busyWorker.update(func() { busyWorker.report.PeerSequenceCount = 1 })
	for range 20 {
		if worker, _ := f.serveRequest(rng, generateTokens(rng, 100)); worker != "decode-1" {
			t.Fatalf("actual worker %s, expected the idle decode-1", worker)
		}
	}
}

func TestIndependentGatewaysMostlySelectSameWorker(t *testing.T) {
	rng, firstGateway, secondGateway := rand.New(rand.NewPCG(4, 4)), newDecodeFixture(t, 4), newDecodeFixture(t, 4)
	systemPrompt, matchCount := generateTokens(rng, 1000), 0
	for range 100 {
		// The second gateway first receives each conversation at its second turn.
		firstChoice, sequence := firstGateway.serveRequest(rng, slices.Concat(systemPrompt, generateTokens(rng, 30)))
		if secondChoice, _ := secondGateway.serveRequest(rng, append(sequence, generateTokens(rng, 30)...)); firstChoice == secondChoice {
			matchCount++
		}
	}
	if matchCount < 90 {
		t.Errorf("gateways selected the same worker %d of 100 times, expected at least 90", matchCount)
	}
}

func TestCacheHintsAreScopedToTenantAndWorkerInstance(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(5, 5)), newDecodeFixture(t, 1)
	prompt := generateTokens(rng, 100)
	f.serveRequest(rng, prompt)
	otherTenantLease := f.AcquireLease(t.Context(), Selector{Role: f.ListMembers()[0].Role, PrefixHashes: NewPrefixHashes(kvstore.ComputeRootHash("other", ""), prompt)})
	if sameTenantLease := f.acquireDecodeLease(prompt...); sameTenantLease.CachedTokenCount != 96 || otherTenantLease.CachedTokenCount != 0 {
		t.Errorf("actual %d cached tokens for the same tenant and %d for another, expected 96 and 0", sameTenantLease.CachedTokenCount, otherTenantLease.CachedTokenCount)
	}
	worker := f.getWorker("w0:1")
	worker.update(func() { worker.report.Instance++ })
	if lease := f.acquireDecodeLease(prompt...); lease.CachedTokenCount != 0 || !otherTenantLease.IsStale() {
		t.Errorf("after a restart: actual %d cached tokens, expected 0 and a stale earlier lease", lease.CachedTokenCount)
	}
}

func TestPrefixIndexIsBounded(t *testing.T) {
	rng, f := rand.New(rand.NewPCG(6, 6)), newDecodeFixture(t, 1)
	var prompt []int32
	for range 3 * maxIndexEntries / 1000 {
		prompt = generateTokens(rng, 1000*indexBlockSize)
		f.serveRequest(rng, prompt)
	}
	member := f.members[0]
	if blockCount, prefixCount := len(member.cachedBlocks.current)+len(member.cachedBlocks.previous), len(f.sharedPrefixes.successors.current)+len(f.sharedPrefixes.successors.previous); blockCount > 2*2048 || prefixCount > 2*maxIndexEntries {
		t.Errorf("actual %d block and %d prefix entries, expected at most %d and %d", blockCount, prefixCount, 2*2048, 2*maxIndexEntries)
	}
	if lease := f.acquireDecodeLease(prompt...); lease.CachedTokenCount != len(prompt) {
		t.Errorf("latest prompt: actual %d cached tokens, expected %d", lease.CachedTokenCount, len(prompt))
	}
}
