package gateway

import (
	"cmp"
	"context"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

// A poolKey holds the settings that are fixed when a pool is created. A reload
// that changes one of them replaces the pool.
type poolKey struct {
	backend         string
	tokenizerDigest string
	driverSettings  string
}

func newPoolKey(model Model, metadata *ModelMetadata) poolKey {
	key := poolKey{backend: model.cfg.Backend, driverSettings: model.driver.formatPoolSettings()}
	if metadata.Processor != nil {
		key.tokenizerDigest = metadata.Processor.Tokenizer.Digest()
	}
	return key
}

// A ModelError is an error of [Server.SetModels] about the model at Index.
type ModelError struct {
	Index int
	error
}

func (e *ModelError) Unwrap() error { return e.error }

// SetModels replaces the served models, or changes nothing if one fails to
// load. A model whose primary name and [poolKey] are unchanged keeps its pool,
// with its connections and the health state of its workers.
func (s *Server) SetModels(ctx context.Context, models []Model) error {
	names, metadataByIndex := NameSet{}, make([]*ModelMetadata, len(models))
	for i, model := range models {
		err := names.AddModel(model.cfg.ModelConfig)
		if err == nil && !model.isLocal() {
			metadataByIndex[i], err = model.loadMetadata(ctx, s.driverEnvironment)
		}
		if err != nil {
			return &ModelError{i, err}
		}
	}
	servedModels := make([]*servedModel, len(models))
	for i, model := range models {
		if model.isLocal() {
			servedModels[i] = s.connectLocalModel(model)
		} else {
			servedModels[i] = s.connectRemoteModel(model, metadataByIndex[i])
		}
	}
	s.models.setModels(servedModels...)
	return nil
}

// CheckFiles loads a remote model's files as [Server.SetModels] does, but contacts neither the
// hub nor a worker. It returns [hub.ErrUnreachable] if they are not downloaded.
func (m Model) CheckFiles(ctx context.Context) error {
	_, err := m.loadMetadata(ctx, driverEnvironment{isOffline: true})
	return err
}

func (m Model) loadMetadata(ctx context.Context, env driverEnvironment) (*ModelMetadata, error) {
	metadata, err := m.driver.loadMetadata(ctx, env)
	if err != nil {
		return nil, err
	}
	return metadata, metadata.loadSamplingDefaults(m.cfg.ModelConfig, env.log)
}

func (s *Server) connectRemoteModel(model Model, metadata *ModelMetadata) *servedModel {
	env, key := s.driverEnvironment, newPoolKey(model, metadata)
	workerPool := s.models.findPool(model.cfg.GetName(), key)
	if workerPool == nil {
		workerPool = s.models.newPool(model.cfg.GetName(), model.driver.newPoolConfig(env, metadata))
	}
	workerPool.SetTargets(model.targets)
	served := s.models.newModel(model.cfg.ModelConfig, metadata, workerPool, func(cfg relay.Config) engine.Backend {
		return model.driver.newBackend(env, metadata, cfg)
	})
	served.poolKey = key
	served.maxContextLen = min(served.maxContextLen, cmp.Or(model.cfg.MaxModelLen, served.maxContextLen))
	return served
}

func (s *Server) connectLocalModel(model Model) *servedModel {
	workerPool := s.models.findPool(model.cfg.GetName(), poolKey{})
	if workerPool == nil {
		workerPool = s.models.newPool(model.cfg.GetName(), pool.Config{})
		workerPool.AddWorker(engine.Prefill, model.engines.Prefill)
		workerPool.AddWorker(engine.Decode, model.engines.Decode)
	}
	return s.models.newModel(model.cfg.ModelConfig, model.engines.Metadata, workerPool, relay.NewNativeBackend)
}
