package httpserver

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"strings"
	"sync/atomic"
)

// A BearerAuth accepts the requests that send its key as a Bearer token. With no key it accepts every request.
type BearerAuth struct {
	flagName string                            // of the flag that sets the key, for the 401 response
	digest   atomic.Pointer[[sha256.Size]byte] // of the key, so that the comparison does not leak its length
}

// NewBearerAuth returns a BearerAuth for key, which may be empty.
func NewBearerAuth(flagName, key string) *BearerAuth {
	auth := &BearerAuth{flagName: flagName}
	auth.SetKey(key)
	return auth
}

// SetKey replaces the key. It is safe to call while requests are served.
func (a *BearerAuth) SetKey(key string) {
	if key == "" {
		a.digest.Store(nil)
	} else {
		a.digest.Store(new(sha256.Sum256([]byte(key))))
	}
}

// HasKey reports whether requests need a key.
func (a *BearerAuth) HasKey() bool { return a.digest.Load() != nil }

// RequireKey returns a handler that responds with 401 unless the request has the key.
func (a *BearerAuth) RequireKey(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		actual, expected := sha256.Sum256([]byte(strings.TrimSpace(key))), a.digest.Load()
		if expected != nil && (subtle.ConstantTimeCompare(actual[:], expected[:]) == 0 || !strings.EqualFold(scheme, "Bearer")) {
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "Send the "+a.flagName+" in the header 'Authorization: Bearer KEY'.", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
