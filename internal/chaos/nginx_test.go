package chaos

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

func startNginx(t *testing.T) (deployment *cluster, nginx *container, chatURL string) {
	t.Helper()
	deployment, nginx = startCompose(t, parseComposeServices(t, newTinyModelEnv(t)), 1)
	return deployment, nginx, nginx.URL + "/v1/chat/completions"
}

// replaceWithFakeGateway kills gateway and serves handler on its API address.
func (c *cluster) replaceWithFakeGateway(gateway *container, handler http.HandlerFunc) {
	gateway.Kill()
	listener, err := net.Listen("tcp", c.getAddress(gateway, "8000"))
	assertNoError(c.t, err)
	server := &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	c.t.Cleanup(func() { _ = server.Close() })
}

// buildPaddedRequest returns a request whose body is slightly larger than paddingInBytes.
func buildPaddedRequest(paddingInBytes int) jsonObject {
	body := buildChatRequest()
	body["metadata"] = jsonObject{"padding": strings.Repeat("x", paddingInBytes)}
	return body
}

func TestNginxDoesNotBufferStreamEvents(t *testing.T) {
	t.Parallel()
	deployment, _, chatURL := startNginx(t)
	for _, gateway := range deployment.findContainers("gateway") {
		deployment.replaceWithFakeGateway(gateway, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			w.Header().Set("Content-Length", "1000") // With chunked encoding, nginx may forward a complete chunk even if it buffers.
			_, _ = io.WriteString(w, "data: first\n\n")
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		})
	}
	resp := sendRequest(t, chatURL, buildChatRequest())
	defer resp.Body.Close()
	if line, err := bufio.NewReader(resp.Body).ReadString('\n'); line != "data: first\n" {
		t.Errorf("actual line %q and error %v, expected the first event", line, err)
	}
}

func TestNginxBodyLimitMatchesGateway(t *testing.T) {
	t.Parallel()
	deployment, _, chatURL := startNginx(t)
	for _, url := range []string{chatURL, deployment.findContainers("gateway")[0].URL + "/v1/chat/completions"} {
		assertHTTPStatus(t, http.StatusOK, url, buildPaddedRequest(16<<20-1024))
		actual := assertHTTPStatus(t, http.StatusRequestEntityTooLarge, url, buildPaddedRequest(16<<20), "Expect", "100-continue")
		if actual.Get("error.code").String() != "request_too_large" {
			t.Errorf("%s: actual body %s, expected error code request_too_large", url, actual)
		}
	}
}

func TestNginxRetriesPostAfterGatewayFailure(t *testing.T) {
	t.Parallel()
	deployment, nginx, chatURL := startNginx(t)
	var receivedCount atomic.Int32
	deployment.replaceWithFakeGateway(deployment.findContainers("gateway-a")[0], func(w http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); receivedCount.Add(1) == 1 {
			panic(http.ErrAbortHandler) // simulates a gateway crash
		}
		w.WriteHeader(http.StatusServiceUnavailable) // simulates a gateway that is starting
	})
	nginx.WaitUntil("two requests to reach the failing gateway", func() bool {
		assertHTTPStatus(t, http.StatusOK, chatURL, buildPaddedRequest(2<<20))
		return receivedCount.Load() >= 2
	})
}

func TestNginxResolvesChangedGatewayAddresses(t *testing.T) {
	t.Parallel()
	deployment, nginx, chatURL := startNginx(t)
	for _, oldGateway := range deployment.findContainers("gateway") {
		oldGateway.Signal("INT")
		sendChatRequest := func() { assertHTTPStatus(t, http.StatusOK, chatURL, buildChatRequest()) }
		nginx.WaitUntil("the gateway to exit", func() bool { sendChatRequest(); return oldGateway.HasExited() })
		deployment.removeContainer(oldGateway)
		newGateway := deployment.startContainer(oldGateway.service)
		newGateway.WaitUntil("a request", func() bool { sendChatRequest(); return strings.Contains(newGateway.ReadLog(), `"completion_tokens"`) })
	}

	for _, gateway := range deployment.findContainers("gateway") {
		gateway.Kill()
	}
	resp := sendRequest(t, chatURL, buildChatRequest())
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusServiceUnavailable || resp.Header.Get("Retry-After") == "" || resp.Header.Get("Content-Type") != "application/json" {
		t.Errorf("with no gateway: actual status %s and headers %v, expected a JSON 503 with Retry-After", resp.Status, resp.Header)
	}
}

func TestNginxRejectsDNSRebindingAndCrossOriginRequests(t *testing.T) {
	t.Parallel()
	deployment, nginx, chatURL := startNginx(t)
	for port, path := range map[string]string{"8000": "/v1/models", "8001": "/metrics", "8002": "/metrics"} {
		url := "http://" + deployment.getAddress(nginx, port) + path
		for _, host := range []string{"localhost:" + port, "LOCALHOST.", "app.localhost", "127.0.0.1:" + port, "[::1]:" + port} {
			assertHTTPStatus(t, http.StatusOK, url, nil, "Host", host)
		}
		for _, host := range []string{"rebound.example:" + port, "localhost.example", "127.0.0.1.example"} {
			// A gateway also rejects these hosts, but only when it listens on loopback, as in this test.
			if actual := assertHTTPStatus(t, http.StatusForbidden, url, nil, "Host", host); !strings.Contains(actual.Get("error.message").String(), "nginx.conf") {
				t.Errorf("Host %s: actual body %s, expected a rejection by nginx", host, actual)
			}
		}
	}
	assertHTTPStatus(t, http.StatusOK, chatURL, buildChatRequest(), "Origin", nginx.URL)
	assertHTTPStatus(t, http.StatusForbidden, chatURL, buildChatRequest(), "Origin", "http://page.example")
}

func TestNginxRoutesEachAdminPortToOneGateway(t *testing.T) {
	t.Parallel()
	deployment, nginx, _ := startNginx(t)
	for port, name := range map[string]string{"8001": "gateway-a", "8002": "gateway-b"} {
		url, gateway := "http://"+deployment.getAddress(nginx, port)+"/metrics", deployment.findContainers(name)[0]
		assertHTTPStatus(t, http.StatusOK, url, nil)
		gateway.Kill()
		assertHTTPStatus(t, http.StatusServiceUnavailable, url, nil)
	}
}
