package bench

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"kvrelay/internal/bench/stats"
)

// maxCauseCount bounds the causes that are counted separately, because a server chooses its error codes.
const maxCauseCount = 32

// A resultSet accumulates the results of a run. Its add methods are safe for concurrent use.
type resultSet struct {
	mu                                                           sync.Mutex
	timesToFirstToken, interTokenLatencies, chunkGaps, durations []time.Duration
	promptTokenCount, cachedTokenCount, outputTokenCount         int
	missingUsageCount                                            int
	errorCounts                                                  []ErrorCount
}

func (s *resultSet) addStream(stream *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timesToFirstToken = append(s.timesToFirstToken, stream.GetTimeToFirstToken())
	if latency, ok := stream.GetInterTokenLatency(); ok {
		s.interTokenLatencies = append(s.interTokenLatencies, latency)
	}
	s.chunkGaps = append(s.chunkGaps, stream.ListChunkGaps()...)
	s.durations = append(s.durations, stream.FinishTime.Sub(stream.StartTime))
	s.promptTokenCount += stream.PromptTokenCount
	s.cachedTokenCount += stream.CachedTokenCount
	s.outputTokenCount += stream.OutputTokenCount
	if !stream.HasUsage {
		s.missingUsageCount++
	}
}

func (s *resultSet) addError(err *RequestError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, cause := range []string{err.Cause, "other"} {
		if i := slices.IndexFunc(s.errorCounts, func(count ErrorCount) bool { return count.Cause == cause }); i >= 0 {
			s.errorCounts[i].Count++
			return
		}
		if len(s.errorCounts) < maxCauseCount || cause != err.Cause {
			s.errorCounts = append(s.errorCounts, ErrorCount{Cause: cause, Count: 1, Example: err.Message})
			return
		}
	}
}

func (s *resultSet) buildReport(cfg Config, elapsed time.Duration) *Report {
	successCount := len(s.durations)
	computeRate := func(count int) float64 { return float64(count) / elapsed.Seconds() }
	report := &Report{
		Concurrency: cfg.Concurrency, Seconds: elapsed.Seconds(), SuccessCount: successCount,
		PromptTokenCount: s.promptTokenCount, CachedTokenCount: s.cachedTokenCount, OutputTokenCount: s.outputTokenCount,
		RequestRate: computeRate(successCount), PromptTokenRate: computeRate(s.promptTokenCount), OutputTokenRate: computeRate(s.outputTokenCount),
		TimeToFirstToken: summarizeDurations(s.timesToFirstToken), InterTokenLatency: summarizeDurations(s.interTokenLatencies),
		ChunkGap: summarizeDurations(s.chunkGaps), RequestDuration: summarizeDurations(s.durations),
		Errors: slices.SortedStableFunc(slices.Values(s.errorCounts), func(a, b ErrorCount) int { return cmp.Compare(b.Count, a.Count) }),
	}
	for _, errorCount := range s.errorCounts {
		report.FailureCount += errorCount.Count
	}
	if s.missingUsageCount > 0 {
		report.Notes = append(report.Notes, fmt.Sprintf("%d of the streams had no usage: each of their chunks counts as one token, and their prompts as none", s.missingUsageCount))
	} else if requestedCount := successCount * cfg.OutputTokenCount; s.outputTokenCount < requestedCount {
		report.Notes = append(report.Notes, fmt.Sprintf("the server generated %d of %d requested tokens: it may ignore ignore_eos, or its context is too short", s.outputTokenCount, requestedCount))
	}
	return report
}

// summarizeDurations returns nil if durations is empty.
func summarizeDurations(durations []time.Duration) *Distribution {
	if len(durations) == 0 {
		return nil
	}
	milliseconds, sum := make([]float64, len(durations)), 0.0
	for i, duration := range durations {
		milliseconds[i] = float64(duration) / float64(time.Millisecond)
		sum += milliseconds[i]
	}
	return &Distribution{
		Mean: sum / float64(len(milliseconds)), P50: stats.ComputeQuantile(milliseconds, 0.5), P90: stats.ComputeQuantile(milliseconds, 0.9),
		P99: stats.ComputeQuantile(milliseconds, 0.99), Max: slices.Max(milliseconds),
	}
}
