package pool

import (
	"container/list"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"kvrelay/kvstore"
)

// A traceRequest is one turn of a conversation, which runs from startTick to endTick.
type traceRequest struct {
	startTick, endTick int
	promptLen          int // the number of leading tokens that are the prompt
	tokens             []int32
}

// generateTrace returns 256 conversations of eight turns, each with one of three system
// prompts. They are divided among userCount users, who run theirs sequentially. Each
// completion token takes one tick, and a random delay separates the turns.
func generateTrace(userCount int) (trace []traceRequest) {
	rng := rand.New(rand.NewPCG(7, 7))
	systemPrompts := [][]int32{generateTokens(rng, 200), generateTokens(rng, 300), generateTokens(rng, 500)}
	for range userCount {
		tick := rng.IntN(2000)
		for range 256 / userCount {
			tokens := slices.Clone(systemPrompts[rng.IntN(len(systemPrompts))])
			for range 8 {
				questionLen, answerLen := 20+rng.IntN(80), 50+rng.IntN(150)
				tokens = append(tokens, generateTokens(rng, questionLen+answerLen)...)
				trace = append(trace, traceRequest{tick, tick + answerLen, len(tokens) - answerLen, tokens})
				tick += answerLen + rng.IntN(250)
			}
		}
	}
	slices.SortStableFunc(trace, func(a, b traceRequest) int { return a.startTick - b.startTick })
	return trace
}

// An lruCache models a worker's actual page cache, which the routing index only estimates.
type lruCache struct {
	capacityInBlocks int
	order            list.List
	blocks           map[kvstore.BlockHash]*list.Element
}

// serveRequest returns the number of cached prompt tokens, and then caches all of request's blocks.
func (c *lruCache) serveRequest(request traceRequest) (hitTokenCount int) {
	var hash kvstore.BlockHash
	var hashes []kvstore.BlockHash
	for i := 0; i+16 <= len(request.tokens); i += 16 {
		hash = hash.ComputeNext(request.tokens[i : i+16])
		if hashes = append(hashes, hash); c.blocks[hash] != nil && i+16 <= request.promptLen {
			hitTokenCount += 16
		}
	}
	for _, hash := range slices.Backward(hashes) {
		if element := c.blocks[hash]; element != nil {
			c.order.Remove(element)
		}
		if c.blocks[hash] = c.order.PushFront(hash); len(c.blocks) > c.capacityInBlocks {
			delete(c.blocks, c.order.Remove(c.order.Back()).(kvstore.BlockHash))
		}
	}
	return hitTokenCount
}

// replayTrace returns the fraction of prompt tokens that were cached, and the ratio of the maximum to
// the mean worker load. routeRequest returns a request's worker index and its completion callback.
func replayTrace(trace []traceRequest, workerCount, pageCount int, routeRequest func(i int) (int, func())) (hitRate, peakLoadRatio float64) {
	caches, busyTicks := make([]lruCache, workerCount), make([]int, workerCount)
	for i := range caches {
		caches[i] = lruCache{capacityInBlocks: pageCount, blocks: map[kvstore.BlockHash]*list.Element{}}
	}
	completionsByTick := map[int][]func(){}
	var tick, hitTokenCount, promptTokenCount, totalBusyTicks int
	for i, request := range trace {
		for ; tick <= request.startTick; tick++ {
			for _, onComplete := range completionsByTick[tick] {
				onComplete()
			}
		}
		workerIndex, onComplete := routeRequest(i)
		completionsByTick[request.endTick] = append(completionsByTick[request.endTick], onComplete)
		hitTokenCount, promptTokenCount = hitTokenCount+caches[workerIndex].serveRequest(request), promptTokenCount+request.promptLen
		busyTicks[workerIndex], totalBusyTicks = busyTicks[workerIndex]+request.endTick-request.startTick, totalBusyTicks+request.endTick-request.startTick
	}
	return float64(hitTokenCount) / float64(promptTokenCount), float64(slices.Max(busyTicks)*workerCount) / float64(totalBusyTicks)
}

// newPoolRouter routes each request through a random one of gatewayCount gateways. They
// observe each other's load only through the workers' reports.
func newPoolRouter(t *testing.T, trace []traceRequest, gatewayCount int) func(int) (int, func()) {
	rng := rand.New(rand.NewPCG(8, 8))
	var gateways []*fixture
	for range gatewayCount {
		gateways = append(gateways, newDecodeFixture(t, 4))
	}
	return func(i int) (int, func()) {
		f, request := gateways[rng.IntN(gatewayCount)], trace[i]
		lease := f.acquireDecodeLease(request.tokens[:request.promptLen]...)
		workerIndex, _ := strconv.Atoi(strings.TrimPrefix(lease.Name, "decode-"))
		addPeerLoad := func(delta int) {
			for _, peerGateway := range gateways {
				if worker := peerGateway.getWorker(fmt.Sprintf("w%d:1", workerIndex)); peerGateway != f {
					worker.update(func() { worker.report.PeerSequenceCount += delta })
				}
			}
		}
		addPeerLoad(+1)
		return workerIndex, func() {
			lease.RecordCachedPrefix(NewPrefixHashes(kvstore.BlockHash{}, request.tokens))
			lease.Release()
			addPeerLoad(-1)
		}
	}
}

// With -v it prints the table of docs/performance.md.
func TestHitRateIsNearOneUnboundedCacheAndLoadIsEven(t *testing.T) {
	const pageCount = 2048 // the default pool of 32,768 tokens
	for _, userCount := range []int{8, 64} {
		synctest.Test(t, func(t *testing.T) {
			trace := generateTrace(userCount)
			idealHitRate, _ := replayTrace(trace, 1, math.MaxInt, func(int) (int, func()) { return 0, func() {} })
			roundRobinHitRate, roundRobinPeak := replayTrace(trace, 4, pageCount, func(i int) (int, func()) { return i % 4, func() {} })
			t.Logf("%2d users  one unbounded cache  %.1f%%", userCount, 100*idealHitRate)
			t.Logf("%2d users  round robin          %.1f%%  peak %.2f", userCount, 100*roundRobinHitRate, roundRobinPeak)
			if roundRobinHitRate > 0.9*idealHitRate {
				t.Errorf("round-robin hit rate %.3f is within 10%% of the ideal %.3f, so the trace does not test routing", roundRobinHitRate, idealHitRate)
			}
			for _, gatewayCount := range []int{1, 2} {
				hitRate, peakLoadRatio := replayTrace(trace, 4, pageCount, newPoolRouter(t, trace, gatewayCount))
				t.Logf("%2d users  %d gateways           %.1f%%  peak %.2f", userCount, gatewayCount, 100*hitRate, peakLoadRatio)
				if hitRate < 0.9*idealHitRate || peakLoadRatio > 1.25 {
					t.Errorf("%d users, %d gateways: actual hit rate %.3f and peak load ratio %.2f, expected at least %.3f and at most 1.25",
						userCount, gatewayCount, hitRate, peakLoadRatio, 0.9*idealHitRate)
				}
			}
		})
	}
}
