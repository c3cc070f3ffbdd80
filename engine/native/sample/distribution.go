package sample

import (
	"math"
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/native/kernel"
)

// sumChunkSize is the number of weights summed in float32 before the sum is added to the float64 total.
const sumChunkSize = 1024

// computeWeights sets w.weights to the unnormalized probabilities, whose maximum is 1, and returns
// their total and the maximum logit.
func (w *Workspace) computeWeights(logits []float32, temperature float32) (total float64, maxLogit float32) {
	w.weights, w.chunkSums = slices.Grow(w.weights[:0], len(logits))[:len(logits)], w.chunkSums[:0]
	maxLogit = w.kernels.Max(logits)
	for start := 0; start < len(logits); start += sumChunkSize {
		sum := w.kernels.Exp(w.weights[start:], logits[start:min(start+sumChunkSize, len(logits))], maxLogit, temperature)
		w.chunkSums = append(w.chunkSums, sum)
		total += float64(sum)
	}
	return total, maxLogit
}

// sampleToken returns the token that inverse transform sampling selects for uniform, which is in [0, 1).
func (w *Workspace) sampleToken(logits []float32, params *engine.Sampling, uniform float64) int32 {
	total, _ := w.computeWeights(logits, params.Temperature)
	hasTopP := params.TopP > 0 && params.TopP < 1
	if params.MinP == 0 && params.TopK == 0 && !hasTopP {
		i, remainder := searchCumulativeSum(w.chunkSums, float64(uniform*total))
		j, _ := searchCumulativeSum(w.weights[i*sumChunkSize:min((i+1)*sumChunkSize, len(logits))], remainder)
		return int32(i*sumChunkSize + j)
	}

	w.computeStripeMaxima()
	if params.MinP == 0 && params.TopK == 0 {
		// The tokens below minWeight sum to less than the mass that TopP excludes, so none is in the nucleus.
		minWeight := float32((1 - float64(params.TopP)) * total / float64(len(logits)))
		w.collectTopCandidates(minWeight, candidate.getMass, uint64(float64(params.TopP)*total*massScale))
	} else {
		if params.TopK > 0 {
			w.collectTopCandidates(min(params.MinP, 1), func(candidate) uint64 { return 1 }, uint64(params.TopK))
		} else {
			w.collectCandidates(min(params.MinP, 1))
		}
		if hasTopP {
			w.truncateCandidates(candidate.getMass, uint64(float64(params.TopP)*float64(w.sumCandidateMass())))
		}
	}
	remainder := uint64(uniform * float64(w.sumCandidateMass()))
	for _, entry := range w.candidates {
		if remainder < entry.getMass() {
			return entry.getTokenID()
		}
		remainder -= entry.getMass()
	}
	return w.candidates[len(w.candidates)-1].getTokenID()
}

// searchCumulativeSum returns the first index at which the cumulative sum of weights exceeds target,
// and target minus the preceding weights. If rounding keeps the sum at or below target, it returns the
// last positive weight.
func searchCumulativeSum(weights []float32, target float64) (index int, remainder float64) {
	for i, weight := range weights {
		if weight == 0 {
			continue
		}
		if index, remainder = i, target; target < float64(weight) {
			break
		}
		target -= float64(weight)
	}
	return index, remainder
}

// A candidate packs a token's weight in the upper 32 bits and its complemented id in the lower, so
// candidates are ordered by probability, and the lower id is greater on a tie.
type candidate uint64

// massScale converts a weight to a mass: a fixed-point weight, whose sums are exact in any order.
const massScale = 1 << 39

// Candidates are bucketed by the exponent and the top three mantissa bits of their weight.
const bucketCount = 128 << 3

func (c candidate) getTokenID() int32 { return ^int32(c) }
func (c candidate) getBucket() int    { return int(c >> 52) }
func (c candidate) getMass() uint64 {
	return uint64(int64(math.Float32frombits(uint32(c>>32)) * massScale))
}

