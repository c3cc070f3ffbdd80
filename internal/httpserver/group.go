// Package httpserver runs the HTTP servers of a process: listeners, TLS, Bearer
// authentication, reload on SIGHUP, and the drain on SIGTERM or SIGINT.
package httpserver

import (
	"context"
	"crypto/tls"
	"errors"
	stdlog "log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"
)

// Config configures a [Group].
type Config struct {
	// TLSCertFile and TLSKeyFile enable TLS on every listener. SIGHUP reads them again.
	TLSCertFile, TLSKeyFile string
	// DrainPause is how long the listeners keep accepting after SIGTERM.
	DrainPause time.Duration
	// DrainTimeout is the time from the start of the drain until [Service.Abort] is called.
	DrainTimeout time.Duration
	// MemoryLimitBytes determines how many idle connections each listener keeps. It may be 0.
	MemoryLimitBytes int
	// Registry, if not nil, receives the reload metrics.
	Registry prometheus.Registerer
	Log      zerolog.Logger
}

// A Group owns the HTTP servers of a process, and handles SIGHUP and the drain.
type Group struct {
	cfg Config

	certificate   atomic.Pointer[tls.Certificate] // nil if TLS is disabled
	servers       []*http.Server                  // Only servers[0] is drained.
	newConns      sync.Map                        // the set of connections in [http.StateNew]
	isDraining    atomic.Bool
	serveErrors   chan error
	hangups       chan os.Signal
	reloadMetrics reloadMetrics
}

// NewGroup returns a group with no servers. It buffers a SIGHUP until [Group.Run].
// The caller must close the group.
func NewGroup(cfg Config) (*Group, error) {
	if cfg.DrainPause < 0 || cfg.DrainTimeout < 0 {
		return nil, errors.New("--drain-pause and --drain-timeout cannot be negative")
	}
	certificate, err := loadCertificate(cfg.TLSCertFile, cfg.TLSKeyFile)
	if err != nil {
		return nil, err
	}
	group := &Group{cfg: cfg, serveErrors: make(chan error, 1), hangups: make(chan os.Signal, 1), reloadMetrics: newReloadMetrics(cfg.Registry)}
	group.certificate.Store(certificate)
	signal.Notify(group.hangups, syscall.SIGHUP)
	return group, nil
}

// Close closes every listener and connection.
func (g *Group) Close() {
	signal.Stop(g.hangups)
	for _, server := range g.servers {
		_ = server.Close()
	}
}

// Serve takes ownership of listener and serves handler on it in the background.
// With TLS it changes the scheme of listener.URL.
func (g *Group) Serve(listener *Listener, handler http.Handler) {
	if g.certificate.Load() != nil {
		tlsConfig := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return g.certificate.Load(), nil }}
		listener.Listener, listener.URL = tls.NewListener(listener.Listener, tlsConfig), ToHTTPS(listener.URL)
	}
	server := newHTTPServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if g.isDraining.Load() {
			// The header keeps a load balancer from reusing a connection that is about to be closed.
			w.Header().Set("Connection", "close")
		}
		handler.ServeHTTP(w, r)
	}), g.cfg.Log)
	idleLimiter := newIdleConnectionLimiter(g.cfg.MemoryLimitBytes)
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		idleLimiter.trackState(conn, state)
		if state == http.StateNew {
			g.newConns.Store(conn, nil)
		} else {
			g.newConns.Delete(conn)
		}
	}
	// Shutdown waits 5 s for a connection that has sent no request, such as a browser's preconnect.
	server.RegisterOnShutdown(func() {
		for conn := range g.newConns.Range {
			_ = conn.(net.Conn).Close()
		}
	})
	g.servers = append(g.servers, server)
	go func() {
		select {
		case g.serveErrors <- server.Serve(listener):
		default:
		}
	}()
}

// newHTTPServer sets no deadline for a whole request or response, since a
// response may stream for minutes.
func newHTTPServer(handler http.Handler, log zerolog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: 10 * time.Second,
		// Load balancers commonly keep an idle connection for 60 s, and fail a
		// request if the server closes it first.
		IdleTimeout: 2 * time.Minute,
		ErrorLog:    stdlog.New(log.With().Str(zerolog.LevelFieldName, zerolog.LevelWarnValue).Logger(), "", 0),
	}
}

// A Service holds the lifecycle callbacks of the handler on a group's first listener.
type Service struct {
	// Reload applies the current settings atomically: after an error none has changed.
	Reload func() error
	// Drain makes the readiness probe fail.
	Drain func()
	// Abort ends the requests in progress with errors.
	Abort func()
	// Wait, if not nil, waits for hijacked connections, which [http.Server.Shutdown] does not track.
	Wait func()
}

// Run handles SIGHUP until ctx is cancelled, and then drains service. It returns early if a server fails.
func (g *Group) Run(ctx context.Context, service Service) error {
	for {
		select {
		case err := <-g.serveErrors:
			service.Abort()
			return err
		case <-g.hangups:
			err := g.reloadService(service)
			if g.reloadMetrics.recordResult(err); err != nil {
				g.cfg.Log.Error().Err(err).Msg("reload failed; all previous settings remain in effect, including keys and certificates")
			} else {
				g.cfg.Log.Info().Msg("reloaded the settings")
			}
		case <-ctx.Done():
			// SIGINT comes from an interactive user, so there is no load balancer to pause for.
			g.drainService(service, errors.Is(context.Cause(ctx), errTerminated))
			return nil
		}
	}
}

// reloadService replaces the certificate only if the service's reload succeeds too.
func (g *Group) reloadService(service Service) error {
	certificate, err := loadCertificate(g.cfg.TLSCertFile, g.cfg.TLSKeyFile)
	if err != nil {
		return err
	}
	if err := service.Reload(); err != nil {
		return err
	}
	g.certificate.Store(certificate)
	return nil
}

func (g *Group) drainService(service Service, shouldPause bool) {
	const abortGracePeriod = time.Second // for writing the error frames after Abort
	g.cfg.Log.Info().Msg("draining")
	g.isDraining.Store(true)
	service.Drain()
	defer time.AfterFunc(g.cfg.DrainTimeout, service.Abort).Stop()
	ctx, cancel := context.WithTimeout(context.Background(), g.cfg.DrainTimeout+abortGracePeriod)
	defer cancel()
	if shouldPause {
		time.Sleep(min(g.cfg.DrainPause, g.cfg.DrainTimeout))
	}
	if service.Wait != nil {
		service.Wait()
	}
	_ = g.servers[0].Shutdown(ctx) // Close ends the connections that remain after a timeout.
}
