package httpworker

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

const (
	// responseTimeout limits the time without a response from a server. In vLLM one thread serves probes,
	// renders prompts and writes every stream, so a healthy server can be slow.
	responseTimeout = 10 * time.Second
	// idleTimeout is below vLLM's 5 s, so that no request is sent on a connection that is closing.
	idleTimeout  = 3 * time.Second
	maxIdleConns = 1024

	upProbeInterval, downProbeInterval = time.Second, 250 * time.Millisecond
)

// Config holds the settings that the workers of one model share.
type Config struct {
	Dialect Dialect
	APIKey  string      // sent as a Bearer token
	TLS     *tls.Config // nil for the system's roots
	Log     zerolog.Logger
	// Dial is nil for TCP.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

// A ServerState is the result of [Dialect.ProbeServer].
type ServerState struct {
	// Model is the server's name for the model, and StartTime is when its process started,
	// or 0 if that is unknown. A change of either starts a new session.
	Model     string
	StartTime float64

	Info   engine.Info
	Status engine.Status
	Store  engine.StoreState
	Tasks  Tasks
	// SavedBlockCount and DroppedBlockCount are the server's totals of successful and abandoned writes to the store.
	SavedBlockCount, DroppedBlockCount float64
	// KVBytesPerToken is the size of a token's blocks in the store, or 0 if that is unknown.
	KVBytesPerToken int
	// LacksProgress means that Status.Progress never changes, so that only responses show that the engine runs.
	LacksProgress bool

	// Description is opaque. It lets the dialect fetch the process's fixed properties only once.
	Description []byte
	// Warnings are logged at the start of a session.
	Warnings []string
}

// IsSameInstance reports whether both states are of one process and model.
func (s *ServerState) IsSameInstance(other *ServerState) bool {
	return s.Model == other.Model && s.StartTime == other.StartTime
}

// A Worker is one server, as a [pool.Worker].
type Worker struct {
	dialect Dialect
	client  *Client
	log     zerolog.Logger

	lastProbe        atomic.Pointer[probeResult]
	openRequestCount atomic.Int64  // requests to the server's engine
	responseCount    atomic.Uint64 // responses and events from the server's engine
	// unobservableCount is the number of non-streamed requests to a server that lacks a progress counter.
	// While there is one, each successful probe counts as progress, in probeProgress.
	unobservableCount atomic.Int64
	probeProgress     atomic.Uint64
	// hasUnansweredRequest means that a request was cancelled before any response. A health check cannot
	// distinguish a stuck engine from an idle one, so the server counts as busy until it next responds.
	hasUnansweredRequest atomic.Bool
	// isAborting means that the server has aborted a request, as it does after SIGTERM, and completed no canary since.
	isAborting      atomic.Bool
	isCanaryPending atomic.Bool

	probeTrigger chan struct{}
	stop         context.CancelFunc
	goroutines   sync.WaitGroup
}

// A probeResult has an error, or else a session and its latest report.
type probeResult struct {
	session *session
	state   ServerState
	report  engine.Report
	err     error
}

// Connect starts probing a server, and returns immediately. Close the result when done.
func Connect(cfg Config, endpoint pool.Endpoint) *Worker {
	w := &Worker{dialect: cfg.Dialect, client: NewClient(cfg, endpoint), probeTrigger: make(chan struct{}, 1)}
	w.log = cfg.Log.With().Str("address", endpoint.Address).Logger()
	w.lastProbe.Store(&probeResult{err: engine.ErrNotYetConnected})
	var ctx context.Context
	ctx, w.stop = context.WithCancel(context.Background())
	w.goroutines.Go(func() {
		for ctx.Err() == nil {
			w.probeUntilTimeout(ctx)
		}
	})
	return w
}

// GetReport implements [pool.Worker].
func (w *Worker) GetReport() (pool.Session, engine.Report, error) {
	probe := w.lastProbe.Load()
	if probe.err != nil || w.isAborting.Load() {
		return nil, engine.Report{}, cmp.Or(probe.err, ErrAborted)
	}
	report, localCount := probe.report, int(w.openRequestCount.Load())
	if w.hasUnansweredRequest.Load() {
		localCount = max(localCount, 1)
	}
	// The server's gauges come from its engine, so they stop updating when that is stuck.
	report.Status.Waiting = max(report.Status.Waiting, localCount-report.Status.Running)
	report.Status.Progress += w.responseCount.Load() + w.probeProgress.Load()
	return probe.session, report, nil
}

// GetKVBytesPerToken returns [ServerState.KVBytesPerToken] of the last probe.
func (w *Worker) GetKVBytesPerToken() int { return w.lastProbe.Load().state.KVBytesPerToken }

// Close ends the requests in progress with an error.
func (w *Worker) Close() {
	w.stop()
	w.goroutines.Wait()
	w.client.transport.CloseIdleConnections()
}

// probeUntilTimeout probes the server until it has not responded for responseTimeout, and then cancels its requests.
func (w *Worker) probeUntilTimeout(ctx context.Context) {
	sessionCtx, cancelSessions := context.WithCancelCause(ctx)
	defer cancelSessions(fmt.Errorf("the server did not respond for %v", responseTimeout))
	for lastActivity, lastResponseCount := time.Now(), w.responseCount.Load(); ctx.Err() == nil; {
		probe, interval := w.probeServer(sessionCtx), downProbeInterval
		w.lastProbe.Store(probe)
		if probe.err == nil {
			interval = upProbeInterval
			// The store's state, too, is updated only when the engine runs a step.
			needsCanary := w.isAborting.Load() || w.openRequestCount.Load() == 0 && (w.hasUnansweredRequest.Load() || probe.report.Store == engine.StoreDown)
			if needsCanary && w.isCanaryPending.CompareAndSwap(false, true) {
				w.goroutines.Go(probe.session.sendCanary)
			}
		}
		if responseCount := w.responseCount.Load(); responseCount != lastResponseCount || !errors.Is(probe.err, engine.ErrLost) {
			lastActivity, lastResponseCount = time.Now(), responseCount
		} else if time.Since(lastActivity) >= responseTimeout {
			return
		}
		select {
		case <-ctx.Done():
		case <-w.probeTrigger:
		case <-time.After(interval):
		}
	}
}

func (w *Worker) probeServer(sessionCtx context.Context) *probeResult {
	ctx, cancel := context.WithTimeout(sessionCtx, responseTimeout)
	defer cancel()
	previous, localCount := w.lastProbe.Load(), w.openRequestCount.Load()
	state, err := w.dialect.ProbeServer(ctx, w.client, previous.state)
	if err != nil {
		return &probeResult{err: err}
	}
	workerSession := previous.session
	if workerSession == nil || !state.IsSameInstance(&previous.state) {
		workerSession = &session{Worker: w, ctx: sessionCtx, model: state.Model, instance: rand.Uint64(), tasks: state.Tasks, lacksProgress: state.LacksProgress}
		w.hasUnansweredRequest.Store(false)
		w.isAborting.Store(false)
		for _, warning := range state.Warnings {
			w.log.Warn().Msg(warning)
		}
	}
	if w.unobservableCount.Load() > 0 {
		w.probeProgress.Add(1)
	}
	localCount = max(localCount, w.openRequestCount.Load())
	return &probeResult{session: workerSession, state: state, report: engine.Report{
		Instance: workerSession.instance, Info: state.Info, Status: state.Status, Store: state.Store,
		PeerSequenceCount: max(0, state.Status.Running+state.Status.Waiting-int(localCount)),
	}}
}

func (w *Worker) requestProbe() {
	select {
	case w.probeTrigger <- struct{}{}:
	default:
	}
}
