package api

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/inference/fake"
)

// assertStreamAborted checks that a stream ended with an error event that has code, and an aborted connection.
func (r *response) assertStreamAborted(code string) {
	r.t.Helper()
	r.assertError(http.StatusOK, code)
	assertEqual(r.t, "[DONE] and truncation", jsonArray{r.hasDoneEvent, r.isTruncated}, jsonArray{false, true})
}

// postRawWithLength writes a POST to a raw connection. body may be shorter than length, its Content-Length.
func (f *fixture) postRawWithLength(body string, length int) net.Conn {
	conn := f.openConnection()
	must(fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", completionsPath, length, body))
	return conn
}

func TestEngineErrorsMapToStatusAndCode(t *testing.T) {
	for _, testCase := range []struct {
		name       string
		script     fake.Script
		status     int
		code       string
		retryAfter string
	}{
		{"busy", fake.ReturnError(fmt.Errorf("10.1.2.3: %w", engine.ErrBusy)), 503, "overloaded", "1"},
		{"stopped", fake.ReturnError(fmt.Errorf("10.1.2.3: %w", engine.ErrStopped)), 503, "shutting_down", "1"},
		{"invalid", fake.ReturnError(fmt.Errorf("10.1.2.3: %w", engine.ErrInvalid)), 400, "invalid_request", ""},
		{"unclassified error", fake.ReturnError(errors.New("dial 10.1.2.3")), 500, "internal_error", ""},
		{"cancelled inside the engine", fake.ReturnError(context.Canceled), 500, "internal_error", ""},
		{"no finish reason", func(context.Context, engine.Request, func(*engine.Event, error) bool) {}, 500, "internal_error", ""},
		{"panic", func(context.Context, engine.Request, func(*engine.Event, error) bool) { panic("a bug") }, 500, "internal_error", ""},
	} {
		t.Run(testCase.name, func(t *testing.T) {
			runOnEachEndpoint(t, func(t *testing.T, path string, buildBody func(string) string) {
				choiceCountField, expectedFrameCount := `,"n":2`, 2
				if path == responsesPath {
					choiceCountField, expectedFrameCount = "", 6
				}
				failsBeforeToken := newFixture(t, fake.EmitEvents(testCase.script, fake.NewStageEvent(engine.Prefill, "p")))
				failsAfterToken := newFixture(t, fake.EmitEvents(testCase.script, fake.NewTokenEvent("a")))
				for _, resp := range []*response{failsBeforeToken.post(path, buildBody(`"stream":true`+choiceCountField)), failsAfterToken.post(path, buildBody(""))} {
					resp.assertError(testCase.status, testCase.code)
					assertEqual(t, "Retry-After", resp.header.Get("Retry-After"), testCase.retryAfter)
					assertEqual(t, "an address in "+resp.body, strings.Contains(resp.body, "10.1.2.3"), false)
				}
				resp := failsAfterToken.post(path, buildBody(`"stream":true`))
				resp.assertStreamAborted(testCase.code)
				assertEqual(t, "frames", len(resp.frames), expectedFrameCount)
			})
		})
	}
}

func TestFailedChoiceCancelsOtherChoices(t *testing.T) {
	server := newFixture(t, func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		if req.Choice == 2 {
			fake.ReturnError(engine.ErrBusy)(ctx, req, yield)
		} else {
			fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a"), fake.NewTokenEvent("b"))(ctx, req, yield)
		}
	})
	server.post(completionsPath, `{"prompt":"a","n":100}`).assertError(503, "overloaded")
	_, runningCount := server.engine.GetRequests()
	assertEqual(t, "sequences running", runningCount, 0)
}

func TestIdleStreamSendsKeepAliveComments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		firstTokenGate, secondTokenGate := make(chan struct{}), make(chan struct{})
		time.AfterFunc(100*time.Second, func() { close(firstTokenGate) })
		time.AfterFunc(114*time.Second, func() { close(secondTokenGate) })
		server := newFixture(t, fake.WaitForGate(firstTokenGate, fake.EmitEvents(fake.WaitForGate(secondTokenGate, fake.EmitTokens()), fake.NewTokenEvent("a"))))
		nonStreamed := server.postAsync(chatPath, `{`+helloMessages+`}`)

		resp := server.post(chatPath, `{`+helloMessages+`,"stream":true}`).assertOK()
		if !strings.HasPrefix(resp.body, strings.Repeat(": ping\n", 6)+"data: ") || strings.Count(resp.body, "ping") != 6 {
			t.Errorf("expected six pings before the first chunk:\n%s", resp.body)
		}
		resp.assertEachFrame("choices.0.delta", jsonObject{"role": "assistant", "content": "a"}, jsonObject{})
		(<-nonStreamed).assertOK().assertField("choices.0.message.content", "a")
	})
}

