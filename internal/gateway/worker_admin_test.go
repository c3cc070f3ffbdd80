package gateway

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"kvrelay/internal/httpserver"
)

func TestDrainWithoutAdminKeyRequiresLoopbackClientAndHost(t *testing.T) {
	for _, test := range []struct {
		key, clientAddress, host string
		expectedStatus           int
	}{
		{"", "127.0.0.1:5000", "localhost:8001", http.StatusOK},
		{"", "[::1]:5000", "[::1]:8001", http.StatusOK},
		{"", "127.0.0.1:5000", "rebound.example:8001", http.StatusForbidden},
		{"", "192.0.2.1:5000", "localhost:8001", http.StatusForbidden},
		{"key", "192.0.2.1:5000", "gateway.example:8001", http.StatusOK},
	} {
		server := &Server{adminAuth: httpserver.NewBearerAuth("--admin-key", test.key)}
		req, recorder := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/workers/decode-0/drain", nil), httptest.NewRecorder()
		req.RemoteAddr, req.Host = test.clientAddress, test.host
		server.requireKeyOrLoopback(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(recorder, req)
		if recorder.Code != test.expectedStatus {
			t.Errorf("%+v: actual status %d", test, recorder.Code)
		}
	}
}
