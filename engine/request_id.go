package engine

import (
	"context"
	"strings"
)

// MaxRequestIDBytes is the length limit of a request id.
const MaxRequestIDBytes = 128

// IsValidRequestID reports whether id has 1 to [MaxRequestIDBytes] ASCII letters, digits
// and characters of "-_.:/+=@". Such an id needs no escaping in a header, in JSON or in HTML.
func IsValidRequestID(id string) bool {
	return id != "" && len(id) <= MaxRequestIDBytes && !strings.ContainsFunc(id, func(r rune) bool {
		isAlphanumeric := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
		return !isAlphanumeric && !strings.ContainsRune("-_.:/+=@", r)
	})
}

type requestIDKey struct{}

// WithRequestID returns a context whose log lines and calls to workers carry id, which must be valid.
func WithRequestID(ctx context.Context, id string) context.Context {
	return context.WithValue(ctx, requestIDKey{}, id)
}

// GetRequestID returns the id of [WithRequestID], or "". A client may have chosen it, so it
// is neither unique nor secret: use it only for correlation, never as a key or a seed.
func GetRequestID(ctx context.Context) string {
	id, _ := ctx.Value(requestIDKey{}).(string)
	return id
}
