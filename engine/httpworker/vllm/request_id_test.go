package vllm_test

import (
	"regexp"
	"testing"

	"kvrelay/engine"
)

func TestRepeatedRequestIDIsUniqueOnWorkers(t *testing.T) {
	runWithFixture(t, newNIXLConfig(), func(fixture *fixture) {
		ctx := engine.WithRequestID(fixture.Context(), "job_1:a/b___prefill_addr_host")
		for range 2 {
			fixture.assertEqual("error", fixture.runSequenceWithContext(ctx, buildRecordedRequest()).err, nil)
		}
		expectedPattern, upstreamIDs := regexp.MustCompile(`^[A-Z2-7]{16}-job_1-a-b--_prefill_addr_host$`), map[string]bool{}
		for _, req := range fixture.decode.getClientRequests() {
			actual := req.header.Get("X-Request-Id")
			if upstreamIDs[actual] = true; !expectedPattern.MatchString(actual) {
				fixture.Errorf("actual X-Request-Id %q, expected a match of %v", actual, expectedPattern)
			}
		}
		fixture.assertEqual("distinct ids", len(upstreamIDs), 2)
	})
}
