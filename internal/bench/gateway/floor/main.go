// Command floor is the least that a gateway on net/http can do, as a baseline for the gateway benchmark.
// It parses no JSON, and has no limits, timeouts, failover or metrics. It has the gateway's sockets.
//
// With workers, it copies each response from a pooled connection, which is the floor of the vLLM modes.
// Without, it generates the tokens itself and only writes them, which is the floor of native mode.
package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"kvrelay/internal/httpserver"
	"kvrelay/internal/socket"

	"github.com/alecthomas/kong"
	"github.com/tidwall/gjson"
)

type options struct {
	Port         int           `required:"" help:"Loopback port to listen on."`
	WorkerPorts  []int         `name:"worker" help:"Loopback ports of the engines."`
	StepInterval time.Duration `name:"step" default:"15ms" help:"Interval between tokens if there is no --worker."`
}

func main() {
	var opts options
	command := kong.Parse(&opts)
	var handler http.Handler = &proxy{workerPorts: opts.WorkerPorts}
	if len(opts.WorkerPorts) == 0 {
		handler = startGenerator(opts.StepInterval)
	}
	listener, err := httpserver.Listen("--port", formatAddress(opts.Port), httpserver.ExposurePolicy{})
	command.FatalIfErrorf(err)
	command.FatalIfErrorf(http.Serve(listener, handler))
}

func formatAddress(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

const bufferBytes = 1 << 10

type upstreamConn struct {
	net.Conn
	reader *bufio.Reader
}

type proxy struct {
	workerPorts []int
	dialCount   atomic.Uint32

	mu        sync.Mutex
	idleConns []upstreamConn
}

func (p *proxy) getConn() (upstreamConn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idleConns) - 1; last >= 0 {
		conn := p.idleConns[last]
		p.idleConns = p.idleConns[:last]
		return conn, nil
	}
	conn, err := socket.NewDialFunc(0)(context.Background(), "tcp", formatAddress(p.workerPorts[int(p.dialCount.Add(1))%len(p.workerPorts)]))
	return upstreamConn{conn, bufio.NewReaderSize(conn, bufferBytes)}, err
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	conn, err := p.getConn()
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	if copyResponse(w, r, conn) != nil {
		_ = conn.Close()
		panic(http.ErrAbortHandler)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idleConns = append(p.idleConns, conn)
}

func copyResponse(w http.ResponseWriter, r *http.Request, conn upstreamConn) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	header := "POST " + r.URL.Path + " HTTP/1.1\r\nHost: worker\r\nContent-Type: application/json\r\nContent-Length: " + strconv.Itoa(len(body)) + "\r\n\r\n"
	if _, err := conn.Write(append([]byte(header), body...)); err != nil {
		return err
	}
	resp, err := http.ReadResponse(conn.reader, nil) //nolint:bodyclose // Close would wait for the end of an abandoned stream.
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", resp.Header.Get("Content-Type"))
	w.WriteHeader(resp.StatusCode)
	var output io.Writer = struct{ io.Writer }{w} // without ReadFrom
	if resp.ContentLength < 0 {
		output = flushingWriter{w}
	}
	_, err = io.CopyBuffer(output, resp.Body, make([]byte, bufferBytes))
	return err
}

type flushingWriter struct{ writer http.ResponseWriter }

func (w flushingWriter) Write(data []byte) (int, error) {
	byteCount, err := w.writer.Write(data)
	w.writer.(http.Flusher).Flush()
	return byteCount, err
}

// A generator answers a chat request with max_tokens events, one for each step.
type generator struct {
	nextStep atomic.Pointer[chan struct{}] // closed when the next step starts
}

func startGenerator(stepInterval time.Duration) *generator {
	g := new(generator)
	g.nextStep.Store(new(make(chan struct{})))
	go func() {
		for range time.Tick(stepInterval) {
			close(*g.nextStep.Swap(new(make(chan struct{}))))
		}
	}()
	return g
}

func (g *generator) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	event := []byte(`data: {"id":"chatcmpl-ac8c2e909946740b","object":"chat.completion.chunk","created":1799039559,` +
		`"model":"HuggingFaceTB/SmolLM2-135M-Instruct","choices":[{"index":0,"delta":{"content":" the"},"logprobs":null,"finish_reason":null}]}` + "\n\n")
	body, err := io.ReadAll(r.Body)
	tokenCount := gjson.GetBytes(body, "max_tokens").Int()
	for i := int64(0); err == nil && i < tokenCount; i++ {
		if i > 0 {
			<-*g.nextStep.Load()
		}
		_, err = flushingWriter{w}.Write(event)
	}
}
