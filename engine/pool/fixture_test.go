package pool

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/kvstore"
)

// A fakeWorker returns the report and error that a test sets.
type fakeWorker struct {
	mu         sync.Mutex
	report     engine.Report
	err        error
	closeCount int
}

func newFakeWorker() *fakeWorker {
	return &fakeWorker{report: engine.Report{
		Fingerprint: engine.Fingerprint{Weights: "v1"}, BlockSize: 16, ContextLen: 1 << 20,
		Status: engine.Status{Pages: 2048}, Store: engine.StoreUp,
	}}
}

func (w *fakeWorker) GetReport() (Session, engine.Report, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return nil, w.report, w.err
}

func (w *fakeWorker) Close() { w.update(func() { w.closeCount++ }) }

func (w *fakeWorker) update(mutate func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	mutate()
}

// A fixture is a pool of fake workers.
type fixture struct {
	*Pool
	t       *testing.T
	workers sync.Map // by address
	log     strings.Builder
}

func newFixture(t *testing.T, cfg Config) *fixture {
	f := &fixture{t: t}
	cfg.Log = zerolog.New(&f.log)
	cfg.Connect = func(endpoint Endpoint) Worker { return f.getWorker(endpoint.Address) }
	f.Pool = New(cfg)
	t.Cleanup(f.Close)
	return f
}

// newDecodeFixture returns a pool whose worker decode-N is at the address "wN:1".
func newDecodeFixture(t *testing.T, workerCount int) *fixture {
	f := newFixture(t, Config{})
	var urls []string
	for i := range workerCount {
		urls = append(urls, fmt.Sprintf("w%d:1", i))
	}
	f.SetTargets(parseTargets(t, engine.Decode, urls...))
	return f
}

func parseTargets(t *testing.T, role engine.Role, urls ...string) (targets []Target) {
	t.Helper()
	for _, url := range urls {
		target, err := ParseTarget(role, url)
		if err != nil {
			t.Fatal(err)
		}
		targets = append(targets, target)
	}
	return targets
}

func (f *fixture) getWorker(address string) *fakeWorker {
	worker, _ := f.workers.LoadOrStore(address, newFakeWorker())
	return worker.(*fakeWorker)
}

func (f *fixture) acquireDecodeLease(prompt ...int32) *Lease {
	return f.AcquireLease(context.WithoutCancel(f.t.Context()), Selector{Role: engine.Decode, PrefixHashes: NewPrefixHashes(kvstore.BlockHash{}, prompt)})
}

// assertMembers compares the members with a list such as "decode-0 healthy, decode-1 down".
func (f *fixture) assertMembers(expected string) {
	f.t.Helper()
	var actual []string
	for _, member := range f.ListMembers() {
		actual = append(actual, member.Name+" "+string(member.Health))
	}
	if strings.Join(actual, ", ") != expected {
		f.t.Errorf("actual members %q, expected %q", actual, expected)
	}
}

func (f *fixture) getLogOutput() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.log.String()
}

func generateTokens(rng *rand.Rand, tokenCount int) []int32 {
	ids := make([]int32, tokenCount)
	for i := range ids {
		ids[i] = rng.Int32N(50_000)
	}
	return ids
}
