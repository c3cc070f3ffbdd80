package pool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/kvstore"
)

func TestParseTargetNormalizesValidURLsAndRejectsOthers(t *testing.T) {
	for rawURL, expected := range map[string]string{
		"http://a:9000": "http://a:9000 false", "HTTP://A:9000/": "http://a:9000 false", "a:9000": "http://a:9000 false",
		"https://a": "https://a:443 false", "http://[::1]:9000": "http://[::1]:9000 false", "dns+http://a.svc:9000/": "http://a.svc:9000 true",
		"9000": "http://127.0.0.1:9000 false",
	} {
		if target, err := ParseTarget(Both, " "+rawURL+"\r"); err != nil || fmt.Sprint(target.URL, " ", target.IsDNS) != expected {
			t.Errorf("%q: actual %+v and error %v, expected %s", rawURL, target, err, expected)
		}
	}
	for _, rawURL := range []string{"", "http://", "redis://a:1", "http://a:0", "http://a:70000", "http://a:x", "http://u:s3cret@a:1", "http://a:1/v1", "a:1?key=s3cret"} {
		if _, err := ParseTarget(Both, rawURL); err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%q: actual error %v, expected an error without the secret", rawURL, err)
		}
	}
}

func TestWorkerListedForBothRolesIsOneMember(t *testing.T) {
	f := newFixture(t, Config{})
	f.SetTargets(append(parseTargets(t, engine.Prefill, "a:1", "b:1", "http://b:1/"), parseTargets(t, engine.Decode, "a:1", "c:1")...))
	f.assertMembers("worker-0 healthy, prefill-0 healthy, decode-0 healthy")
}

func TestNewTargetIsExpectedOnlyDuringGracePeriod(t *testing.T) {
	for _, url := range []string{"a:1", "dns+http://a:1"} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t, Config{Lookup: func(context.Context, string, string) ([]netip.Addr, error) {
				time.Sleep(time.Second)
				return nil, errors.New("no answer")
			}})
			f.SetTargets(parseTargets(t, Both, url))
			wasExpected := f.IsExpectingWorker()
			if time.Sleep(gracePeriod + checkInterval); !wasExpected || f.IsExpectingWorker() {
				t.Errorf("%s: IsExpectingWorker is %t during and %t after the grace period, expected true and false", url, wasExpected, f.IsExpectingWorker())
			}
		})
	}
}

func TestLostWorkerIsExpectedOnlyDuringGracePeriod(t *testing.T) {
	for name, loseWorker := range map[string]func(*fixture, *fakeWorker){
		"removed from the targets": func(f *fixture, _ *fakeWorker) { f.SetTargets(nil) },
		"exited after a long drain": func(_ *fixture, worker *fakeWorker) {
			worker.update(func() { worker.report.IsDraining = true })
			time.Sleep(2 * gracePeriod)
			worker.update(func() { worker.err = engine.ErrLost })
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			f := newDecodeFixture(t, 1)
			time.Sleep(2 * gracePeriod)
			loseWorker(f, f.getWorker("w0:1"))
			time.Sleep(gracePeriod / 2)
			wasExpected := f.IsExpectingWorker()
			if time.Sleep(gracePeriod); !wasExpected || f.IsExpectingWorker() {
				t.Errorf("%s: IsExpectingWorker is %t during and %t after the grace period, expected true and false", name, wasExpected, f.IsExpectingWorker())
			}
		})
	}
}

func TestLoadCountsLeasesAndReleaseIsIdempotent(t *testing.T) {
	f := newDecodeFixture(t, 1)
	firstLease, secondLease := f.acquireDecodeLease(), f.acquireDecodeLease()
	for i, expected := range []int{2, 1, 1} {
		if actual := f.ListMembers()[0].Load; actual != expected {
			t.Errorf("after %d releases of the first lease: actual load %d, expected %d", i, actual, expected)
		}
		firstLease.Release()
	}
	if firstLease.Context().Err() == nil || secondLease.Context().Err() != nil {
		t.Error("expected Release to cancel only the first lease's context")
	}
}

