package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	dialTimeout  = 10 * time.Second
	maxRedirects = 10
)

// A client requests one model's files from the hub, one request at a time. Its methods make
// a single attempt, and return a [*transientError] if a retry could succeed.
type client struct {
	env          environment
	modelID      string
	token        string
	httpClient   *http.Client
	hasResponded bool // the hub has answered at least once
}

func newClient(env environment, modelID, token string) *client {
	client := &client{env: env, modelID: modelID, token: token}
	client.httpClient = &http.Client{
		CheckRedirect: client.checkRedirect,
		Transport: &http.Transport{
			Proxy:       http.ProxyFromEnvironment,
			DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext,
		},
	}
	return client
}

// checkRedirect follows the hub's two kinds of redirect: same-origin, for small files and
// renamed models, and to a CDN for large files.
func (c *client) checkRedirect(redirect *http.Request, via []*http.Request) error {
	if redirect.Method == http.MethodHead && redirect.Response.Header.Get("X-Linked-Size") != "" {
		return http.ErrUseLastResponse // The redirect has the file's metadata; a CDN's ETag is not a checksum.
	}
	if len(via) >= maxRedirects {
		return errors.New("too many redirects")
	}
	// By default, net/http forwards Authorization to subdomains and other ports.
	if redirect.URL.Scheme != c.env.endpoint.Scheme || redirect.URL.Host != c.env.endpoint.Host {
		redirect.Header.Del("Authorization")
	}
	return nil
}

// A remoteFile is a file's metadata from the hub. commit and etag are hexadecimal, and
// therefore safe as path components.
type remoteFile struct {
	name        string
	commit      string
	etag        string // SHA-256 of the content, or git's SHA-1 of the blob
	sizeInBytes int64
}

var etagPattern = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)

// fetchMetadata sends a HEAD request for the file name at revision.
func (c *client) fetchMetadata(ctx context.Context, revision, name string) (remoteFile, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, c.env.headTimeout, newTimeoutError(c.env.headTimeout))
	defer cancel()
	resp, err := c.sendRequest(ctx, http.MethodHead, revision, name, 0)
	if err != nil {
		return remoteFile{}, err
	}
	defer resp.Body.Close()

	header := resp.Header
	size, err := strconv.ParseInt(cmp.Or(header.Get("X-Linked-Size"), header.Get("Content-Length")), 10, 64)
	file := remoteFile{
		name:        name,
		commit:      header.Get("X-Repo-Commit"),
		etag:        strings.Trim(strings.TrimPrefix(cmp.Or(header.Get("X-Linked-Etag"), header.Get("ETag")), "W/"), `"`),
		sizeInBytes: size,
	}
	if err != nil || size < 0 || !commitPattern.MatchString(file.commit) || !etagPattern.MatchString(file.etag) {
		return remoteFile{}, c.newUnreachableError(fmt.Errorf("the response for %s has no valid commit, checksum or size", name))
	}
	return file, nil
}

// copyContent writes the bytes of file from offset up to file.sizeInBytes to destination.
func (c *client) copyContent(ctx context.Context, destination io.Writer, file remoteFile, offset int64) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stallTimer := time.AfterFunc(c.env.stallTimeout, func() { cancel(newTimeoutError(c.env.stallTimeout)) })
	defer stallTimer.Stop()

	resp, err := c.sendRequest(ctx, http.MethodGet, file.commit, file.name, offset)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body := &stallTimeoutReader{resp.Body, stallTimer, c.env.stallTimeout}
	if resp.StatusCode != http.StatusPartialContent {
		_, err = io.CopyN(io.Discard, body, offset) // The server ignored the range.
	}
	if err == nil {
		_, err = io.CopyN(destination, body, file.sizeInBytes-offset)
	}
	return err
}

// A stallTimeoutReader runs stallTimer only while Read blocks. It wraps every error in a
// transientError, including io.EOF, because the caller never reads past the file's size.
type stallTimeoutReader struct {
	body       io.Reader
	stallTimer *time.Timer
	timeout    time.Duration
}

func (r *stallTimeoutReader) Read(p []byte) (int, error) {
	r.stallTimer.Reset(r.timeout)
	defer r.stallTimer.Stop()
	n, err := r.body.Read(p)
	if err != nil {
		return n, &transientError{cause: fmt.Errorf("download interrupted: %w", err)}
	}
	return n, nil
}

func newTimeoutError(timeout time.Duration) error {
	return fmt.Errorf("no data received for %v", timeout)
}

func (c *client) sendRequest(ctx context.Context, method, revision, name string, offset int64) (*http.Response, error) {
	fileURL := fmt.Sprintf("%s/%s/resolve/%s/%s", c.env.endpoint, c.modelID, url.PathEscape(revision), name)
	req, err := http.NewRequestWithContext(ctx, method, fileURL, nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("User-Agent", "kvrelay")
	req.Header.Set("Accept-Encoding", "identity") // Sizes and ranges must refer to uncompressed bytes.
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	if offset > 0 {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}

	resp, err := c.httpClient.Do(req)
	if err != nil {
		return nil, c.classifyNetworkError(ctx, errors.Unwrap(err)) // The url.Error would expose the signed CDN URL.
	}
	c.hasResponded = true
	if resp.StatusCode >= http.StatusBadRequest {
		resp.Body.Close()
		return nil, c.classifyStatus(resp, revision)
	}
	return resp, nil
}
