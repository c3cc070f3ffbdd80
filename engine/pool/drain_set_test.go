package pool

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
)

func TestDrainedWorkerFinishesItsLeasesAndBecomesIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newDecodeFixture(t, 1)
		runningLease, worker := f.acquireDecodeLease(1), f.getWorker("w0:1")
		f.SetTargets(parseTargets(t, engine.Decode, "w0:1", "w1:1"))
		f.cfg.DrainSet.SetDrained(f.ListMembers()[0].Key, true)
		for token := range int32(20) {
			if lease := f.acquireDecodeLease(token); lease.Name != "decode-1" {
				t.Errorf("actual worker %s, expected decode-1", lease.Name)
			}
		}
		assertIdleAfterChecks := func(expected bool) {
			t.Helper()
			time.Sleep(3 * checkInterval)
			if member := f.ListMembers()[0]; member.IsIdle != expected || member.Health != Drained {
				t.Errorf("actual IsIdle %t and health %s, expected %t and drained", member.IsIdle, member.Health, expected)
			}
		}
		if assertIdleAfterChecks(false); runningLease.IsStale() {
			t.Error("the running lease was revoked")
		}
		if runningLease.Release(); f.ListMembers()[0].IsIdle {
			t.Error("the worker is idle between two sequences of a request")
		}
		worker.update(func() { worker.report.PeerSequenceCount = 1 })
		assertIdleAfterChecks(false)
		worker.update(func() { worker.report.PeerSequenceCount, worker.report.Status.Waiting = 0, 1 })
		assertIdleAfterChecks(false)
		worker.update(func() { worker.report.Status.Waiting = 0 })
		assertIdleAfterChecks(true)
	})
}

func TestDrainedWorkerIsTheLastResortOnlyForAPinnedRequest(t *testing.T) {
	f := newDecodeFixture(t, 1)
	member := f.ListMembers()[0]
	f.cfg.DrainSet.SetDrained(member.Key, true)
	for _, selector := range []Selector{{}, {AllowUnhealthy: true}, {Fingerprint: &member.Fingerprint}, {AllowUnhealthy: true, Fingerprint: &member.Fingerprint}} {
		selector.Role, selector.PrefixHashes = engine.Decode, NewPrefixHashes([32]byte{}, nil)
		if actual, expected := f.AcquireLease(t.Context(), selector) != nil, selector.AllowUnhealthy && selector.Fingerprint != nil; actual != expected {
			t.Errorf("%+v: actual match %t, expected %t", selector, actual, expected)
		}
	}
}

func TestDrainSurvivesRestartsDNSChangesAndPoolReplacement(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var isInDNS atomic.Bool
		cfg := Config{DrainSet: new(DrainSet), Lookup: func(context.Context, string, string) ([]netip.Addr, error) {
			if isInDNS.Load() {
				return []netip.Addr{netip.MustParseAddr("192.0.2.1")}, nil
			}
			return nil, nil
		}}
		f := newFixture(t, cfg)
		setDNSAndWait := func(isListed bool, duration time.Duration) {
			isInDNS.Store(isListed)
			time.Sleep(duration)
		}
		f.SetTargets(parseTargets(t, engine.Decode, "dns+http://decode:1"))
		setDNSAndWait(true, 2*dnsInterval)
		cfg.DrainSet.SetDrained(f.ListMembers()[0].Key, true)

		worker := f.getWorker("192.0.2.1:1")
		worker.update(func() { worker.err = engine.ErrLost })
		time.Sleep(2 * drainRetention)
		if f.assertMembers("decode-0 down"); !f.ListMembers()[0].IsDrained {
			t.Error("IsDrained is false while the worker is down")
		}
		worker.update(func() { worker.err, worker.report.Instance = nil, 2 })
		setDNSAndWait(false, drainRetention-time.Minute)
		f.assertMembers("")
		setDNSAndWait(true, 2*dnsInterval)
		f.assertMembers("decode-0 drained")

		replacement := newFixture(t, cfg)
		replacement.SetTargets(parseTargets(t, Both, "192.0.2.1:1"))
		replacement.assertMembers("worker-0 drained")
		replacement.Close()

		setDNSAndWait(false, drainRetention+time.Minute)
		setDNSAndWait(true, 2*dnsInterval)
		f.assertMembers("decode-0 healthy")
	})
}