func TestWorkerRemovedFromDNSKeepsItsLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var lookupFunc atomic.Pointer[func() ([]netip.Addr, error)]
		setLookupResult := func(err error, addresses ...string) {
			lookupFunc.Store(new(func() (resolved []netip.Addr, _ error) {
				for _, address := range addresses {
					resolved = append(resolved, netip.MustParseAddr(address))
				}
				return resolved, err
			}))
		}
		setLookupResult(nil, "::ffff:127.0.0.2", "::1")
		f := newFixture(t, Config{Lookup: func(context.Context, string, string) ([]netip.Addr, error) { return (*lookupFunc.Load())() }})
		f.SetTargets(parseTargets(t, engine.Decode, "dns+http://pool:1"))
		synctest.Wait()
		f.assertMembers("decode-0 healthy")
		activeLease := f.acquireDecodeLease()

		setLookupResult(&net.DNSError{IsTimeout: true})
		time.Sleep(time.Minute)
		f.assertMembers("decode-0 healthy")

		setLookupResult(nil, "127.0.0.3")
		time.Sleep(time.Minute)
		f.assertMembers("decode-0 leaving, decode-1 healthy")
		for range 10 {
			if lease := f.acquireDecodeLease(); lease.Name != "decode-1" {
				t.Errorf("actual worker %s, expected decode-1", lease.Name)
			} else {
				defer lease.Release()
			}
		}
		if activeLease.Context().Err() != nil || f.getWorker("127.0.0.2:1").closeCount != 0 {
			t.Error("leaving worker was closed or its lease was cancelled")
		}

		activeLease.Release()
		setLookupResult(&net.DNSError{IsNotFound: true})
		time.Sleep(time.Minute)
		if f.assertMembers("decode-1 leaving"); f.getWorker("127.0.0.2:1").closeCount != 1 {
			t.Errorf("actual close count %d, expected 1", f.getWorker("127.0.0.2:1").closeCount)
		}
	})
}

func TestWorkerIsStuckOnlyAfterStallTimeoutWithoutProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newDecodeFixture(t, 1)
		worker := f.getWorker("w0:1")
		time.Sleep(time.Hour) // An idle worker makes no progress.
		activeLease := f.acquireDecodeLease()
		advanceProgress := func() {
			worker.update(func() {
				worker.report.Status.Running, worker.report.Status.Waiting = 64, 4000
				worker.report.Status.Progress++
			})
		}
		for range 10 {
			advanceProgress()
			time.Sleep(DefaultStallTimeout - time.Second)
			f.assertMembers("decode-0 healthy")
		}

		time.Sleep(2 * time.Second)
		if f.assertMembers("decode-0 stuck"); !errors.Is(context.Cause(activeLease.Context()), engine.ErrLost) || f.acquireDecodeLease() != nil {
			t.Errorf("stuck worker: actual lease cause %v, expected ErrLost and no new lease", context.Cause(activeLease.Context()))
		}
		advanceProgress()
		f.assertMembers("decode-0 healthy")
	})
}

func TestOnlyWorkerFailuresOpenCircuitBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newDecodeFixture(t, 1)
		recordResults := func(repeatCount int, err error) {
			for range repeatCount {
				lease := f.acquireDecodeLease()
				lease.RecordResult(err)
				lease.Release()
			}
		}
		for _, exemptErr := range []error{engine.ErrInvalid, engine.ErrBusy, engine.ErrStopped, engine.ErrUnsupported} {
			recordResults(100, fmt.Errorf("%w: details", exemptErr))
		}
		failure := errors.New("out of memory")
		recordResults(2, failure)
		recordResults(1, nil)
		recordResults(2, failure)
		f.assertMembers("decode-0 healthy")

		recordResults(1, failure)
		f.assertMembers("decode-0 failing")
		unhealthyLease := f.AcquireLease(t.Context(), Selector{Role: engine.Decode, PrefixHashes: NewPrefixHashes(kvstore.BlockHash{}, nil), AllowUnhealthy: true})
		if f.acquireDecodeLease() != nil || unhealthyLease == nil {
			t.Fatal("expected the failing worker to match only with AllowUnhealthy")
		}
		unhealthyLease.Release()

		time.Sleep(breakerOpenDuration)
		recordResults(1, failure)
		f.assertMembers("decode-0 failing")
		time.Sleep(breakerOpenDuration)
		halfOpenLease := f.acquireDecodeLease()
		if f.acquireDecodeLease() != nil {
			t.Error("half-open breaker allowed a second concurrent lease")
		}
		halfOpenLease.RecordResult(nil)
		f.assertMembers("decode-0 healthy")
	})
}

