package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/httpserver"
	"kvrelay/internal/redisclient"
)

// apiServerFlags configure the [gateway.Server] of serve and gateway.
type apiServerFlags struct {
	modelListFlags
	WorkerSecret config.Credential `name:"worker-secret" placeholder:"KEY" help:"Key to send to native and vLLM workers as a Bearer token. For vLLM, its --api-key."`
	WorkerCA     string            `name:"worker-ca" placeholder:"FILE" type:"path" help:"PEM certificates to trust for https workers, in place of the system's."`
	apiFlags
}

func (f *apiServerFlags) buildServerConfig(log zerolog.Logger, registry *prometheus.Registry) (cfg gateway.Config, err error) {
	cfg = f.toGatewayConfig(log, registry)
	cfg.WorkerSecret = string(f.WorkerSecret)
	if cfg.WorkerTLS, err = httpserver.LoadCAConfig(f.WorkerCA); err != nil {
		return cfg, fmt.Errorf("--worker-ca: %w", err)
	}
	return cfg, nil
}

// validateServer returns the errors of openServer that need no listener and no connection.
func (f *apiServerFlags) validateServer(defaultResponseStore redisclient.Options) error {
	cfg, err := f.buildServerConfig(zerolog.Nop(), nil)
	return cmp.Or(err, cfg.Validate(), f.validateResponseStore(defaultResponseStore))
}

// validateStoreOptions checks "memory", or a Redis URL and its credential files, without a connection.
func validateStoreOptions(options redisclient.Options) error {
	if isMemoryStore(options.URL) {
		return nil
	}
	return cmp.Or(validateStoreScheme(options.URL), options.Validate())
}

// An apiServer is a [gateway.Server] with its response store.
type apiServer struct {
	*gateway.Server
	responseHeapBytes  int
	closeResponseStore func()
}

// openServer starts the listeners. defaultResponseStore applies without --response-store. The caller must close the server.
func (f *apiServerFlags) openServer(ctx context.Context, defaultResponseStore redisclient.Options, log zerolog.Logger, registry *prometheus.Registry) (*apiServer, error) {
	cfg, err := f.buildServerConfig(log, registry)
	if err != nil {
		return nil, err
	}
	closeResponseStore, err := f.openResponseStore(ctx, &cfg, defaultResponseStore)
	if err != nil {
		return nil, err
	}
	server, err := gateway.Open(cfg)
	if err != nil {
		closeResponseStore()
		return nil, err
	}
	return &apiServer{server, cfg.Responses.CountHeapBytes(), closeResponseStore}, nil
}

func (s *apiServer) Close() {
	s.Server.Close()
	s.closeResponseStore()
}
