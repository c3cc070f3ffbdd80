package httpio

import (
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"kvrelay/internal/inference"
	"kvrelay/internal/quota"

	"github.com/go-chi/cors"
)

// An AccessPolicy checks the API key, Host and Origin of requests. It is safe for concurrent use.
type AccessPolicy struct {
	keys           atomic.Pointer[apiKeySet]
	allowedOrigins []string
	isLoopback     bool
}

// NewAccessPolicy returns a policy with no keys. allowedOrigins may contain "*".
// If isLoopback is set, requests must name a loopback host while there are no keys.
func NewAccessPolicy(allowedOrigins []string, isLoopback bool) *AccessPolicy {
	policy := &AccessPolicy{isLoopback: isLoopback}
	policy.SetKeys(nil, quota.Limits{}, nil)
	for _, origin := range allowedOrigins {
		policy.allowedOrigins = append(policy.allowedOrigins, strings.ToLower(strings.TrimSuffix(origin, "/")))
	}
	return policy
}

// SetKeys replaces the accepted keys. Each of keys is a separate tenant with these limits.
// If there is no key in keys or tenants, every caller is accepted as one tenant with these limits.
func (p *AccessPolicy) SetKeys(keys []string, limits quota.Limits, tenants []Tenant) {
	p.keys.Store(newAPIKeySet(keys, limits, tenants, p.keys.Load()))
}

// HasKeys reports whether requests need a key.
func (p *AccessPolicy) HasKeys() bool { return !p.keys.Load().isEmpty() }

// HasMultipleTenants reports whether the keys belong to more than one tenant.
func (p *AccessPolicy) HasMultipleTenants() bool { return p.keys.Load().hasMultipleTenants }

// Authenticate checks the request's key, and stores its tenant in w. A valid Bearer token has precedence
// over x-api-key; Anthropic's clients send both if both are configured.
func (p *AccessPolicy) Authenticate(w *ResponseWriter, r *http.Request) error {
	keys := p.keys.Load()
	tenant := keys.anonymousTenant
	if !keys.isEmpty() {
		if scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
			tenant = keys.findTenant(strings.TrimSpace(key))
		} else {
			tenant = nil
		}
		if key := r.Header.Get("X-Api-Key"); tenant == nil && key != "" {
			tenant = keys.findTenant(key)
		}
		if tenant == nil {
			w.Header().Set("WWW-Authenticate", "Bearer")
			return inference.NewError(inference.KindUnauthenticated, "invalid_api_key",
				"The API key is missing or invalid. Send it in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
		}
	}
	tenant.applyTo(&w.caller)
	w.getTenantLabel, w.uploadLimiter = tenant.getLabel, &tenant.uploadLimiter
	return nil
}

// CheckSource rejects cross-origin and DNS-rebinding requests. The API accepts any content
// type, so a browser can POST without a preflight, and omitting CORS headers would not stop it.
func (p *AccessPolicy) CheckSource(_ *ResponseWriter, r *http.Request) error {
	if p.isLoopback && p.keys.Load().isEmpty() && !isLoopbackHost(r.Host) {
		return inference.NewError(inference.KindPermissionDenied, "host_not_allowed",
			"This server has no API key, so it accepts only a loopback Host header, not %q. Set --api-key to accept other host names.", inference.TruncateText(r.Host))
	}
	if origin := r.Header.Get("Origin"); origin != "" && !p.allowsOrigin(r, origin) {
		return inference.NewError(inference.KindPermissionDenied, "origin_not_allowed",
			"The origin %q is not allowed. Add it to the server's --allowed-origin.", inference.TruncateText(origin))
	}
	return nil
}

// CheckSource applies the Origin check of an [AccessPolicy] to a request on another listener.
// If isKeylessLoopback is set, it also applies the Host check.
func CheckSource(r *http.Request, isKeylessLoopback bool) error {
	return NewAccessPolicy(nil, isKeylessLoopback).CheckSource(nil, r)
}

func (p *AccessPolicy) allowsOrigin(r *http.Request, origin string) bool {
	origin = strings.ToLower(origin)
	_, host, _ := strings.Cut(origin, "://")
	isSameHost := host != "" && strings.EqualFold(host, r.Host)
	return isSameHost || slices.Contains(p.allowedOrigins, origin) || slices.Contains(p.allowedOrigins, "*")
}

// NewCORSMiddleware returns middleware that answers preflights and sets the CORS headers for allowed origins.
func (p *AccessPolicy) NewCORSMiddleware() func(http.Handler) http.Handler {
	return cors.Handler(cors.Options{
		AllowOriginFunc: p.allowsOrigin,
		AllowedMethods:  []string{http.MethodGet, http.MethodHead, http.MethodPost, http.MethodDelete},
		AllowedHeaders:  []string{"*"},
		ExposedHeaders: slices.Concat([]string{"X-Request-Id", "Request-Id", "Retry-After", "X-Should-Retry"},
			getRateLimitHeaderNames(quota.Requests), getRateLimitHeaderNames(quota.Tokens)),
		MaxAge: 600,
	})
}

// isLoopbackHost reports whether a Host header can only refer to this machine.
// An empty host qualifies, because browsers always send the header.
func isLoopbackHost(host string) bool {
	name := strings.ToLower(strings.TrimSuffix((&url.URL{Host: host}).Hostname(), "."))
	if ip, err := netip.ParseAddr(name); err == nil {
		return ip.IsLoopback() || ip.IsUnspecified()
	}
	return name == "" || name == "localhost" || strings.HasSuffix(name, ".localhost")
}
