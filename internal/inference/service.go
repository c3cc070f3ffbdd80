// Package inference generates text independently of any wire protocol.
//
// A protocol decodes its request into a [Request], which holds token ids and
// validated parameters. [Service.Generate] admits the request, runs its sequences
// on the model's engine, and merges them into one stream of deltas for the
// protocol's [StreamEncoder]. A non-streamed response accumulates the same deltas,
// so it cannot differ from the streamed one. A forwarded (passthrough) request uses
// the same admission and accounting, and its deltas hold the worker's frames.
package inference

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/cpupool"
	"kvrelay/internal/membudget"
	"kvrelay/internal/quota"
	"kvrelay/internal/telemetry"
)

// Config holds the dependencies of a [Service]. Every field may be zero.
type Config struct {
	// Limiter enforces the tenants' limits. The default is local to the service.
	Limiter *quota.Limiter
	// Metrics records token counts, latencies and queue rejections.
	Metrics *telemetry.Metrics
	// Now is the clock of chat templates and creation timestamps. The default is [time.Now].
	Now func() time.Time
	// MemoryLimitBytes is the memory that the gateway may use, from which the budget for requests is derived.
	MemoryLimitBytes int
}

// A Service admits and runs requests. It is safe for concurrent use.
type Service struct {
	limiter *quota.Limiter
	metrics *telemetry.Metrics
	now     func() time.Time
	memory  *membudget.Budget
	cpuPool *cpupool.Pool

	models   atomic.Pointer[ModelRegistry]
	abortCtx context.Context
	abort    context.CancelFunc

	outputMonitor   blockedOutputMonitor
	overcommitMutex sync.Mutex // see [responseMemory]
}

// A StreamEncoder converts the output of one request to a protocol's format.
// Its methods are never called concurrently. An error from either ends the generation.
type StreamEncoder interface {
	// WriteDelta receives every delta except the request's last, in order within each choice.
	// It may keep the delta, except for its Frames, which are reused.
	WriteDelta(Delta) error
	// WriteResult is called once, and only if every choice has finished. The request's
	// queue and concurrency slots are already free, and its usage is committed.
	WriteResult(last Delta, result Result) error
}

// NewService returns a Service that has no models until [Service.SetModels] is called.
func NewService(cfg Config) *Service {
	s := &Service{limiter: cmp.Or(cfg.Limiter, new(quota.Limiter)), metrics: cmp.Or(cfg.Metrics, telemetry.NewMetrics(nil)), now: cfg.Now}
	if s.now == nil {
		s.now = time.Now
	}
	budgetBytes := computeBudgetBytes(cmp.Or(cfg.MemoryLimitBytes, defaultMemoryLimitBytes))
	s.memory, s.cpuPool = membudget.New(budgetBytes), newCPUPool(budgetBytes)
	s.metrics.ObserveMemoryBudget(s.memory.GetUsage)
	s.abortCtx, s.abort = context.WithCancel(context.Background())
	return s
}

// Now returns the time of [Config.Now].
func (s *Service) Now() time.Time { return s.now() }

// SetModels replaces the served models. Requests in progress keep their model.
func (s *Service) SetModels(models ...Model) {
	s.models.Store(newModelRegistry(models, s.metrics, s.now()))
}

// GetModels returns the served models, or nil before the first call of [Service.SetModels].
func (s *Service) GetModels() *ModelRegistry { return s.models.Load() }

// GetAllowedModels returns the served models that caller may use. To it, the others do not exist.
func (s *Service) GetAllowedModels(caller Caller) *ModelRegistry {
	return s.GetModels().filterModels(caller.AllowedModels)
}

// Abort fails all current and future generations with [engine.ErrStopped]. It does not wait for them.
func (s *Service) Abort() { s.abort() }

// Generate runs req and passes its output to encoder. It admits req first, unless
// [Service.Admit] has done so. No sequence of req is running when it returns.
//
// Only ctx and [Service.Abort] interrupt it, so the caller decides whether generation
// outlives a connection. If ctx ends first, Generate returns its [context.Cause].
func (s *Service) Generate(ctx context.Context, req *Request, encoder StreamEncoder) error {
	if req.admission == nil {
		if _, err := s.Admit(req); err != nil {
			return err
		}
	}
	defer s.finishRequest(req)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.abortCtx, func() { cancel(engine.ErrStopped) })()

	g := newGeneration(req, encoder, &s.overcommitMutex)
	defer g.responseMemory.endOvercommit()
	defer s.outputMonitor.watch(g.readers)()
	defer g.finalizeUsage() // after an error or a panic
	if err := g.runSequences(ctx); err != nil {
		return err
	}
	return g.writeResult()
}
