package httpworker

import (
	"context"
	"crypto/rand"
	"strings"

	"kvrelay/engine"
)

// randomPrefixLength is the number of base32 characters that make an upstream request id unique: 80 bits.
const randomPrefixLength = 16

// newUpstreamRequestID returns the X-Request-Id for the stages of one job: a random prefix,
// a hyphen, and the request id of ctx.
//
// vLLM uses the header as its own request id, which keys aborts and KV transfers, and clients
// may repeat an id. Its connectors also parse the id: NIXL separates fields by colons, and MoRIIO
// reads a peer's address after "___". So hyphens replace such characters.
func newUpstreamRequestID(ctx context.Context) string {
	prefix, requestID := rand.Text()[:randomPrefixLength], engine.GetRequestID(ctx)
	if requestID == "" {
		return prefix
	}
	return prefix + "-" + strings.Map(func(r rune) rune {
		if strings.ContainsRune(":/+=@", r) {
			return '-'
		}
		return r
	}, strings.ReplaceAll(requestID, "__", "--"))
}
