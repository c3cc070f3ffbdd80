package pool

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"kvrelay/engine"
	"kvrelay/kvstore"
)

func TestContextLenIsStableWhileWorkerIsDown(t *testing.T) {
	f := newDecodeFixture(t, 2)
	shortWorker := f.getWorker("w0:1")
	for _, step := range []struct {
		name     string
		apply    func()
		expected int
	}{
		{"reports", func() { shortWorker.report.ContextLen = 100 }, 100},
		{"drains", func() { shortWorker.report.IsDraining = true }, 100},
		{"is down", func() { shortWorker.err = errors.New("connection refused") }, 100},
		{"restarts", func() {
			shortWorker.err, shortWorker.report.IsDraining, shortWorker.report.ContextLen = nil, false, 200
		}, 200},
		{"is refused", func() { shortWorker.err = engine.ErrMisconfigured }, 1 << 20},
		{"is down after that", func() { shortWorker.err = errors.New("connection refused") }, 1 << 20},
		{"recovers", func() { shortWorker.err = nil }, 200},
	} {
		if shortWorker.update(step.apply); f.ContextLen() != step.expected {
			t.Errorf("the worker %s: context length %d, expected %d", step.name, f.ContextLen(), step.expected)
		}
	}
	if f.SetTargets(parseTargets(t, engine.Decode, "w1:1")); f.ContextLen() != 1<<20 {
		t.Errorf("after the worker is removed: actual context length %d, expected %d", f.ContextLen(), 1<<20)
	}
}

func TestDrainKeepsLeaseIfReplacementContextIsTooShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newDecodeFixture(t, 2)
		longWorker, shortWorker := f.getWorker("w0:1"), f.getWorker("w1:1")
		shortWorker.update(func() { shortWorker.report.ContextLen = 100 })
		lease := f.AcquireLease(t.Context(), Selector{Role: engine.Decode, PrefixHashes: NewPrefixHashes(kvstore.BlockHash{}, nil), MinContextLen: 101})
		longWorker.update(func() { longWorker.report.IsDraining = true })
		if time.Sleep(time.Second); lease.Context().Err() != nil {
			t.Error("the lease was revoked")
		}
	})
}

func TestIncompatibleWorkersAreCountedAndLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, Config{})
		f.getWorker("int8:1").report.Fingerprint.Quantization = "int8"
		f.getWorker("blocks:1").report.Namespace = "other"
		f.getWorker("short:1").report.ContextLen = 100
		f.getWorker("down:1").report.Fingerprint.Weights, f.getWorker("down:1").err = "v0", errors.New("connection refused")
		f.SetTargets(append(parseTargets(t, engine.Prefill, "prefill:1"), parseTargets(t, engine.Decode, "int8:1", "blocks:1", "short:1", "down:1")...))
		time.Sleep(time.Minute)
		synctest.Wait()
		expected := Compatibility{FingerprintCount: 2, FingerprintDifferences: []string{"quantization"}, HandOffMismatchCount: 1}
		if diff := cmp.Diff(expected, CheckCompatibility(f.ListMembers())); diff != "" {
			t.Error(diff)
		}
		for _, expectedText := range []string{`"differences":["quantization"]`, "Quantization:int8", "decode-1: block size 16, namespace other"} {
			if strings.Count(f.getLogOutput(), expectedText) != 1 {
				t.Errorf("expected %q once in %s", expectedText, f.getLogOutput())
			}
		}
	})
}
