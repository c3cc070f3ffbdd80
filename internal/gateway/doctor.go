package gateway

import (
	"context"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/internal/doctor"
	"kvrelay/kvstore"
)

// ToDoctorConfig lets package doctor connect to the workers of m, a remote model, as a [Server] with cfg would.
// Each call registers metrics in cfg.Registry, so each needs its own.
func (m Model) ToDoctorConfig(cfg Config) doctor.ModelConfig {
	return doctor.ModelConfig{Name: m.cfg.GetName(), Targets: m.targets, LoadDriver: func(ctx context.Context, log zerolog.Logger) (doctor.Driver, error) {
		cfg.Log = log
		env := newDriverEnvironment(cfg)
		metadata, err := m.loadMetadata(ctx, env)
		if err != nil {
			return doctor.Driver{}, err
		}
		driver := doctor.Driver{
			PoolConfig: m.driver.newPoolConfig(env, metadata),
			NewBackend: func(relayConfig relay.Config) engine.Backend { return m.driver.newBackend(env, metadata, relayConfig) },
		}
		if _, driver.HasNativeKeys = m.driver.(nativeDriver); driver.HasNativeKeys {
			driver.GetKVBytesPerToken = func(pool.Worker) int { return paged.GetBlockShape(metadata.spec, 1).Size() - kvstore.HeaderSize }
			driver.SharedStoreFix = "start the worker with --store redis://HOST:PORT"
			return driver, nil
		}
		driver.GetKVBytesPerToken = func(worker pool.Worker) int { return worker.(*httpworker.Worker).GetKVBytesPerToken() }
		driver.UsesNIXL = m.cfg.VLLM.HandOff == "nixl"
		driver.SharedStoreFix = `install kvrelay-vllm, set KVRELAY_STORE, and start vLLM with --kv-transfer-config '{"kv_connector": "KVRelayConnector", ` +
			`"kv_connector_module_path": "kvrelay_vllm.connector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}'`
		return driver, nil
	}}
}
