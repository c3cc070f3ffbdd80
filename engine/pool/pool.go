// Package pool tracks the membership and health of a model's workers, and selects
// a worker for each sequence.
//
// [Pool.AcquireLease] returns a [Lease], which counts as load on its worker until
// it is released. The pool cancels a lease's context when the worker stalls, or
// drains and has a compatible replacement. Package relay then performs the
// failover.
package pool

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
)

// Both is the role of a worker that is in the prefill and the decode pool.
const Both engine.Role = "both"

// A Session is the connection to one instance of a worker. The pool only passes it from
// [Worker.GetReport] to leases; the backend that connected the worker knows its type.
type Session = any

// A Worker is the pool's handle on one server or local engine.
type Worker interface {
	// GetReport returns the current session and its latest report, or an error if there are none. It
	// does not block. A session keeps the report's fingerprint for its lifetime.
	GetReport() (Session, engine.Report, error)
	Close()
}

// NewLocalWorker adapts localEngine to a Worker. Closing the Worker does not close localEngine.
func NewLocalWorker(localEngine engine.LocalEngine, getStoreState func() engine.StoreState) Worker {
	return &localWorker{localEngine, getStoreState}
}

type localWorker struct {
	engine        engine.LocalEngine
	getStoreState func() engine.StoreState
}

func (w *localWorker) GetReport() (Session, engine.Report, error) {
	return w.engine, engine.Report{Info: w.engine.GetInfo(), Status: w.engine.Status(), Store: w.getStoreState()}, nil
}

func (*localWorker) Close() {}

// Config holds the settings of a pool. The zero value suffices for workers added with [Pool.AddWorker].
type Config struct {
	// Connect returns the worker at an endpoint of [Pool.SetTargets]. It must not block.
	Connect func(Endpoint) Worker
	// Lookup resolves a host name. Nil uses the system's resolver.
	Lookup func(ctx context.Context, network, host string) ([]netip.Addr, error)
	// ValidateFingerprint, if not nil, returns an error if the gateway cannot use workers with that fingerprint.
	ValidateFingerprint func(engine.Fingerprint) error
	// StallTimeout is how long a worker with sequences may make no progress. 0 means [DefaultStallTimeout].
	StallTimeout time.Duration
	// DrainSet holds the drained workers. Nil means that there are none.
	DrainSet *DrainSet
	Log      zerolog.Logger
}

// DefaultStallTimeout is far longer than one step of a large model on a CPU.
const DefaultStallTimeout = 2 * time.Minute

// A Pool is safe for concurrent use.
type Pool struct {
	cfg Config

	mu                   sync.Mutex
	members              []*memberState
	targets              []Target
	addressesByName      map[string][]netip.Addr // keyed by the host names of DNS targets
	sharedPrefixes       sharedPrefixIndex
	remainingGracePeriod time.Duration // since the last worker loss; stored here because that member may have been removed

	loggedCompatibility Compatibility

	targetsChanged chan struct{}
	cancel         context.CancelFunc
	loops          sync.WaitGroup
}

// New returns a pool with no members. The caller must close it.
func New(cfg Config) *Pool {
	cfg.StallTimeout = cmp.Or(cfg.StallTimeout, DefaultStallTimeout)
	cfg.DrainSet = cmp.Or(cfg.DrainSet, new(DrainSet))
	if cfg.Lookup == nil {
		cfg.Lookup = net.DefaultResolver.LookupNetIP
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &Pool{cfg: cfg, addressesByName: map[string][]netip.Addr{}, targetsChanged: make(chan struct{}, 1), cancel: cancel}
	p.loops.Go(func() { runPeriodically(ctx, checkInterval, nil, func() { p.checkMembers(); p.logCompatibility() }) })
	p.loops.Go(func() { runPeriodically(ctx, dnsInterval, p.targetsChanged, func() { p.resolveNames(ctx) }) })
	return p
}

// runPeriodically calls task every interval and on each value from trigger, until ctx is done.
func runPeriodically(ctx context.Context, interval time.Duration, trigger <-chan struct{}, task func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		case <-trigger:
		}
		task()
	}
}

// Close closes every worker.
func (p *Pool) Close() {
	p.cancel()
	p.loops.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, member := range p.members {
		member.worker.Close()
	}
	p.members = nil
}

// A Member is a snapshot of one worker's state.
type Member struct {
	Name          string
	Role          engine.Role
	Address       string // for operators, never for clients; empty for a worker in this process
	Health        Health
	ErrorMessage  string // the error of a down or refused worker
	Load          int    // the number of this gateway's leases
	Key           WorkerKey
	IsDrained     bool   // also if another state takes precedence in Health
	IsIdle        bool   // it runs no sequence of any gateway
	FingerprintID string // empty before the first report
	// Report is the latest that the worker has sent. It is zero if there has been none.
	engine.Report
}

func servesRole(workerRole, requestedRole engine.Role) bool {
	return workerRole == requestedRole || workerRole == Both
}

// ListMembers returns the workers in the order in which they were added.
func (p *Pool) ListMembers() []Member {
	p.mu.Lock()
	defer p.mu.Unlock()
	members := make([]Member, len(p.members))
	for i, member := range p.members {
		p.refreshMember(member)
		members[i] = Member{
			Name: member.name, Role: member.role, Address: member.endpoint.Address, Health: member.health, Load: len(member.leases),
			Key: member.getKey(), IsDrained: member.isDrained, IsIdle: member.isIdle(), FingerprintID: member.fingerprintID, Report: member.report,
		}
		if member.reportErr != nil {
			members[i].ErrorMessage = member.reportErr.Error()
		}
	}
	return members
}

// ContextLen returns the shortest context length that the listed workers have reported, or 0
// if none has. A worker that is down keeps its last value, so that an outage changes no
// request's length limit. Refused workers and those that have left the targets do not count.
func (p *Pool) ContextLen() (minContextLen int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, member := range p.members {
		if p.refreshMember(member); !member.isLeaving && member.contextLen > 0 {
			minContextLen = min(cmp.Or(minContextLen, member.contextLen), member.contextLen)
		}
	}
	return minContextLen
}

// HasWorkerInService reports whether any worker accepts new sequences.
func (p *Pool) HasWorkerInService() bool {
	return slices.ContainsFunc(p.ListMembers(), func(member Member) bool { return member.Health.IsInService() })
}