// computeStripeMaxima sets w.stripeMaxima, which lets collectCandidates skip the stripes without a
// candidate (the majority).
func (w *Workspace) computeStripeMaxima() {
	w.stripeMaxima = w.stripeMaxima[:0]
	for stripe := range slices.Chunk(w.weights, kernel.Stripe) {
		w.stripeMaxima = append(w.stripeMaxima, w.kernels.Max(stripe))
	}
}

// collectCandidates sets w.candidates to the tokens whose weight is positive and at least minWeight.
func (w *Workspace) collectCandidates(minWeight float32) {
	minWeight = max(minWeight, math.SmallestNonzeroFloat32)
	minWeightBits := math.Float32bits(minWeight) // non-negative floats have the same order as their bits
	candidates, candidateCount := slices.Grow(w.candidates[:0], len(w.weights))[:len(w.weights)], 0
	for i, stripeMax := range w.stripeMaxima {
		if stripeMax < minWeight {
			continue
		}
		for j, weight := range w.weights[i*kernel.Stripe:][:kernel.Stripe] {
			bits := math.Float32bits(weight)
			candidates[candidateCount] = candidate(bits)<<32 | candidate(^uint32(i*kernel.Stripe+j))
			candidateCount += int((minWeightBits - 1 - bits) >> 31) // branchless, because a branch here would often be mispredicted
		}
	}
	w.candidates = candidates[:candidateCount]
}

// collectTopCandidates is equivalent to collectCandidates followed by truncateCandidates. It raises
// minWeight if the stripe maxima above the raised value already reach limit, which does not change the
// result.
func (w *Workspace) collectTopCandidates(minWeight float32, getCost func(candidate) uint64, limit uint64) {
	w.candidates = w.candidates[:0]
	for _, stripeMax := range w.stripeMaxima {
		w.candidates = append(w.candidates, candidate(math.Float32bits(stripeMax))<<32)
	}
	boundaryBucket, _ := w.findBoundaryBucket(getCost, limit)
	w.collectCandidates(max(minWeight, math.Float32frombits(uint32(boundaryBucket)<<20)))
	w.truncateCandidates(getCost, limit)
}

func (w *Workspace) sumCandidateMass() (mass uint64) {
	for _, entry := range w.candidates {
		mass += entry.getMass()
	}
	return mass
}

// truncateCandidates keeps the smallest non-empty set of most probable candidates whose total cost
// reaches limit. Only the boundary bucket is sorted.
func (w *Workspace) truncateCandidates(getCost func(candidate) uint64, limit uint64) {
	limit = max(limit, 1)
	boundaryBucket, totalCost := w.findBoundaryBucket(getCost, limit)
	candidates, boundary := w.candidates[:0], w.boundaryCandidates[:0]
	for _, entry := range w.candidates {
		if entry.getBucket() > boundaryBucket {
			candidates = append(candidates, entry)
		} else if entry.getBucket() == boundaryBucket {
			boundary = append(boundary, entry)
		}
	}
	slices.Sort(boundary)
	for i := len(boundary) - 1; i >= 0 && totalCost < limit; i-- {
		candidates, totalCost = append(candidates, boundary[i]), totalCost+getCost(boundary[i])
	}
	w.candidates, w.boundaryCandidates = candidates, boundary
}

// findBoundaryBucket returns the bucket in which the cumulative cost, in descending probability,
// reaches limit (0 if it never does), and the total cost of the buckets above it.
func (w *Workspace) findBoundaryBucket(getCost func(candidate) uint64, limit uint64) (boundaryBucket int, costAbove uint64) {
	var bucketCosts [bucketCount]uint64
	for _, entry := range w.candidates {
		bucketCosts[entry.getBucket()] += getCost(entry)
	}
	for boundaryBucket = bucketCount - 1; boundaryBucket > 0 && costAbove+bucketCosts[boundaryBucket] < max(limit, 1); boundaryBucket-- {
		costAbove += bucketCosts[boundaryBucket]
	}
	return boundaryBucket, costAbove
}
