package gateway

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/queue"
	"kvrelay/engine/relay"
	"kvrelay/internal/inference"
	"kvrelay/internal/telemetry"
	"kvrelay/web"
)

// A servedModel is a model with its worker pool and its queue.
type servedModel struct {
	metadata      *ModelMetadata
	names         []string
	pool          *pool.Pool
	poolKey       poolKey // zero for a local model
	queue         *queue.Queue
	handOffPolicy *relay.HandOffPolicy
	backend       engine.Backend
	maxContextLen int // upper bound on the context length that the workers report
	// contextLen is the length last published to the API. modelManager.mu guards it.
	contextLen int
}

// updateQueueCapacity sets the queue's capacity from the pool's current members.
func (m *servedModel) updateQueueCapacity() {
	m.queue.SetCapacity(queue.ComputeCapacity(m.pool.ListMembers()))
}

type modelManagerConfig struct {
	queue         queue.Config // for each model
	stallTimeout  time.Duration
	publishModels func(...inference.Model) // called when the models or their context lengths change
	registry      prometheus.Registerer
	log           zerolog.Logger
}

// A modelManager owns the models that a process serves, and publishes them to the API.
type modelManager struct {
	cfg          modelManagerConfig
	relayMetrics *relay.Metrics
	recorder     *web.Recorder
	drainSet     pool.DrainSet

	mu            sync.Mutex
	models        []*servedModel
	retiredModels []*servedModel // removed by a reload, with requests still in progress

	stopRefreshLoop context.CancelFunc
	refreshLoop     sync.WaitGroup
}

// newModelManager returns a manager with no models. The caller must close it.
func newModelManager(cfg modelManagerConfig) *modelManager {
	const refreshInterval = 250 * time.Millisecond
	ctx, cancel := context.WithCancel(context.Background())
	manager := &modelManager{cfg: cfg, relayMetrics: relay.NewMetrics(cfg.registry), recorder: web.NewRecorder(), stopRefreshLoop: cancel}
	cfg.registry.MustRegister(manager)
	manager.refreshLoop.Go(func() {
		for ticks := time.Tick(refreshInterval); ctx.Err() == nil; {
			select {
			case <-ctx.Done():
			case <-ticks:
				manager.canServe()
				manager.closeRetiredModels()
			}
		}
	})
	return manager
}

func (m *modelManager) Close() {
	m.stopRefreshLoop()
	m.refreshLoop.Wait()
	for _, model := range slices.Concat(m.listModels(), m.retiredModels) {
		model.pool.Close()
	}
}

// newPool returns an empty pool. The manager takes ownership of it in [modelManager.setModels].
func (m *modelManager) newPool(modelName string, cfg pool.Config) *pool.Pool {
	cfg.StallTimeout, cfg.Log = m.cfg.stallTimeout, m.cfg.log.With().Str("model", modelName).Logger()
	cfg.DrainSet = &m.drainSet
	return pool.New(cfg)
}

// findPool returns the pool of the served model with this primary name and key, or nil.
func (m *modelManager) findPool(modelName string, key poolKey) *pool.Pool {
	for _, model := range m.listModels() {
		if model.names[0] == modelName && model.poolKey == key {
			return model.pool
		}
	}
	return nil
}

// newModel returns a model whose requests newBackend relays to workerPool.
func (m *modelManager) newModel(cfg ModelConfig, metadata *ModelMetadata, workerPool *pool.Pool, newBackend func(relay.Config) engine.Backend) *servedModel {
	model := &servedModel{metadata: metadata, names: cfg.listNames(), pool: workerPool, maxContextLen: metadata.spec.ContextLen}
	model.queue, model.handOffPolicy = m.getOrCreatePoolState(workerPool)
	model.backend = newBackend(relay.Config{
		Pool: workerPool, MinPrefillTokens: cfg.MinPrefillTokens, HandOffPolicy: model.handOffPolicy,
		Metrics: m.relayMetrics, Model: telemetry.SanitizeLabel(model.names[0]),
	})
	return model
}

// getOrCreatePoolState preserves the count of running sequences and the hand-off measurements of workerPool across reloads.
func (m *modelManager) getOrCreatePoolState(workerPool *pool.Pool) (*queue.Queue, *relay.HandOffPolicy) {
	for _, model := range m.listModels() {
		if model.pool == workerPool {
			return model.queue, model.handOffPolicy
		}
	}
	return queue.New(m.cfg.queue), new(relay.HandOffPolicy)
}

func (m *modelManager) listModels() []*servedModel {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.models
}

// setModels replaces the served models. A pool that models does not use stays
// open until the requests that its queue has admitted are finished.
func (m *modelManager) setModels(models ...*servedModel) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, oldModel := range m.models {
		if !slices.ContainsFunc(models, func(model *servedModel) bool { return model.pool == oldModel.pool }) {
			m.retiredModels = append(m.retiredModels, oldModel)
		}
	}
	m.models = models
	m.refreshModels()
}

// canServe refreshes the models, and reports whether any has a worker in service.
func (m *modelManager) canServe() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.refreshModels()
}

// refreshModels updates each queue's capacity, and publishes the models if a
// context length has changed. The caller holds m.mu.
func (m *modelManager) refreshModels() (hasWorkers bool) {
	hasChanged, apiModels := false, make([]inference.Model, len(m.models))
	for i, model := range m.models {
		model.updateQueueCapacity()
		contextLen := min(model.maxContextLen, cmp.Or(model.pool.ContextLen(), model.contextLen, model.maxContextLen))
		hasWorkers, hasChanged = hasWorkers || model.pool.HasWorkerInService(), hasChanged || contextLen != model.contextLen
		model.contextLen = contextLen
		metadata := model.metadata
		apiModels[i] = inference.Model{
			Names: model.names, Backend: m.recorder.WrapBackend(model.toDashboardModel(), model.backend), Queue: model.queue, ContextLen: contextLen,
			Text: metadata.Processor, VocabSize: metadata.spec.VocabSize, StopIDs: metadata.stopIDs, SamplingDefaults: metadata.samplingDefaults,
		}
	}
	if hasChanged {
		m.cfg.publishModels(apiModels...)
	}
	return hasWorkers
}

// closeRetiredModels closes the pool of each retired model that has no waiting or running sequence.
func (m *modelManager) closeRetiredModels() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.retiredModels = slices.DeleteFunc(m.retiredModels, func(model *servedModel) bool {
		model.updateQueueCapacity()
		if stats := model.queue.Stats(); stats.Waiting.Sequences+stats.Running > 0 {
			return false
		}
		model.pool.Close()
		return true
	})
}

func (m *modelManager) isStoreUp() bool {
	return !slices.ContainsFunc(m.listModels(), func(model *servedModel) bool {
		return slices.ContainsFunc(model.pool.ListMembers(), func(member pool.Member) bool {
			return member.Health == pool.Healthy && member.Store == engine.StoreDown
		})
	})
}
