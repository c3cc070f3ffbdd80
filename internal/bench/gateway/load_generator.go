package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sync/errgroup"

	"kvrelay/internal/bench/stats"
)

const (
	// startupTimeout limits the wait for a gateway to connect to the engines.
	startupTimeout = 30 * time.Second
	// maxOpeningStreams limits the streams in measureMemory that have not yet received their first token.
	maxOpeningStreams = 64
)

// A loadGenerator sends the client requests.
type loadGenerator struct {
	*options
	client      *http.Client
	rng         *rand.Rand
	promptWords []string
}

func newLoadGenerator(opts *options, engines *fakeEngines) *loadGenerator {
	generator := &loadGenerator{options: opts, client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: opts.StreamCount}}, rng: rand.New(rand.NewPCG(1, 0))}
	for tokenID := range int32(engines.tokenizer.Size()) {
		if tokenText := string(engines.tokenizer.Bytes(tokenID)); strings.HasPrefix(tokenText, " ") && strings.TrimFunc(tokenText[1:], isLowercaseLetter) == "" {
			generator.promptWords = append(generator.promptWords, tokenText)
		}
	}
	return generator
}

func isLowercaseLetter(r rune) bool { return 'a' <= r && r <= 'z' }

// A target is a gateway under test.
type target struct {
	name, url         string
	process           procfs.Proc
	idleResidentBytes int // resident memory before the first round
}

// connectTarget parses arg as NAME=URL,PID and waits until that gateway serves a request.
func (g *loadGenerator) connectTarget(ctx context.Context, arg string) (*target, error) {
	name, urlAndPID, _ := strings.Cut(arg, "=")
	url, pidText, _ := strings.Cut(urlAndPID, ",")
	pid, err := strconv.Atoi(pidText)
	if err != nil {
		return nil, errors.New("expected NAME=URL,PID")
	}
	gateway := &target{name: name, url: strings.TrimSuffix(url, "/")}
	if gateway.process, err = procfs.NewProc(pid); err != nil {
		return nil, err
	}
	for startTime := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		if err := g.sendChatRequest(ctx, gateway.url, g.buildRequestBody(1, false), 1, nil); err == nil {
			break
		} else if time.Since(startTime) > startupTimeout {
			return nil, err
		}
	}
	stat, err := gateway.process.Stat()
	gateway.idleResidentBytes = stat.ResidentMemory()
	return gateway, err
}

func (g *loadGenerator) usesResponses() bool {
	return g.Endpoint == "responses" || g.Endpoint == "background"
}

// buildRequestBody returns a request of random words. The messages after the first have escapes, as code has. Only a stream uses --endpoint.
func (g *loadGenerator) buildRequestBody(tokenCount int, isStreaming bool) []byte {
	const bodySuffix, messageBytes = `"}]}`, 1024
	body := fmt.Appendf(nil, `{"model":%q,"max_tokens":%d,"stream":%t,"messages":[{"role":"user","content":"`, g.Model, tokenCount, isStreaming)
	if isStreaming && g.usesResponses() {
		body = fmt.Appendf(nil, `{"model":%q,"max_output_tokens":%d,"stream":true,"background":%t,"input":[{"role":"user","content":"`, g.Model, tokenCount, g.Endpoint == "background")
	}
	for messageCount := 1; len(body) < g.RequestBytes-len(bodySuffix); {
		if len(body) >= messageCount*messageBytes {
			body = fmt.Appendf(body, `"},{"role":%q,"content":"`, []string{"user", "assistant"}[messageCount%2])
			messageCount++
		} else if messageCount > 1 && g.rng.IntN(4) == 0 {
			body = append(body, []string{`\n`, `\"`}[g.rng.IntN(2)]...)
		}
		body = append(body, g.promptWords[g.rng.IntN(len(g.promptWords))]...)
	}
	return append(body, bodySuffix...)
}

