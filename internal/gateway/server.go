// Package gateway is the control plane of the serve and gateway commands. It owns
// the API and admin listeners, the served models with their worker pools and
// queues, and the selection of each model's backend.
package gateway

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/api"
	"kvrelay/api/httpio"
	"kvrelay/engine/queue"
	"kvrelay/internal/httpserver"
	"kvrelay/internal/quota"
	"kvrelay/internal/responsestore"
	"kvrelay/internal/telemetry"
	"kvrelay/internal/telemetry/otlp"
)

// Config configures a [Server].
type Config struct {
	APIAddress, AdminAddress string
	HTTP                     httpserver.Config
	Access                   AccessConfig
	AllowedOrigins           []string
	OTLPEndpoint             string

	// Responses stores the responses of /v1/responses. nil disables storage.
	Responses *responsestore.Store
	// MemoryLimitBytes is the memory that the gateway may use, or 0 if that is unknown.
	MemoryLimitBytes int
	// MaxQueueSize limits each model's queue. A zero field selects the queue's default.
	MaxQueueSize queue.Size
	StallTimeout time.Duration

	// WorkerSecret and WorkerTLS apply to the connections to remote workers.
	WorkerSecret string
	WorkerTLS    *tls.Config
	// DownloadProgress, if not nil, receives the progress bars of model downloads.
	DownloadProgress io.Writer

	// Registry receives the server's metrics, and is served at /metrics.
	Registry *prometheus.Registry
	Log      zerolog.Logger
}

// Validate returns the errors of [Open] that need no listener.
func (c *Config) Validate() error {
	if c.StallTimeout < time.Second {
		return fmt.Errorf("--stall-timeout is %v: give 1s or more", c.StallTimeout)
	}
	for _, origin := range c.AllowedOrigins {
		if origin != "*" && !strings.Contains(origin, "://") {
			return fmt.Errorf("--allowed-origin %q: start it with http:// or https://, as in an Origin header", origin)
		}
	}
	err := cmp.Or(
		c.HTTP.Validate(), otlp.ValidateSettings(c.OTLPEndpoint),
		httpserver.ValidateAddress("--listen", c.APIAddress, c.Access.GetAPIPolicy()),
		httpserver.ValidateAddress("--admin-listen", c.AdminAddress, c.Access.GetAdminPolicy()),
	)
	if err == nil && httpserver.AreConflicting(c.APIAddress, c.AdminAddress) {
		return fmt.Errorf("--listen %q and --admin-listen %q have the same port; change one", c.APIAddress, c.AdminAddress)
	}
	return err
}

// A Server serves the API and the admin endpoints for a set of models.
type Server struct {
	group                      *httpserver.Group
	apiListener, adminListener *httpserver.Listener
	api                        *api.Server
	hasAPIKey                  bool
	tenants                    []httpio.Tenant
	adminAuth                  *httpserver.BearerAuth
	limiter                    quota.Limiter
	models                     *modelManager
	driverEnvironment          driverEnvironment
	stopTracing                func()
	responses                  *responsestore.Store
}

// Open starts both listeners with no models, so that a bind error is reported
// before a long download and probes are answered during it. The caller must close the server.
func Open(cfg Config) (*Server, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	cfg.HTTP.MemoryLimitBytes, cfg.HTTP.Registry = cfg.MemoryLimitBytes, cfg.Registry
	group, err := httpserver.NewGroup(cfg.HTTP)
	if err != nil {
		return nil, err
	}
	server := &Server{
		group: group, hasAPIKey: cfg.Access.HasAPIKey(), tenants: cfg.Access.Tenants,
		adminAuth:         httpserver.NewBearerAuth("--admin-key", cfg.Access.AdminKey),
		driverEnvironment: newDriverEnvironment(cfg), responses: cfg.Responses,
	}
	server.divideResponseStore(cfg.Access)
	if server.apiListener, err = httpserver.Listen("--listen", cfg.APIAddress, cfg.Access.GetAPIPolicy()); err != nil {
		group.Close()
		return nil, err
	}
	if server.adminListener, err = httpserver.Listen("--admin-listen", cfg.AdminAddress, cfg.Access.GetAdminPolicy()); err != nil {
		group.Close()
		return nil, errors.Join(err, server.apiListener.Close())
	}
	tracer, stopTracing, err := otlp.Start(cfg.OTLPEndpoint, cfg.Log)
	if err != nil {
		group.Close()
		return nil, errors.Join(err, server.apiListener.Close(), server.adminListener.Close())
	}
	server.stopTracing = stopTracing

	server.api = api.New(api.Config{
		Keys: cfg.Access.APIKeys, Limits: cfg.Access.Limits, Tenants: cfg.Access.Tenants, Limiter: &server.limiter,
		IsLoopback: server.apiListener.IsLoopback, AllowedOrigins: cfg.AllowedOrigins, CanServe: func() bool { return server.models.canServe() },
		Responses: cfg.Responses, Log: cfg.Log, Metrics: telemetry.NewMetrics(cfg.Registry), Tracer: tracer, MemoryLimitBytes: cfg.MemoryLimitBytes,
	})
	server.models = newModelManager(modelManagerConfig{
		queue:        queue.Config{MaxSize: cfg.MaxQueueSize, HasMultipleTenants: server.api.HasMultipleTenants},
		stallTimeout: cfg.StallTimeout, publishModels: server.api.SetModels, registry: cfg.Registry, log: cfg.Log,
	})
	server.api.SetObserver(server.models.recorder)
	group.Serve(server.apiListener, server.api)
	group.Serve(server.adminListener, server.newAdminHandler(cfg.Registry, server.api))
	return server, nil
}

// Close closes the listeners and the worker pools, and exports the remaining spans.
func (s *Server) Close() {
	s.group.Close()
	s.api.Close()
	s.models.Close()
	s.stopTracing()
}

// Limiter returns the limiter that enforces the tenants' limits.
func (s *Server) Limiter() *quota.Limiter { return &s.limiter }

// SetMemoryLimit replaces [Config.MemoryLimitBytes] for the memory budget of requests.
func (s *Server) SetMemoryLimit(limitBytes int) { s.api.SetMemoryLimit(limitBytes) }

// IsStoreUp reports whether no healthy worker reports its store as down.
func (s *Server) IsStoreUp() bool { return s.models.isStoreUp() }

// Run serves until ctx is cancelled, and then drains. It calls reload on SIGHUP.
func (s *Server) Run(ctx context.Context, reload func() error) error {
	s.warnAboutUnknownModels()
	return s.group.Run(ctx, httpserver.Service{Reload: reload, Drain: s.api.Drain, Abort: s.api.Abort, Wait: s.api.Wait})
}

// Reload applies access and replaces the served models.
// After an error nothing has changed. Call it only from the reload function of [Server.Run].
func (s *Server) Reload(ctx context.Context, access AccessConfig, models []Model) error {
	if err := s.validateAccessChange(access); err != nil {
		return err
	}
	if err := s.SetModels(ctx, models); err != nil {
		return err
	}
	s.api.SetKeys(access.APIKeys, access.Limits, access.Tenants)
	s.divideResponseStore(access)
	s.adminAuth.SetKey(access.AdminKey)
	s.hasAPIKey, s.tenants = access.HasAPIKey(), access.Tenants
	s.warnAboutUnknownModels()
	return nil
}

func (s *Server) divideResponseStore(access AccessConfig) {
	if s.responses != nil {
		s.responses.SetTenantCount(len(access.APIKeys) + len(access.Tenants))
	}
}
