package gateway

import (
	"net/http"
	"net/netip"

	"github.com/go-chi/chi/v5"
	"github.com/go-chi/chi/v5/middleware"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/internal/httpserver"
	"kvrelay/web"
)

// newAdminHandler serves /metrics, /workers, pprof and the dashboard, whose playground calls apiHandler.
func (s *Server) newAdminHandler(metrics prometheus.Gatherer, apiHandler http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/metrics", s.adminAuth.RequireKey(promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})))
	mux.Handle(httpserver.ProfilePath+"/", s.adminAuth.RequireKey(httpserver.NewProfileHandler()))
	workersHandler := s.adminAuth.RequireKey(s.newWorkersHandler())
	mux.Handle("/workers", workersHandler)
	mux.Handle("/workers/", workersHandler)
	mux.Handle("/", web.NewHandler(web.Config{
		Recorder: s.models.recorder, Models: s.models.listDashboardModels, Authenticate: s.adminAuth.RequireKey, MayShowTenants: s.mayShowTenants,
		API: s.newPlaygroundHandler(apiHandler),
	}))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestID, _ := httpio.AssignRequestID(w, r)
		if httpio.CheckSource(r, s.adminListener.IsLoopback && !s.adminAuth.HasKey()) != nil {
			http.Error(w, "The admin listener accepts only same-origin requests, and with no --admin-key only a Host of localhost. "+
				"A proxy in front of it must forward the Host header.", http.StatusForbidden)
			return
		}
		mux.ServeHTTP(w, r.WithContext(engine.WithRequestID(r.Context(), requestID)))
	})
}

// newWorkersHandler changes state only for PUT and DELETE. A browser sends those
// to another origin only after a CORS preflight, which the admin listener never grants.
func (s *Server) newWorkersHandler() http.Handler {
	admin := &workerAdmin{models: s.models, log: s.models.cfg.log}
	router := chi.NewRouter()
	router.Use(middleware.StripSlashes, middleware.GetHead)
	router.Get("/workers", admin.handleList)
	drainRouter := router.With(s.requireKeyOrLoopback)
	drainRouter.Put("/workers/{worker}/drain", admin.handleDrain)
	drainRouter.Delete("/workers/{worker}/drain", admin.handleDrain)
	return router
}

// requireKeyOrLoopback protects a listener that --no-auth opens to scrapers. Without a key, a request must
// come from loopback and name a loopback host; a web page could otherwise use DNS rebinding.
func (s *Server) requireKeyOrLoopback(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		client, _ := netip.ParseAddrPort(r.RemoteAddr)
		if !s.adminAuth.HasKey() && (!client.Addr().IsLoopback() || httpio.CheckSource(r, true) != nil) {
			newAdminError(http.StatusForbidden, "admin_key_required",
				"This gateway has no --admin-key, so it accepts this request only from a loopback address, with a Host of localhost.").write(w)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// newPlaygroundHandler prevents access to a keyless loopback API through a
// non-loopback admin listener. That API accepts only a Host of localhost, which a
// remote caller could forge, so the handler replaces the Host header.
func (s *Server) newPlaygroundHandler(apiHandler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !s.adminListener.IsLoopback {
			r.Host = "a remote dashboard"
			r.Header.Del("Origin") // The admin handler has checked it against the original Host.
		}
		apiHandler.ServeHTTP(w, r)
	})
}

func (m *modelManager) listDashboardModels() (models []web.Model) {
	for _, model := range m.listModels() {
		models = append(models, model.toDashboardModel())
	}
	return models
}

func (m *servedModel) toDashboardModel() web.Model {
	return web.Model{Name: m.names[0], Members: m.pool.ListMembers, Queue: m.queue.Stats}
}
