package api

import (
	"context"
	"fmt"
	"io"
	"iter"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
)

// newSmallMemoryFixture returns a fixture in which a request may reserve a few MiB.
func newSmallMemoryFixture(t *testing.T, script fake.Script) *fixture {
	server := newFixtureWithConfig(t, Config{MemoryLimitBytes: 1}, script)
	server.installLongContext(64, func(*inference.Model) {})
	return server
}

func TestResponseThatCanNeverFitIsRejectedBeforeItRuns(t *testing.T) {
	server := newSmallMemoryFixture(t, fake.EmitText("a"))
	for _, body := range []string{
		`{"prompt":"a","n":128,"logprobs":0,"max_tokens":30000,"ignore_eos":true}`,
		`{"prompt":"a","n":128,"logprobs":0,"max_tokens":30000,"min_tokens":30000}`,
		`{"echo":true,"logprobs":20,"stream":true,"prompt":[` + strings.Repeat("7,", 150_000) + `7]}`,
	} {
		assertEqual(t, "status", server.post(completionsPath, body).status, http.StatusRequestEntityTooLarge)
	}
	requests, _ := server.engine.GetRequests()
	assertEqual(t, "sequences started", len(requests), 0)
	// The context would allow a response that is thousands of times too large.
	server.post(chatPath, `{`+helloMessages+`,"n":8,"logprobs":true,"top_logprobs":20}`).assertOK()
}

func TestAdmittedResponsesWaitForMemoryAndComplete(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const requestCount, tokenCount = 8, 40_000
		gate := make(chan struct{})
		server := newSmallMemoryFixture(t, fake.WaitForGate(gate, fake.EmitText(strings.Repeat("a", tokenCount))))
		tokenCounts := make(chan int)
		for range requestCount {
			go func() {
				body := server.openStream(completionsPath, fmt.Sprintf(`{"prompt":"a","logprobs":0,"max_tokens":%d}`, tokenCount))
				defer body.Close()
				time.Sleep(10 * time.Second)
				tokenCounts <- strings.Count(string(must(io.ReadAll(body))), `{"a":`)
			}()
		}
		synctest.Wait()
		close(gate)
		startTime := time.Now()
		for range requestCount {
			assertEqual(t, "token count", <-tokenCounts, tokenCount)
		}
		assertEqual(t, "a response waited for another to be read", time.Since(startTime) >= 20*time.Second, true)
	})
}

// Each response needs about 13 MiB, which is over half of what one request may reserve.
func TestAdmittedResponsesNearTheRequestBoundComplete(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const requestCount, tokenCount = 2, 55_000
		gate := make(chan struct{})
		server := newSmallMemoryFixture(t, fake.WaitForGate(gate, fake.EmitText(strings.Repeat("a", tokenCount))))
		results := make(chan string)
		for range requestCount {
			go func() {
				body := server.openStream(completionsPath, fmt.Sprintf(`{"prompt":"a","logprobs":20,"max_tokens":%d}`, tokenCount))
				defer body.Close()
				time.Sleep(10 * time.Second)
				results <- gjson.GetBytes(must(io.ReadAll(body)), "[usage.completion_tokens,error.message]").Raw
			}()
		}
		synctest.Wait()
		close(gate)
		for range requestCount {
			assertEqual(t, "token count and error", <-results, fmt.Sprintf("[%d]", tokenCount))
		}
	})
}

// A reservingForwarder reserves 15 MiB, and sends its only frame when gate is closed.
type reservingForwarder struct{ gate <-chan struct{} }

func (f reservingForwarder) Forward(_ context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		time.Sleep(time.Second) // All requests are admitted first.
		err := req.ReserveMemory(15 << 20)
		<-f.gate
		yield(&engine.Event{Kind: engine.EventFrames, Frames: []engine.Frame{{JSON: `{}`}}, FinishReason: engine.FinishStop}, err)
	}
}

func TestPassthroughStreamHoldsNoSlotWhileItWaitsForMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, gate, responses := newSmallMemoryFixture(t, nil), make(chan struct{}), make(chan string)
		modelQueue := server.installLongContext(3, func(model *inference.Model) { model.Text, model.Forwarder = nil, reservingForwarder{gate} })
		for range 3 {
			go func() {
				body := server.openStream(completionsPath, `{"prompt":"a","stream":true}`)
				defer body.Close()
				responses <- string(must(io.ReadAll(body)))
			}()
		}
		time.Sleep(2 * time.Second)
		assertEqual(t, "slots of the streams within and over the bound", modelQueue.Stats().Running, 2)
		close(gate)
		for range 3 {
			assertEqual(t, "the stream is complete", strings.Contains(<-responses, "[DONE]"), true)
		}
	})
}
