// Package doctor checks a running deployment, and reports what to change.
//
// It connects to Redis and to the workers with the gateway's own clients, so their start-up checks
// apply. It then hands fresh prompts off between the workers, and compares the measured rate at which
// they produce KV blocks with the store's measured bandwidth.
package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/kvstore/redis"
)

// Config describes a deployment.
type Config struct {
	Gateway GatewayConfig
	Stores  []StoreConfig
	Models  []ModelConfig
	// Timeout limits each step: loading a model's files, connecting to its workers, and one hand-off.
	Timeout time.Duration
}

// A StoreConfig describes one Redis deployment. At most one holds blocks.
type StoreConfig struct {
	FlagName string // the flag that has its URL
	// Open returns the store, which may be down. Its error contains no credential.
	Open                        func(context.Context) (*redis.Store, error)
	HoldsBlocks, HoldsResponses bool
}

// A ModelConfig describes one model with remote workers.
type ModelConfig struct {
	Name    string
	Targets []pool.Target
	// LoadDriver loads the model's files. The driver's workers write their warnings to log.
	LoadDriver func(ctx context.Context, log zerolog.Logger) (Driver, error)
}

// A Driver connects to the workers of one model, as a gateway does.
type Driver struct {
	PoolConfig pool.Config
	NewBackend func(relay.Config) engine.Backend
	// GetKVBytesPerToken returns the size of a token's KV cache on a connected worker, or 0 if it is unknown.
	GetKVBytesPerToken func(pool.Worker) int
	// HasNativeKeys means that each block is one value, whose key derives only from the request and the worker's namespace.
	HasNativeKeys bool
	// UsesNIXL means that hand-offs bypass the store.
	UsesNIXL bool
	// SharedStoreFix is the change that gives a worker a shared store.
	SharedStoreFix string
}

// Run performs all checks. It returns early, with an incomplete report, if ctx is cancelled.
func Run(ctx context.Context, cfg Config) Report {
	gatewayFindings, gatewayWorkers := checkGateway(ctx, cfg.Gateway)
	var storeFindings, modelFindings []Finding
	var blockStore *storeChecker
	for _, storeConfig := range cfg.Stores {
		checker, findings := connectStore(ctx, storeConfig)
		storeFindings = append(storeFindings, findings...)
		if checker == nil {
			continue
		}
		defer checker.store.Close()
		if storeConfig.HoldsBlocks {
			blockStore = checker
		}
	}
	hasBlockStore := slices.ContainsFunc(cfg.Stores, func(store StoreConfig) bool { return store.HoldsBlocks })
	if !hasBlockStore {
		storeFindings = append(storeFindings, Finding{Check: checkRedisConnection}.withResult(StatusSkipped,
			"--store is memory", "if the workers use Redis, give its URL as --store"))
	}

	demands := make([]kvDemand, len(cfg.Models))
	findingsByModel := make([][]Finding, len(cfg.Models))
	for i, model := range cfg.Models {
		findingsByModel[i], demands[i] = checkModel(ctx, model, cfg.Timeout, blockStore, gatewayWorkers)
	}
	// The probe runs last, because deleting the hand-offs' blocks may have freed memory for it.
	if blockStore != nil {
		storeFindings = append(storeFindings, blockStore.checkTransfers(ctx)...)
	}
	for i, model := range cfg.Models {
		if blockStore != nil && demands[i].bytesPerToken > 0 {
			findingsByModel[i] = append(findingsByModel[i], blockStore.compareWithDemand(demands[i])...)
		}
		for _, finding := range findingsByModel[i] {
			finding.Model = model.Name
			modelFindings = append(modelFindings, finding)
		}
	}
	if len(cfg.Models) == 0 {
		modelFindings = append(modelFindings, Finding{Check: checkWorker}.withResult(StatusSkipped,
			"the settings name no remote worker", "for a gateway, give its --config, or its --prefill, --decode and --worker"))
	}
	return slices.Concat(gatewayFindings, storeFindings, modelFindings)
}

// The names of the checks.
const (
	checkGatewayReady    = "gateway"
	checkGatewayView     = "gateway-view"
	checkRedisConnection = "redis"
	checkRedisLimit      = "redis-maxmemory"
	checkRedisPolicy     = "redis-policy"
	checkRedisWrites     = "redis-writes"
	checkRedisBandwidth  = "redis-bandwidth"
	checkModelFiles      = "model-files"
	checkWorker          = "worker"
	checkWorkerSettings  = "worker-settings"
	checkWorkerStore     = "worker-store"
	checkRoles           = "roles"
	checkFingerprint     = "fingerprint"
	checkNamespace       = "namespace"
	checkContextLength   = "context-length"
	checkHandOff         = "hand-off"
	checkKVCapacity      = "kv-capacity"
	checkKVRate          = "kv-rate"
)
