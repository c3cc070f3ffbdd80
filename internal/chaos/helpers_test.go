package chaos

import (
	"bytes"
	"encoding/json/v2"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v4"
	"golang.org/x/net/dns/dnsmessage"
)

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if difference := cmp.Diff(expected, actual); difference != "" {
		t.Errorf("%s (-expected +actual):\n%s", description, difference)
	}
}

// readRepositoryFile reads path relative to repositoryRoot.
func readRepositoryFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(repositoryRoot, path))
	assertNoError(t, err)
	return string(data)
}

func decodeYAML(t *testing.T, document string, destination any, options ...yaml.Option) {
	t.Helper()
	assertNoError(t, yaml.Load([]byte(document), destination, options...))
}

// A jsonObject is a request body, a part of one, or a decoded YAML document.
type jsonObject map[string]any

func (o jsonObject) encode() []byte {
	data, _ := json.Marshal(o, json.Deterministic(true)) // The order of a schema's properties affects the generated text.
	return data
}

// buildChatRequest returns a request whose prompt fills several KV blocks.
func buildChatRequest() jsonObject {
	return jsonObject{"messages": []jsonObject{{"role": "user", "content": strings.Repeat("Hello? ", 20)}}, "max_tokens": 8, "ignore_eos": true}
}

// sendRequest sends a POST with body, or a GET if body is nil. headers alternates names and values.
func sendRequest(t *testing.T, url string, body jsonObject, headers ...string) *http.Response {
	t.Helper()
	method, data := http.MethodGet, []byte(nil)
	if body != nil {
		method, data = http.MethodPost, body.encode()
	}
	req, err := http.NewRequestWithContext(t.Context(), method, url, bytes.NewReader(data))
	assertNoError(t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true, ExpectContinueTimeout: time.Minute}}
	resp, err := client.Do(req)
	assertNoError(t, err)
	return resp
}

// assertHTTPStatus sends a request, fails unless the response has expectedStatus, and returns the response body.
func assertHTTPStatus(t *testing.T, expectedStatus int, url string, body jsonObject, headers ...string) gjson.Result {
	t.Helper()
	resp := sendRequest(t, url, body, headers...)
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	assertNoError(t, err)
	if resp.StatusCode != expectedStatus {
		t.Fatalf("%s with headers %q: actual status %s, expected %d: %.300s", url, headers, resp.Status, expectedStatus, data)
	}
	return gjson.ParseBytes(data)
}

// startDNSServer serves A records until the test ends, and returns its listen address.
func startDNSServer(t *testing.T, lookupAddresses func(name string) []netip.Addr) string {
	t.Helper()
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	assertNoError(t, err)
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		for packet := make([]byte, 512); ; {
			packetSize, clientAddress, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			var message dnsmessage.Message
			if message.Unpack(packet[:packetSize]) != nil || len(message.Questions) != 1 {
				continue
			}
			name := message.Questions[0].Name
			for _, ip := range lookupAddresses(strings.TrimSuffix(name.String(), ".")) {
				message.Answers = append(message.Answers, dnsmessage.Resource{
					Header: dnsmessage.ResourceHeader{Name: name, Class: dnsmessage.ClassINET, TTL: 600}, Body: &dnsmessage.AResource{A: ip.As4()},
				})
			}
			message.Response = true
			reply, _ := message.Pack()
			_, _ = conn.WriteTo(reply, clientAddress)
		}
	})
	t.Cleanup(func() {
		_ = conn.Close()
		goroutines.Wait()
	})
	return conn.LocalAddr().String()
}

// writeFile writes content to path, and creates its parent directories.
func writeFile(t *testing.T, path, content string) {
	t.Helper()
	assertNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	assertNoError(t, os.WriteFile(path, []byte(content), 0o600))
}
