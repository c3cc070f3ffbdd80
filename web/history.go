package web

import "time"

// The history covers five minutes.
const (
	bucketDuration = milliseconds(2000)
	bucketCount    = 150
)

// milliseconds is a time since Recorder.startTime, or a duration.
type milliseconds float64

func toMilliseconds(d time.Duration) milliseconds { return milliseconds(d.Microseconds()) / 1000 }

// A bucket holds the totals of one interval of bucketDuration.
type bucket struct {
	index int // intervals since Recorder.startTime

	CompletionTokens  int          `json:"completionTokens,omitzero"`
	FirstTokenCount   int          `json:"firstTokenCount,omitzero"`
	TTFTSum           milliseconds `json:"ttftSumMs,omitzero"` // time to first token, summed over FirstTokenCount sequences
	TTFTMax           milliseconds `json:"ttftMaxMs,omitzero"`
	PromptTokens      int          `json:"promptTokens,omitzero"`
	CachedTokens      int          `json:"cachedTokens,omitzero"`
	BlocksLoaded      int          `json:"blocksLoaded,omitzero"`
	BlocksBad         int          `json:"blocksBad,omitzero"`
	TokensRecomputed  int          `json:"tokensRecomputed,omitzero"`
	HandOffCount      int          `json:"handOffCount,omitzero"`
	EmptyHandOffCount int          `json:"emptyHandOffCount,omitzero"`
	RequestCount      int          `json:"requestCount,omitzero"`
	ClientErrorCount  int          `json:"clientErrorCount,omitzero"`
	RateLimitedCount  int          `json:"rateLimitedCount,omitzero"`
	UnavailableCount  int          `json:"unavailableCount,omitzero"`
	FailedCount       int          `json:"failedCount,omitzero"`
}

func (b *bucket) recordFirstToken(timeToFirstToken milliseconds) {
	b.FirstTokenCount++
	b.TTFTSum, b.TTFTMax = b.TTFTSum+timeToFirstToken, max(b.TTFTMax, timeToFirstToken)
}

func (b *bucket) countRejection(class rejectionClass) {
	counts := [rejectionClassCount]*int{
		rejectedClientError: &b.ClientErrorCount, rejectedRateLimited: &b.RateLimitedCount, rejectedUnavailable: &b.UnavailableCount,
	}
	*counts[class]++
}

// A history is a ring buffer of buckets. It needs no goroutine: a bucket is reset when it is reused for a later interval.
type history [bucketCount]bucket

func getBucketIndex(elapsed milliseconds) int { return int(elapsed / bucketDuration) }

// getBucket returns the bucket of an interval that has not expired.
func (h *history) getBucket(index int) *bucket {
	b := &h[index%bucketCount]
	if b.index != index {
		*b = bucket{index: index}
	}
	return b
}

// addCompletionTokens adds tokenCount to the bucket of a past or current interval, unless that bucket has been reused.
func (h *history) addCompletionTokens(index, tokenCount int) {
	if h[index%bucketCount].index <= index {
		h.getBucket(index).CompletionTokens += tokenCount
	}
}

// listBuckets returns copies of the bucketCount buckets up to now, oldest first. The last is incomplete.
func (h *history) listBuckets(now milliseconds) []bucket {
	buckets := make([]bucket, bucketCount)
	for i := range buckets {
		if index := getBucketIndex(now) - (bucketCount - 1 - i); index >= 0 && h[index%bucketCount].index == index {
			buckets[i] = h[index%bucketCount]
		}
	}
	return buckets
}
