// Package api routes the gateway's HTTP requests.
//
// Each wire protocol is a subpackage that decodes requests for one
// [inference.Service] and encodes its output; package httpio has the
// plumbing that they share. A new protocol is a package and its routes in routes.go.
package api

import (
	"cmp"
	"net/http"
	"sync/atomic"
	"time"

	"kvrelay/api/httpio"
	"kvrelay/api/openai"
	"kvrelay/internal/background"
	"kvrelay/internal/inference"
	"kvrelay/internal/quota"
	"kvrelay/internal/responsestore"
	"kvrelay/internal/telemetry"

	"github.com/go-chi/chi/v5"
	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel/trace"
)

// Config holds the settings of a [Server], except its models.
type Config struct {
	// Keys are accepted Bearer tokens. Each is a separate tenant with these Limits. If there
	// is no key here or in Tenants, every caller is accepted as one tenant with these Limits.
	Keys    []string
	Limits  quota.Limits
	Tenants []httpio.Tenant
	// Limiter enforces the tenants' limits. If it is nil, the server uses a local one.
	Limiter *quota.Limiter
	// IsLoopback means that the listener has a loopback address. With no keys,
	// requests must then name a loopback host, which prevents DNS rebinding.
	IsLoopback bool
	// AllowedOrigins are the web origins that may call the API; "*" allows all.
	AllowedOrigins []string
	// Log receives one line for each request, with no prompt and no key.
	Log zerolog.Logger
	// Metrics and Tracer, if not nil, record each generation request.
	Metrics *telemetry.Metrics
	Tracer  trace.Tracer
	// Now is the clock of chat templates and of "created". The default is [time.Now].
	Now func() time.Time
	// MemoryLimitBytes is [inference.Config.MemoryLimitBytes].
	MemoryLimitBytes int
	// Responses stores the responses of /v1/responses. nil disables storage.
	Responses *responsestore.Store
	// CanServe, if not nil, reports whether any model has a worker. /ready fails while it is false.
	CanServe func() bool
}

// A Server is the API's [http.Handler]. It sets the deadlines for reading a body and for
// each write; the [http.Server] must set those for headers and idle connections.
// Its methods are safe for concurrent use.
type Server struct {
	service    *inference.Service
	access     *httpio.AccessPolicy
	recorder   *httpio.Recorder
	router     *chi.Mux
	dispatcher *httpio.Dispatcher
	background *background.Manager // nil if responses are not stored
	canServe   func() bool
	isDraining atomic.Bool
}

// New returns a Server that serves /health immediately, and responds to
// every other route with 503 until [Server.SetModels] is called. If cfg.Responses is set, the caller must close it.
func New(cfg Config) *Server {
	metrics := cmp.Or(cfg.Metrics, telemetry.NewMetrics(nil))
	s := &Server{
		service:  inference.NewService(inference.Config{Limiter: cfg.Limiter, Metrics: metrics, Now: cfg.Now, MemoryLimitBytes: cfg.MemoryLimitBytes}),
		access:   httpio.NewAccessPolicy(cfg.AllowedOrigins, cfg.IsLoopback),
		recorder: &httpio.Recorder{Log: cfg.Log, Metrics: metrics, Tracer: cfg.Tracer},
		canServe: cfg.CanServe,
	}
	s.SetKeys(cfg.Keys, cfg.Limits, cfg.Tenants)
	if cfg.Responses != nil {
		s.background = background.New(background.Config{
			Service: s.service, Protocol: openai.BackgroundProtocol{}, Archive: openai.BackgroundArchive{Store: cfg.Responses},
			Redis: cfg.Responses.Config().Redis, FindCaller: s.access.FindCaller, Log: cfg.Log, MetricsFactory: metrics.Factory(),
		})
	}
	s.router = s.newRouter(cfg.Responses)
	s.dispatcher = &httpio.Dispatcher{Router: s.router, DefaultErrorEncoder: openai.ErrorEncoder{}, Recorder: s.recorder}
	return s
}

// SetModels replaces the served models. Requests in progress keep their model.
func (s *Server) SetModels(models ...inference.Model) { s.service.SetModels(models...) }

// SetObserver makes observer receive every POST request. It must be called before the server is in use.
func (s *Server) SetObserver(observer httpio.Observer) { s.recorder.Observer = observer }

// SetMemoryLimit replaces the MemoryLimitBytes of [Config].
func (s *Server) SetMemoryLimit(limitBytes int) { s.service.SetMemoryLimit(limitBytes) }

// SetKeys replaces the Keys, Limits and Tenants of [Config]. Requests in progress are not affected.
func (s *Server) SetKeys(keys []string, limits quota.Limits, tenants []httpio.Tenant) {
	for _, tenant := range tenants {
		s.recorder.Metrics.GetTenantMetrics(tenant.Name) // rate() misses the increment that creates a series.
	}
	s.access.SetKeys(keys, limits, tenants)
}

// HasKeys reports whether requests need a key.
func (s *Server) HasKeys() bool { return s.access.HasKeys() }

// HasMultipleTenants reports whether the keys belong to more than one tenant.
func (s *Server) HasMultipleTenants() bool { return s.access.HasMultipleTenants() }

// Drain makes /ready fail permanently, and hands background responses over. Requests are still served.
func (s *Server) Drain() {
	if s.isDraining.Store(true); s.background != nil {
		s.background.Drain()
	}
}

// Wait blocks until the background responses that [Server.Drain] could not hand over have ended.
func (s *Server) Wait() {
	if s.background != nil {
		s.background.Wait()
	}
}

// Close stops the background responses, which other gateways then continue.
func (s *Server) Close() {
	if s.background != nil {
		s.background.Close()
	}
}

// Abort drains, and fails all current and future generations with a 503 or an
// error event. It does not wait for them.
func (s *Server) Abort() {
	if s.Drain(); s.background != nil {
		s.background.Abort()
	}
	s.service.Abort()
}

// ServeHTTP handles and logs one request. Errors have OpenAI's format unless the route selects another.
func (s *Server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.dispatcher.ServeHTTP(w, r)
}
