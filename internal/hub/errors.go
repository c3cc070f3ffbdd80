package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// errFileNotFound indicates that a commit does not contain a file. Some mirrors also return
// 404 for an unknown model or revision.
var errFileNotFound = errors.New("the hub has no such file")

var errRateLimited = errors.New("HTTP 429: the rate limit is exceeded; without HF_TOKEN, it is shared by all clients at this IP address")

// A transientError is a failure that a retry may resolve.
type transientError struct {
	cause      error
	retryAfter time.Duration // the delay that the server requested, or 0
}

func (e *transientError) Error() string { return e.cause.Error() }

func (c *client) newUnreachableError(cause error) error {
	// cause is not wrapped, so that callers do not match it as a transientError or a file
	// system error.
	return fmt.Errorf("%w at %s (%s); check the network and HF_ENDPOINT and try again, or specify a local model directory",
		ErrUnreachable, c.env.endpoint.Redacted(), cause.Error())
}

// classifyNetworkError returns a permanent error for a dial failure or timeout if the hub
// has never responded, which indicates a host without network access. Other errors are
// transient.
func (c *client) classifyNetworkError(ctx context.Context, err error) error {
	opErr, ok := errors.AsType[*net.OpError](err)
	if !c.hasResponded && (ctx.Err() != nil || ok && opErr.Op == "dial") {
		return c.newUnreachableError(err)
	}
	return &transientError{cause: err}
}

// classifyStatus converts an HTTP error response to an error. The hub returns 401 for a
// model that does not exist, so as not to reveal private models.
func (c *client) classifyStatus(resp *http.Response, revision string) error {
	status, errorCode := resp.StatusCode, resp.Header.Get("X-Error-Code")
	switch {
	case errorCode == "GatedRepo":
		return fmt.Errorf("the repository is gated; accept its terms at %s/%s, and set HF_TOKEN to a token of that account", c.env.endpoint.Redacted(), c.modelID)
	case errorCode == "RevisionNotFound":
		return fmt.Errorf("the repository has no revision %q; specify a branch, a tag or a commit", revision)
	case resp.Header.Get("X-Error-Message") == "Invalid credentials in Authorization header":
		return fmt.Errorf("the hub rejected the access token; correct or remove HF_TOKEN or %s", c.env.tokenFile)
	case errorCode == "RepoNotFound", status == http.StatusUnauthorized, status == http.StatusForbidden:
		return fmt.Errorf("not a local directory, and the hub returned HTTP %d; check the spelling, and set HF_TOKEN if the model is private or gated", status)
	case status == http.StatusNotFound:
		return errFileNotFound
	case status == http.StatusTooManyRequests:
		return &transientError{cause: errRateLimited, retryAfter: cmp.Or(parseRateLimitReset(resp.Header), parseRetryAfter(resp.Header))}
	case status == http.StatusRequestTimeout, status >= http.StatusInternalServerError:
		return &transientError{cause: fmt.Errorf("HTTP %d", status), retryAfter: parseRetryAfter(resp.Header)}
	}
	return c.newUnreachableError(fmt.Errorf("HTTP %d", status))
}

// exhaustedQuotaPattern matches an item of the RateLimit header, such as
// "resolvers";r=0;t=55, with no requests remaining. Its group is the seconds until the reset.
var exhaustedQuotaPattern = regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)`)

// parseRateLimitReset returns the time until every exhausted quota in header has
// been reset, or 0 if none is exhausted. Like huggingface_hub, it adds a second for rounding.
func parseRateLimitReset(header http.Header) time.Duration {
	var delay time.Duration
	for _, match := range exhaustedQuotaPattern.FindAllStringSubmatch(strings.Join(header.Values("RateLimit"), ","), -1) {
		delay = max(delay, parseSeconds(match[1])+time.Second)
	}
	return delay
}

// parseRetryAfter returns the delay in header, or 0. Like huggingface_hub, it ignores an HTTP date.
func parseRetryAfter(header http.Header) time.Duration {
	return parseSeconds(header.Get("Retry-After"))
}

// parseSeconds returns 0 unless text is a decimal integer. It saturates instead of overflowing.
func parseSeconds(value string) time.Duration {
	seconds, _ := strconv.ParseUint(value, 10, 32)
	return time.Duration(seconds) * time.Second
}
