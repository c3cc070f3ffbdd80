// Package bench measures the latency and throughput of servers with an OpenAI-compatible API.
//
// A [Client] times the chunks of one stream, and [Run] keeps a number of such streams open. Token
// counts come from each stream's usage, because a chunk may hold any number of tokens.
package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
)

// maxBodyBytes limits a model list, an error response and an event.
const maxBodyBytes = 8 << 20

// ClientConfig configures a [Client].
type ClientConfig struct {
	// URL is the server's address, with or without the scheme and /v1.
	URL    string
	APIKey string
	// Model is the first model that the server lists if it is empty.
	Model string
	// ExtraBody is empty or a JSON object, whose fields override those of each request. A null removes a field.
	ExtraBody string
}

// A Client sends requests for one model to one server. It is safe for concurrent use.
type Client struct {
	baseURL, apiKey, model string
	extraFields            map[string]jsontext.Value
	httpClient             *http.Client
}

// Connect validates cfg, and asks the server for its models unless cfg names one. The caller must close the client.
func Connect(ctx context.Context, cfg ClientConfig) (client *Client, err error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	// Each stream keeps its connection. Compression would buffer the chunks.
	transport.MaxIdleConns, transport.MaxIdleConnsPerHost, transport.DisableCompression = 0, math.MaxInt, true
	client = &Client{apiKey: cfg.APIKey, model: cfg.Model, httpClient: &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	if client.baseURL, err = parseBaseURL(cfg.URL); err != nil {
		return nil, err
	}
	if json.Unmarshal([]byte(cmp.Or(strings.TrimSpace(cfg.ExtraBody), "{}")), &client.extraFields) != nil {
		return nil, errors.New(`--body must be a JSON object with no duplicate name, such as '{"temperature": 0}'`)
	}
	if client.model == "" {
		if client.model, err = client.fetchFirstModel(ctx); err != nil {
			client.Close()
			return nil, fmt.Errorf("GET %s/models: %w; check the URL and --api-key, or give --model", client.baseURL, err)
		}
	}
	return client, nil
}

// Close closes the idle connections.
func (c *Client) Close() { c.httpClient.CloseIdleConnections() }

var (
	endpointSuffixPattern = regexp.MustCompile(`(/chat/completions|/completions|/models)?/*$`)
	versionSegmentPattern = regexp.MustCompile(`/v\d[^/]*(/|$)`)
)

// parseBaseURL returns the URL that precedes /models. Its errors do not quote rawURL, which may contain a password.
func parseBaseURL(rawURL string) (string, error) {
	rawURL = strings.TrimSpace(rawURL)
	if port := strings.TrimPrefix(rawURL, ":"); port != "" && strings.Trim(port, "0123456789") == "" {
		rawURL = "127.0.0.1:" + port // as in --listen
	}
	if !strings.Contains(rawURL, "://") {
		rawURL = "http://" + rawURL
	}
	parsedURL, err := url.Parse(rawURL)
	switch {
	case err != nil, parsedURL.Hostname() == "", parsedURL.Scheme != "http" && parsedURL.Scheme != "https":
		return "", errors.New("the URL must be http[s]://HOST[:PORT][/PATH]")
	case parsedURL.User != nil, parsedURL.RawQuery != "", parsedURL.Fragment != "":
		return "", errors.New("the URL must have no credentials, query or fragment; give a key as --api-key")
	}
	path := endpointSuffixPattern.ReplaceAllString(parsedURL.EscapedPath(), "")
	if !versionSegmentPattern.MatchString(path) {
		path += "/v1"
	}
	return parsedURL.Scheme + "://" + parsedURL.Host + path, nil
}

func (c *Client) fetchFirstModel(ctx context.Context) (string, error) {
	resp, err := c.sendRequest(ctx, http.MethodGet, "/models", nil)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxBodyBytes))
	if err != nil {
		return "", c.newTransportError(ctx, causeConnection, err)
	}
	if model := gjson.GetBytes(body, "data.0.id").Str; model != "" {
		return model, nil
	}
	return "", errors.New("the response lists no model")
}

// encodeBody adds the fields of every streamed request, and then the extra fields.
func (c *Client) encodeBody(fields map[string]any) ([]byte, error) {
	body := map[string]any{"model": c.model, "stream": true, "stream_options": map[string]bool{"include_usage": true}}
	maps.Copy(body, fields)
	for name, value := range c.extraFields {
		if body[name] = value; value.Kind() == 'n' {
			delete(body, name)
		}
	}
	return json.Marshal(body)
}

// sendRequest returns a response with status 200, or else a [*RequestError].
func (c *Client) sendRequest(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, c.baseURL+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if c.apiKey != "" {
		req.Header.Set("Authorization", "Bearer "+c.apiKey)
	}
	resp, err := c.httpClient.Do(req)
	if err != nil {
		return nil, c.newTransportError(ctx, causeConnection, errors.Unwrap(err)) // The outer error repeats the URL.
	}
	if resp.StatusCode == http.StatusOK {
		return resp, nil
	}
	defer resp.Body.Close()
	errorBody, _ := io.ReadAll(io.LimitReader(resp.Body, maxBodyBytes)) // The status suffices without it.
	return nil, c.newServerError(fmt.Sprint("HTTP ", resp.StatusCode), gjson.ParseBytes(errorBody), http.StatusText(resp.StatusCode))
}