// sendChatRequest calls onToken, if it is not nil, after each token with the number of tokens received.
// It returns an error unless the response has tokenCount tokens.
func (g *loadGenerator) sendChatRequest(ctx context.Context, url string, body []byte, tokenCount int, onToken func(int)) error {
	path, tokenField := "/v1/chat/completions", []byte(`"content":"`+outputText+`"`)
	if g.usesResponses() && bytes.Contains(body, []byte(`"input":`)) {
		path, tokenField = "/v1/responses", []byte(`"delta":"`+outputText+`"`)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := g.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		errorBody, _ := io.ReadAll(io.LimitReader(resp.Body, 300))
		return fmt.Errorf("response status %d, expected 200: %s", resp.StatusCode, errorBody)
	}
	scanner, receivedCount := bufio.NewScanner(resp.Body), 0
	for scanner.Scan() {
		if bytes.Contains(scanner.Bytes(), tokenField) {
			if receivedCount++; onToken != nil {
				onToken(receivedCount)
			}
		}
	}
	if scanner.Err() == nil && receivedCount != tokenCount {
		return fmt.Errorf("received %d tokens, expected %d", receivedCount, tokenCount)
	}
	return scanner.Err()
}

// measureCPU returns the gateway's user and system CPU time per token in microseconds, including request setup and teardown.
func (g *loadGenerator) measureCPU(ctx context.Context, gateway *target) ([]float64, error) {
	statBefore, err := gateway.process.Stat()
	if err != nil {
		return nil, err
	}
	streams, ctx := errgroup.WithContext(ctx)
	for range g.StreamCount {
		body := g.buildRequestBody(g.TokenCount, true)
		streams.Go(func() error { return g.sendChatRequest(ctx, gateway.url, body, g.TokenCount, nil) })
	}
	if err := streams.Wait(); err != nil {
		return nil, err
	}
	statAfter, err := gateway.process.Stat()
	return []float64{1e6 * (statAfter.CPUTime() - statBefore.CPUTime()) / float64(g.StreamCount*g.TokenCount)}, err
}

// measureLatency returns the p50 and p99 latency in microseconds of non-streamed one-token requests
// through the gateway, minus the same quantile of requests sent directly to an engine.
func (g *loadGenerator) measureLatency(ctx context.Context, gateway *target) ([]float64, error) {
	var latencies [2][]float64
	for i, url := range []string{gateway.url, fmt.Sprint("http://127.0.0.1:", g.FirstPort)} {
		for range g.RequestCount {
			body, startTime := g.buildRequestBody(1, false), time.Now()
			if err := g.sendChatRequest(ctx, url, body, 1, nil); err != nil {
				return nil, err
			}
			latencies[i] = append(latencies[i], 1e6*time.Since(startTime).Seconds())
		}
	}
	return []float64{
		stats.ComputeQuantile(latencies[0], 0.5) - stats.ComputeQuantile(latencies[1], 0.5),
		stats.ComputeQuantile(latencies[0], 0.99) - stats.ComputeQuantile(latencies[1], 0.99),
	}, nil
}

// measureMemory returns the growth of resident memory per stream in KB. It samples while all streams
// are receiving tokens, so the result includes uncollected garbage.
func (g *loadGenerator) measureMemory(ctx context.Context, gateway *target) ([]float64, error) {
	const maxTokens = contextLen / 2
	ctx, cancel := context.WithCancel(ctx)
	streams, ctx := errgroup.WithContext(ctx)
	defer func() {
		cancel()
		_ = streams.Wait()
	}()
	openingStreams, readyStreams := make(chan struct{}, maxOpeningStreams), make(chan struct{}, g.StreamCount)
	for range g.StreamCount {
		select {
		case openingStreams <- struct{}{}:
		case <-ctx.Done():
			return nil, streams.Wait()
		}
		body := g.buildRequestBody(maxTokens, true)
		streams.Go(func() error {
			err := g.sendChatRequest(ctx, gateway.url, body, maxTokens, func(receivedCount int) {
				if receivedCount == 1 {
					<-openingStreams
				}
				if receivedCount == g.TokenCount {
					readyStreams <- struct{}{}
				}
			})
			return errors.Join(errors.New("stream ended before memory was measured"), err)
		})
	}
	for range g.StreamCount {
		select {
		case <-readyStreams:
		case <-ctx.Done():
			return nil, streams.Wait()
		}
	}
	stat, err := gateway.process.Stat()
	return []float64{float64(stat.ResidentMemory()-gateway.idleResidentBytes) / 1000 / float64(g.StreamCount)}, err
}
