package gateway

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"kvrelay/api"
	"kvrelay/internal/httpserver"
)

func TestRemotePlaygroundCannotReachKeylessLoopbackAPI(t *testing.T) {
	server := &Server{adminListener: &httpserver.Listener{IsLoopback: false}}
	for expected, cfg := range map[int]api.Config{
		http.StatusForbidden:          {IsLoopback: true},
		http.StatusServiceUnavailable: {IsLoopback: true, Keys: []string{"user"}}, // The key is accepted, and no model is loaded.
	} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "http://localhost/v1/chat/completions", nil)
		r.Header.Set("Authorization", "Bearer user")
		r.Header.Set("Origin", "http://localhost")
		if server.newPlaygroundHandler(api.New(cfg)).ServeHTTP(w, r); w.Code != expected {
			t.Errorf("keys %q: actual %d %s, expected %d", cfg.Keys, w.Code, w.Body, expected)
		}
	}
}
