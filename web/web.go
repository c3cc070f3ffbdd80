// Package web is the dashboard: one embedded page, and the state that it polls.
//
// A [Recorder] observes the API's requests and the events of each model's backend. It stores ids,
// tenant labels, counts and times, but no token, text or key. The static files contain no data, so they
// are served without authentication, which lets the page prompt for the admin key.
package web

import (
	"context"
	"embed"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io/fs"
	"net/http"
	"strconv"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/queue"
)

//go:embed static
var staticFiles embed.FS

// contentSecurityPolicy restricts the page to its own origin, and makes the
// browser reject any conversion of a string to markup.
const contentSecurityPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// A Model is the dashboard's view of a served model.
type Model struct {
	Name    string
	Members func() []pool.Member
	Queue   func() queue.Stats
}

// Config holds the dashboard's data sources and its authentication.
type Config struct {
	Recorder *Recorder
	Models   func() []Model
	// Authenticate is the middleware for every route except the static files.
	Authenticate func(http.Handler) http.Handler
	// MayShowTenants reports whether every caller that passes Authenticate may see tenants' names, usage and request ids.
	MayShowTenants func() bool
	// API serves the playground's requests, which carry the user's API key.
	API http.Handler
}

// NewHandler serves the dashboard at "/".
func NewHandler(cfg Config) http.Handler {
	files, _ := fs.Sub(staticFiles, "static") // It fails only for a malformed name.
	mux := http.NewServeMux()
	mux.Handle("GET /", http.FileServerFS(files))
	mux.Handle("GET /state", cfg.Authenticate(http.HandlerFunc(cfg.serveState)))
	mux.Handle("GET /search", cfg.Authenticate(http.HandlerFunc(cfg.serveSearch)))
	mux.Handle("POST /playground", cfg.Authenticate(http.HandlerFunc(cfg.servePlayground)))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Security-Policy", contentSecurityPolicy)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		mux.ServeHTTP(w, r)
	})
}

type playgroundKey struct{}

// servePlayground forwards a request to the API. The Authorization header holds
// the admin key, so the page sends the API key in X-Api-Key.
func (cfg Config) servePlayground(w http.ResponseWriter, r *http.Request) {
	r = r.Clone(context.WithValue(r.Context(), playgroundKey{}, true))
	r.URL.Path, r.URL.RawPath = "/v1/chat/completions", ""
	r.Header.Set("Authorization", "Bearer "+r.Header.Get("X-Api-Key"))
	// The API aborts the connection after a stream's error event, upon which a browser discards
	// the unread data, including that event. The page detects an incomplete stream by itself.
	defer func() {
		if panicValue := recover(); panicValue != nil && panicValue != http.ErrAbortHandler { //nolint:errorlint // net/http compares it in the same way.
			panic(panicValue)
		}
	}()
	cfg.API.ServeHTTP(w, r)
}

type dashboardState struct {
	Models []modelState `json:"models"`
	snapshot
}

type modelState struct {
	Name    string        `json:"name"`
	Running int           `json:"running"`
	Waiting int           `json:"waiting"`
	Workers []workerState `json:"workers"`

	FingerprintDifferences []string `json:"fingerprintDifferences"`
	HandOffMismatchCount   int      `json:"handOffMismatchCount"`
}

type workerState struct {
	Name          string            `json:"name"`
	Role          engine.Role       `json:"role"`
	Address       string            `json:"address"`
	Health        pool.Health       `json:"health"`
	ErrorMessage  string            `json:"errorMessage"`
	Store         engine.StoreState `json:"store"`
	IsSaveFailing bool              `json:"isSaveFailing"`
	Running       int               `json:"running"`
	Waiting       int               `json:"waiting"`
	Pages         int               `json:"pages"`
	PagesInUse    int               `json:"pagesInUse"`
	BlockSize     int               `json:"blockSize"`
}

func (cfg Config) serveState(w http.ResponseWriter, _ *http.Request) {
	state := dashboardState{snapshot: cfg.Recorder.takeSnapshot(cfg.showsTenants())}
	for _, model := range cfg.Models() {
		var workers []workerState
		members := model.Members()
		for _, member := range members {
			workers = append(workers, workerState{
				Name: member.Name, Role: member.Role, Address: member.Address, Health: member.Health, ErrorMessage: member.ErrorMessage, Store: member.Store,
				Running: member.Status.Running, Waiting: member.Status.Waiting, Pages: member.Status.Pages, PagesInUse: member.Status.PagesInUse,
				BlockSize: member.BlockSize, IsSaveFailing: member.Status.IsSaveFailing,
			})
		}
		queueStats, compatibility := model.Queue(), pool.CheckCompatibility(members)
		state.Models = append(state.Models, modelState{
			Name: model.Name, Running: queueStats.Running, Waiting: queueStats.Waiting.Sequences, Workers: workers,
			FingerprintDifferences: compatibility.FingerprintDifferences, HandOffMismatchCount: compatibility.HandOffMismatchCount,
		})
	}
	writeJSON(w, state)
}

func (cfg Config) serveSearch(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	serial, _ := strconv.Atoi(query.Get("serial")) // Without a valid serial, every request with the id matches.
	writeJSON(w, cfg.Recorder.searchRequests(query.Get("id"), serial, cfg.showsTenants()))
}

func (cfg Config) showsTenants() bool { return cfg.MayShowTenants != nil && cfg.MayShowTenants() }

func writeJSON(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "application/json")
	// Model names and worker errors may contain invalid UTF-8. An error means that the client has disconnected.
	_ = json.MarshalWrite(w, value, jsontext.AllowInvalidUTF8(true))
}