func TestFirstTokenIsFlushedImmediately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, startTime := newFixture(t, fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a"))), time.Now()
		body := server.openStream(completionsPath, `{"prompt":"a","stream":true}`)
		defer body.Close()
		line := must(bufio.NewReader(body).ReadString('\n'))
		assertEqual(t, "the token is in "+line, strings.Contains(line, `"text":"a"`), true)
		assertEqual(t, "elapsed time", time.Since(startTime), 0)
	})
}

func TestBurstIsFlushedWithoutFurtherToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, startTime := newFixture(t, fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a"), fake.NewTokenEvent(`"`), fake.NewTokenEvent("\x00"))), time.Now()
		body := server.openStream(completionsPath, `{"prompt":"a","stream":true}`)
		defer body.Close()
		events := bufio.NewReader(body)
		for _, text := range []string{`"a"`, `"\""`, `"\u0000"`} {
			event := must(events.ReadString('\n')) + must(events.ReadString('\n'))
			assertEqual(t, text+" is in "+event, strings.HasSuffix(event, `"text":`+text+`,"logprobs":null,"finish_reason":null}]}`+"\n\n"), true)
		}
		assertEqual(t, "elapsed time", time.Since(startTime), 0)
	})
}

func TestDisconnectCancelsSequences(t *testing.T) {
	for name, script := range map[string]fake.Script{
		"queued": fake.BlockUntilCancelled(), "in prefill": fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewStageEvent(engine.Prefill, "p")), "decoding": fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a")),
	} {
		for _, stream := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " stream ", stream), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					server := newFixture(t, script)
					body := fmt.Sprintf(`{"prompt":["a","b"],"n":2,"stream":%t}`, stream)
					conn := server.postRawWithLength(body, len(body))
					go func() { _, _ = io.Copy(io.Discard, conn) }()
					server.assertRunningCount(2)
					conn.Close()
					server.assertRunningCount(0)
					assertEqual(t, "the log has code client_gone", strings.Contains(<-server.logLines, `"code":"client_gone"`), true)
				})
			})
		}
	}
}

func TestWriteTimeoutCancelsSequence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixture(t, fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a")))
		body := `{"prompt":"a","stream":true}`
		server.postRawWithLength(body, len(body))
		time.Sleep(29 * time.Second)
		server.assertRunningCount(1)
		time.Sleep(2 * time.Second)
		server.assertRunningCount(0)
	})
}

func TestSlowReaderReceivesLongResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixture(t, fake.EmitTokens())
		body := server.openStream(completionsPath, `{"n":128,"echo":true,"logprobs":20,"prompt":[1,2,3,4,5,6,7,8,9,10]}`)
		defer body.Close()
		startTime := time.Now()
		var err error
		for err == nil {
			time.Sleep(10 * time.Second)
			_, err = io.CopyN(io.Discard, body, 32<<10)
		}
		if !errors.Is(err, io.EOF) || time.Since(startTime) < time.Minute {
			t.Errorf("the body ended after %v with %v", time.Since(startTime), err)
		}
	})
}

func TestSlowRequestBodyTimesOut(t *testing.T) {
	for status, cfg := range map[int]Config{408: {}, 401: {Keys: []string{"k"}}} {
		synctest.Test(t, func(t *testing.T) {
			server, startTime := newFixtureWithConfig(t, cfg, fake.EmitTokens()), time.Now()
			rawResponse := string(must(io.ReadAll(server.postRawWithLength(`{"pro`, 100))))
			// A rejected request is answered after 100 ms, and closed after 2 s without data.
			assertEqual(t, "elapsed time", time.Since(startTime), map[int]time.Duration{408: time.Minute, 401: 2100 * time.Millisecond}[status])
			if !strings.HasPrefix(rawResponse, fmt.Sprint("HTTP/1.1 ", status)) {
				t.Errorf("actual response %q, expected status %d", rawResponse, status)
			}
		})
	}
}

func TestLoadDrainAndAbortLifecycle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newLoadingFixture(t, Config{}, fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a")))
		server.get("/health").assertOK()
		for _, resp := range []*response{server.get("/ready"), server.get("/v1/models"), server.post(completionsPath, `{"prompt":"a"}`)} {
			assertEqual(t, "Retry-After", resp.assertError(503, "loading").header.Get("Retry-After"), "1")
		}

		server.SetModels(fake.NewModel(server.engine))
		server.get("/ready").assertOK()
		server.sendRequest(server.newRequest(http.MethodHead, "/ready", "")).assertOK()
		nonStreamed := server.postAsync(completionsPath, `{"prompt":"a"}`)

		server.Drain()
		server.get("/ready").assertError(503, "draining")
		server.get("/health").assertOK()
		streamed := server.postAsync(chatPath, `{`+helloMessages+`,"stream":true}`)
		server.assertRunningCount(2)

		server.Abort()
		(<-nonStreamed).assertError(503, "shutting_down")
		(<-streamed).assertStreamAborted("shutting_down")
		server.post(completionsPath, `{"prompt":"a","stream":true}`).assertError(503, "shutting_down")
		server.assertRunningCount(0)
	})
}
