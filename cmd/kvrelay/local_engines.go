package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/native"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/gateway"
	"kvrelay/internal/grammar"
	"kvrelay/internal/hub"
)

// localEngineFlags are the flags of the commands that run native engines for requests.
type localEngineFlags struct {
	localModelSettings
	runtimeFlags
	storeFlags
}

// localModelSettings are the settings of one model that runs in this process.
type localModelSettings struct {
	modelSourceFlags
	quantizationFlags
	engineFlags
	speculationFlags
}

// validateSettings checks what does not depend on the model's files.
func (s *localModelSettings) validateSettings() error {
	_, err := s.parseQuantization()
	return cmp.Or(err, s.validateSpeculation(), s.validateLimits(newPermissiveSpec()))
}

// loadMetadata returns the metadata of the model and of its draft model, which may be nil, and checks the settings against them.
func (s *localModelSettings) loadMetadata(ctx context.Context, options hub.Options) (target, draft *gateway.ModelMetadata, err error) {
	if target, err = loadNativeMetadata(ctx, s.toModelSource(), options); err != nil {
		return nil, nil, err
	}
	if err := s.validateLimits(target.GetSpec()); err != nil {
		return nil, nil, err
	}
	draft, err = s.loadDraftMetadata(ctx, target, options)
	return target, draft, err
}

// localEngines holds the native engines of a process, their models, and the store and compute threads that they share.
type localEngines struct {
	store         *blockStore
	runtime       *cpuRuntime
	models        []*localModel
	engines       []*native.Engine
	poolBytes     int // of all engines
	contention    native.ContentionDetector
	timeScheduler native.TimeScheduler
}

// A localModel is a loaded model with the configuration of its engines.
type localModel struct {
	metadata    *gateway.ModelMetadata
	poolRequest poolRequest
	executor    native.Executor
	cfg         native.Config // Its Limits are set by [localEngines.configureModels].
}

// openLocalEngines opens the store and starts the compute threads. The caller must close the result.
func (f *localEngineFlags) openLocalEngines(ctx context.Context, registry prometheus.Registerer, log zerolog.Logger) (_ *localEngines, err error) {
	engines := &localEngines{}
	if engines.store, err = f.openStore(ctx, log); err != nil {
		return nil, err
	}
	if engines.runtime, err = f.startRuntime(); err != nil {
		_ = engines.store.Close()
		return nil, err
	}
	registerBoolGauge(prometheus.WrapRegistererWith(prometheus.Labels{"reason": "no_maxmemory"}, registry), "kvrelay_store_saves_paused",
		"1 while blocks are not saved, because Redis has no maxmemory and has reached its share of the host's memory.", engines.store.areSavesPaused)
	return engines, nil
}

// addModel loads the weights of a model and of its draft model. settings must be validated.
func (e *localEngines) addModel(ctx context.Context, settings *localModelSettings, log zerolog.Logger) (*localModel, error) {
	target, draft, err := settings.loadMetadata(ctx, getDownloadOptions(log))
	if err != nil {
		return nil, err
	}
	runner, err := e.runtime.loadWeights(ctx, settings.Model, target.Directory, kernel.Quantization(settings.Quantize), log)
	if err != nil {
		return nil, err
	}
	tokenizer := target.Processor.Tokenizer
	model := &localModel{
		metadata: target, executor: runner, poolRequest: poolRequest{limits: settings.toLimits(), spec: target.GetSpec()},
		cfg: native.Config{
			Store: e.store.Store, SyncLoad: settings.KVLoad == "sync", IsSpeculative: settings.Speculation == "auto",
			Tokenizer: tokenizer.Digest(), Vocabulary: grammar.NewVocabulary(tokenizer), Contention: &e.contention,
		},
	}
	if draft != nil {
		if model.cfg.Draft, err = e.runtime.loadWeights(ctx, settings.DraftModel, draft.Directory, draftQuantization, log); err != nil {
			return nil, fmt.Errorf("--draft-model: %w", err)
		}
		model.poolRequest.draftSpec = draft.GetSpec()
	}
	e.models = append(e.models, model)
	return model, nil
}

// configureModels divides the memory and the compute time. Call it after the last
// [localEngines.addModel] and before the first [localEngines.startEngine].
func (e *localEngines) configureModels() {
	var requests []poolRequest
	for _, model := range e.models {
		requests = append(requests, model.poolRequest)
	}
	for i, limits := range sizePagePools(requests, computePoolBudget(e.runtime.countWeightBytes()+e.store.capacityInBytes)) {
		model := e.models[i]
		if model.cfg.Limits = limits; len(e.models) > 1 {
			share := e.timeScheduler.AddShare()
			if model.executor = share.WrapExecutor(model.executor); model.cfg.Draft != nil {
				model.cfg.Draft = share.WrapExecutor(model.cfg.Draft)
			}
		}
	}
}

func (e *localEngines) startEngine(model *localModel, registry prometheus.Registerer, log zerolog.Logger) (*native.Engine, error) {
	cfg := model.cfg
	cfg.Log, cfg.Metrics = log, registry
	nativeEngine, err := native.New(model.executor, cfg)
	if err == nil {
		e.engines, e.poolBytes = append(e.engines, nativeEngine), e.poolBytes+model.poolRequest.countPoolBytes(cfg.Limits)
	}
	return nativeEngine, err
}

// countMappedBytes returns the size of the weights and of the started engines' page pools.
func (e *localEngines) countMappedBytes() int { return e.runtime.countWeightBytes() + e.poolBytes }

func (e *localEngines) getStoreState() engine.StoreState {
	if e.store.isUp() {
		return engine.StoreUp
	}
	return engine.StoreDown
}

func (e *localEngines) Close() {
	for _, nativeEngine := range e.engines {
		nativeEngine.Close()
	}
	e.runtime.Close()
	_ = e.store.Close()
}