func TestDrainRevokesLeaseOnlyIfReplacementIsCompatible(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newDecodeFixture(t, 1)
		drainingWorker, replacement := f.getWorker("w0:1"), f.getWorker("w1:1")
		activeLease := f.acquireDecodeLease()
		drainingWorker.update(func() { drainingWorker.report.IsDraining = true })
		replacement.report.Fingerprint.Weights = "v2"
		f.SetTargets(parseTargets(t, engine.Decode, "w0:1", "w1:1"))
		time.Sleep(time.Minute)
		if f.assertMembers("decode-0 draining, decode-1 healthy"); activeLease.Context().Err() != nil || drainingWorker.closeCount > 0 {
			t.Error("draining worker lost its lease or was closed, although the replacement has other weights")
		}

		replacement.update(func() { replacement.report.Fingerprint.Weights = "v1" })
		time.Sleep(time.Second)
		if cause := context.Cause(activeLease.Context()); !errors.Is(cause, engine.ErrStopped) {
			t.Errorf("actual lease cause %v, expected ErrStopped", cause)
		}
		activeLease.Release()
		time.Sleep(time.Second)
		drainingWorker.update(func() {
			if drainingWorker.closeCount == 0 {
				t.Error("drained worker was not closed")
			}
		})
	})
}

func TestMisconfiguredWorkerIsRefusedAndLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, Config{ValidateFingerprint: func(fingerprint engine.Fingerprint) error {
			return map[string]error{"other": errors.New("another tokenizer")}[fingerprint.Tokenizer]
		}})
		f.getWorker("a:1").report.Fingerprint.Tokenizer = "other"
		f.getWorker("b:1").err = fmt.Errorf("%w: HTTP 401", engine.ErrMisconfigured)
		f.getWorker("c:1").err = errors.New("connection refused")
		f.getWorker("d:1").report.BlockSize = 0
		f.SetTargets(parseTargets(t, engine.Decode, "a:1", "b:1", "c:1", "d:1"))
		time.Sleep(time.Minute)
		if f.assertMembers("decode-0 refused, decode-1 refused, decode-2 down, decode-3 refused"); f.acquireDecodeLease() != nil || f.ContextLen() != 0 {
			t.Error("a refused or down worker was selected or counted in ContextLen")
		}
		for _, reason := range []string{"configuration error: another tokenizer", "configuration error: HTTP 401", "connection refused"} {
			if strings.Count(f.getLogOutput(), reason) != 1 {
				t.Errorf("expected %q once in %s", reason, f.getLogOutput())
			}
		}
	})
}

func TestContextLenIsMinimumAndSelectorSkipsShorterWorkers(t *testing.T) {
	f := newDecodeFixture(t, 2)
	shortWorker := f.getWorker("w0:1")
	shortWorker.update(func() { shortWorker.report.ContextLen = 100 })
	if f.ContextLen() != 100 {
		t.Errorf("actual context length %d, expected 100", f.ContextLen())
	}
	for range 10 {
		if lease := f.AcquireLease(t.Context(), Selector{Role: engine.Decode, PrefixHashes: NewPrefixHashes(kvstore.BlockHash{}, nil), MinContextLen: 101}); lease.Name != "decode-1" {
			t.Errorf("actual worker %s, expected decode-1", lease.Name)
		}
	}
}
