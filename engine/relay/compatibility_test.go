package relay_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"kvrelay/engine"
)

func TestFailoverIgnoresBlockSizeAndContextLength(t *testing.T) {
	runWithFixture(t, 0, 1, func(t *testing.T, fixture *fixture) {
		time.AfterFunc(stepDuration, func() {
			fixture.addWorker(engine.Decode, "old")
			fixture.forEachWorker("decode-1", func(w *fakeWorker) {
				w.report.Namespace, w.report.BlockSize, w.report.ContextLen = "other", 32, promptLen+completionLen
			})
		})
		fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker)).assertCompleted(t, "decode decode", 1)
	})
}

func TestHandOffNeedsTheNamespaceAndAContextThatFitsThePrompt(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		fixture.forEachWorker("prefill", func(w *fakeWorker) { w.report.ContextLen = promptLen + 2 })
		fixture.runSequence(t.Context(), buildRequest(0)).assertCompleted(t, "prefill decode", 0)
		fixture.forEachWorker("prefill", func(w *fakeWorker) { w.report.ContextLen = promptLen + 1 })
		fixture.runSequence(t.Context(), buildRequest(1)).assertCompleted(t, "decode", 0)
		fixture.forEachWorker("prefill", func(w *fakeWorker) { w.report.ContextLen, w.report.Namespace = 4096, "other" })
		fixture.runSequence(t.Context(), buildRequest(2)).assertCompleted(t, "decode", 0)
	})
}

func TestShorterWorkerContextDoesNotTruncateCompletion(t *testing.T) {
	const fittingTokenCount = 12
	for _, longWorkerRecovers := range []bool{true, false} {
		runWithFixture(t, 0, 2, func(t *testing.T, fixture *fixture) {
			fixture.forEachWorker("decode-1", func(w *fakeWorker) { w.report.ContextLen = promptLen + fittingTokenCount })
			if longWorkerRecovers {
				time.AfterFunc(time.Second, func() { fixture.forEachWorker("decode-0", func(w *fakeWorker) { w.connectionErr = nil }) })
			}
			actual := fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker))
			if longWorkerRecovers {
				actual.assertCompleted(t, "decode decode decode", 2)
				return
			}
			noWorkerErr, ok := errors.AsType[*engine.NoWorkerError](actual.err)
			if !ok || !strings.Contains(noWorkerErr.Reason, "context length is 52") || len(actual.tokens) != fittingTokenCount {
				t.Errorf("actual: %s; expected %d tokens and an error that names the context length", actual, fittingTokenCount)
			}
		})
	}
}

func TestNoWorkerErrorNamesTheFingerprintDifference(t *testing.T) {
	runWithFixture(t, 0, 1, func(t *testing.T, fixture *fixture) {
		time.AfterFunc(stepDuration, func() {
			fixture.addWorker(engine.Decode, "old")
			fixture.forEachWorker("decode-1", func(w *fakeWorker) { w.report.Fingerprint.Quantization = "int8" })
		})
		actual := fixture.runSequence(t.Context(), buildRequest(0), fixture.afterTokens(5, killWorker))
		noWorkerErr, ok := errors.AsType[*engine.NoWorkerError](actual.err)
		if !ok || !strings.HasSuffix(noWorkerErr.Reason, "differs in: quantization") || !errors.Is(actual.err, engine.ErrNoWorker) {
			t.Errorf("actual: %s", actual)
		}
	})
}

func TestStagesOfOneFingerprintReportOneID(t *testing.T) {
	runWithFixture(t, 1, 1, func(t *testing.T, fixture *fixture) {
		expected := engine.Fingerprint{Weights: "old"}.ComputeID()
		actual := fixture.runSequence(t.Context(), buildRequest(0))
		if len(actual.stages) != 2 || slices.ContainsFunc(actual.stages, func(stage engine.Stage) bool { return stage.FingerprintID != expected }) {
			t.Errorf("actual stages %v, expected two with %s", actual.stages, expected)
		}
	})
}

func TestDrainDoesNotMoveASequenceToAShorterContext(t *testing.T) {
	runWithFixture(t, 0, 2, func(t *testing.T, fixture *fixture) {
		// Neither worker fits MaxLen, and only decode-0 is available when the sequence starts.
		fixture.forEachWorker("decode-0", func(w *fakeWorker) { w.report.ContextLen = promptLen + 15 })
		fixture.forEachWorker("decode-1", func(w *fakeWorker) { w.report.ContextLen, w.connectionErr = promptLen+10, engine.ErrLost })
		startDrain := fixture.afterTokens(1, func(w *fakeWorker) { w.report.IsDraining = true })
		readSlowly := func(*sequenceResult) {
			time.Sleep(time.Second)
			fixture.forEachWorker("decode-1", func(w *fakeWorker) { w.connectionErr = nil })
		}
		actual := fixture.runSequence(t.Context(), buildRequest(0), startDrain, readSlowly)
		if actual.formatRoute() != "decode" || len(actual.tokens) != 15 {
			t.Errorf("actual: %s; expected 15 tokens from one stage", actual)
		}
	})
}
