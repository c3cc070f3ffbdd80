package gateway

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/internal/hub"
	"kvrelay/internal/telemetry"
)

// driverConstructors maps each value of --engine to its driver. It is the only
// code that selects a backend: a new one needs a backend_NAME.go file and a line here.
var driverConstructors = map[string]func(RemoteModelConfig) (backendDriver, error){
	"native": newNativeDriver,
	"openai": newOpenAIDriver,
	"vllm":   newVLLMDriver,
}

// A backendDriver connects one model to one kind of remote worker. Its constructor
// validates the model's settings, and rejects those of other backends.
type backendDriver interface {
	// loadMetadata downloads and reads the files of the model that this backend needs on the gateway.
	loadMetadata(context.Context, driverEnvironment) (*ModelMetadata, error)
	// needsModelFiles reports whether loadMetadata may read the files of the model.
	needsModelFiles() bool
	// formatPoolSettings encodes the model's settings that newPoolConfig depends on, for [poolKey].
	formatPoolSettings() string
	// newPoolConfig returns how a pool connects to its workers and validates them.
	newPoolConfig(driverEnvironment, *ModelMetadata) pool.Config
	// newBackend returns the backend that relays requests to the pool in the relay configuration.
	newBackend(driverEnvironment, *ModelMetadata, relay.Config) engine.Backend
}

// ListBackends returns the sorted names of the backends.
func ListBackends() []string { return slices.Sorted(maps.Keys(driverConstructors)) }

func newBackendDriver(cfg RemoteModelConfig) (backendDriver, error) {
	newDriver, ok := driverConstructors[cfg.Backend]
	if !ok {
		return nil, fmt.Errorf("--engine is %q, expected one of %q", cfg.Backend, ListBackends())
	}
	return newDriver(cfg)
}

// A driverEnvironment holds what the drivers of all models share.
type driverEnvironment struct {
	workerSecret     string
	workerTLS        *tls.Config
	downloadProgress io.Writer
	isOffline        bool // loadMetadata contacts neither the hub nor a worker
	log              zerolog.Logger
	// getCacheCounters registers the counters on its first call. Native workers export their own, so their driver does not call it.
	getCacheCounters func() *telemetry.CacheCounters
}

func (e driverEnvironment) getHubOptions() hub.Options {
	return hub.Options{Log: e.log, Progress: e.downloadProgress, NoWeights: true, IsOffline: e.isOffline}
}

func newDriverEnvironment(cfg Config) driverEnvironment {
	return driverEnvironment{
		workerSecret: cfg.WorkerSecret, workerTLS: cfg.WorkerTLS, downloadProgress: cfg.DownloadProgress, log: cfg.Log,
		getCacheCounters: sync.OnceValue(func() *telemetry.CacheCounters {
			registry := prometheus.NewRegistry()
			cfg.Registry.MustRegister(uncheckedCollector{registry})
			return telemetry.NewCacheCounters(registry)
		}),
	}
}

// An uncheckedCollector may export a metric that is already registered with other
// label names, as the cache counters of a process with local engines are.
type uncheckedCollector struct{ prometheus.Collector }

func (uncheckedCollector) Describe(chan<- *prometheus.Desc) {}
