package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"

	"github.com/alecthomas/kong"
	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/remote"
	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/httpserver"
)

type workerCmd struct {
	Role config.Keyword `name:"role" enum:"prefill,decode,both" default:"both" help:"What gateways use it for: prefill, decode or both. The first two need a Redis --store."`
	localEngineFlags
	Listen       string            `name:"listen" default:"127.0.0.1:9000" help:"Address for gateways, probes and /metrics."`
	WorkerSecret config.Credential `name:"worker-secret" placeholder:"KEY" help:"Key that gateways, and readers of /metrics, must send as a Bearer token."`
	noAuthFlags
	serverFlags
}

func (c *workerCmd) validateCommand(scope config.Scope, log zerolog.Logger) ([]modelPlan, error) {
	if isMemoryStore(c.Store) && c.Role != "both" {
		return nil, scope.AnnotateError(fmt.Errorf("--role %s transfers blocks through a store that the other workers share; give --store redis://HOST:PORT", c.Role))
	}
	// The gateway applies the model's sampling defaults, so a worker does not read them.
	plan := modelPlan{cfg: gateway.ModelConfig{ModelSource: c.toModelSource(), UsesOpenAIDefaults: true}, scope: scope, local: &c.localModelSettings}
	return []modelPlan{plan}, scope.AnnotateError(cmp.Or(
		c.validateSettings(), c.toHTTPConfig(log).Validate(), httpserver.ValidateAddress("--listen", c.Listen, c.getExposurePolicy()), c.validateStore(), c.validateRuntime(),
	))
}

// Run listens first, so that probes are answered while the weights load.
func (c *workerCmd) Run(ctx context.Context, command *kong.Context, root *cli, log zerolog.Logger, registry *prometheus.Registry) error {
	plans, err := c.validateCommand(root.scope, log)
	if err != nil {
		return err
	}
	httpConfig := c.toHTTPConfig(log)
	httpConfig.Registry = registry
	group, err := httpserver.NewGroup(httpConfig)
	if err != nil {
		return err
	}
	defer group.Close()
	listener, err := httpserver.Listen("--listen", c.Listen, c.getExposurePolicy())
	if err != nil {
		return err
	}
	server := remote.NewServer(log)
	group.Serve(listener, newWorkerHandler(server, registry, httpserver.NewBearerAuth("--worker-secret", string(c.WorkerSecret))))

	engines, err := c.openLocalEngines(ctx, registry, log)
	if err != nil {
		return err
	}
	defer engines.Close()
	registerStoreUpGauge(registry, engines.store.isUp)
	model, err := engines.addModel(ctx, &c.localModelSettings, log)
	if err != nil {
		return plans[0].annotateError(err)
	}
	engines.configureModels()
	nativeEngine, err := engines.startEngine(model, registry, log)
	if err != nil {
		return err
	}
	getStoreState := engines.getStoreState
	if isMemoryStore(c.Store) {
		getStoreState = func() engine.StoreState { return engine.StorePrivate }
	}
	server.SetEngine(nativeEngine, getStoreState)
	log.Info().Str("role", string(c.Role)).Str("url", listener.URL).Stringer("store", engines.store).Int("context", model.cfg.ContextLen).Msg("the worker is ready")
	reload := newReloadFunc(command, log, nil, func(*cli) error { return nil }) // A worker reloads only its certificate.
	return group.Run(ctx, httpserver.Service{Reload: reload, Drain: server.Drain, Abort: server.Abort, Wait: server.Wait})
}

func (c *workerCmd) getExposurePolicy() httpserver.ExposurePolicy {
	return httpserver.ExposurePolicy{ListenerName: "worker", KeyFlagName: "--worker-secret", HasKey: c.WorkerSecret != "", NoAuth: c.NoAuth}
}

func newWorkerHandler(server *remote.Server, metrics prometheus.Gatherer, auth *httpserver.BearerAuth) http.Handler {
	router := chi.NewRouter()
	router.Use(middleware.StripSlashes, middleware.GetHead)
	router.Get("/health", newProbeHandler(func() bool { return true }))
	router.Get("/ready", newProbeHandler(server.IsReady))
	protectedRoutes := router.With(auth.RequireKey)
	protectedRoutes.Get("/metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}).ServeHTTP)
	protectedRoutes.Mount(httpserver.ProfilePath, httpserver.NewProfileHandler())
	protectedRoutes.Get(remote.Path, server.ServeHTTP)
	return router
}

func newProbeHandler(isPassing func() bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		status := "ok"
		w.Header().Set("Content-Type", "application/json")
		if !isPassing() {
			status = "loading or draining"
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		fmt.Fprintf(w, "{\"status\":%q}\n", status)
	}
}
