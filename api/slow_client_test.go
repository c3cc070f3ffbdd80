package api

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"iter"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/queue"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"

	"github.com/tidwall/gjson"
)

// installLongContext serves a model with a long context and slotCount slots, after update has modified it.
func (f *fixture) installLongContext(slotCount int, update func(*inference.Model)) *queue.Queue {
	modelQueue := queue.New(queue.Config{})
	modelQueue.SetCapacity(queue.Capacity{SlotCount: slotCount, PrefillWorkerCount: 1})
	f.updateModel(func(model *inference.Model) {
		model.ContextLen, model.Queue = 1<<20, modelQueue
		update(model)
	})
	return modelQueue
}

// openUnreadResponse posts body, waits for a second without reading, and returns a function that reads the data of all events.
func (f *fixture) openUnreadResponse(body string) (readEvents func() []gjson.Result) {
	conn := f.postRawWithLength(body, len(body))
	time.Sleep(time.Second)
	return func() (events []gjson.Result) {
		conn.(bufferedConn).SetReadBufferSize(1 << 20)
		resp := must(http.ReadResponse(bufio.NewReader(conn), nil)) //nolint:bodyclose // The linter does not follow the response through must.
		defer resp.Body.Close()
		for line := range strings.Lines(string(must(io.ReadAll(resp.Body)))) {
			if data, ok := strings.CutPrefix(line, "data: {"); ok {
				events = append(events, gjson.Parse("{"+data))
			}
		}
		return events
	}
}

func TestUnreadStreamHoldsNoSlotAndIsCompleteLater(t *testing.T) {
	for _, testCase := range []struct {
		name, fields            string
		choiceCount, tokenCount int
		hasHTTPWorkers          bool
		expectsPause            bool
	}{
		{name: "one token", choiceCount: 1, tokenCount: 1},
		{name: "within the backlog", choiceCount: 1, tokenCount: 100},
		{name: "more choices than run at a time", choiceCount: 40, tokenCount: 2},
		{name: "beyond the backlog", choiceCount: 1, tokenCount: 25_000, expectsPause: true},
		{name: "choices beyond the backlog", choiceCount: 33, tokenCount: 800, expectsPause: true},
		{name: "a sequence that may need a replay", fields: `,"presence_penalty":1`, choiceCount: 1, tokenCount: 25_000, hasHTTPWorkers: true},
	} {
		t.Run(testCase.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				expectedText := strings.Repeat("abcdefg", testCase.tokenCount)[:testCase.tokenCount]
				cacheHit := engine.Event{Kind: engine.EventCounters, Counters: engine.Counters{CachedTokens: 1}}
				server := newFixture(t, fake.EmitEvents(fake.EmitText(expectedText), cacheHit))
				modelQueue := server.installLongContext(4, func(model *inference.Model) {
					if testCase.hasHTTPWorkers {
						model.Forwarder = countingForwarder{}
					}
				})
				readEvents := server.openUnreadResponse(fmt.Sprintf(`{"prompt":"a","stream":true,"stream_options":{"include_usage":true},"n":%d,"max_tokens":%d%s}`,
					testCase.choiceCount, testCase.tokenCount, testCase.fields))
				server.assertRunningCount(0)
				assertEqual(t, "slots in use", modelQueue.Stats().Running, 0)

				events, texts := readEvents(), make([][]byte, testCase.choiceCount)
				for _, event := range events[:len(events)-1] {
					choice := event.Get("choices.0")
					texts[choice.Get("index").Int()] = append(texts[choice.Get("index").Int()], choice.Get("text").Str...)
				}
				assertEqual(t, "a choice differs", slices.ContainsFunc(texts, func(text []byte) bool { return string(text) != expectedText }), false)
				usage := events[len(events)-1].Get("usage")
				assertEqual(t, "completion tokens", int(usage.Get("completion_tokens").Int()), testCase.choiceCount*testCase.tokenCount)
				assertEqual(t, "cached tokens", usage.Get("prompt_tokens_details.cached_tokens").Int(), 1)
				requests, _ := server.engine.GetRequests()
				assertEqual(t, "a sequence was paused", len(requests) > testCase.choiceCount, testCase.expectsPause)
			})
		})
	}
}

// A countingForwarder sends frameCount numbered frames of about 1 KB, in one slice that it reuses.
type countingForwarder struct {
	frameCount int
	sentCount  *int
}

func (f countingForwarder) Forward(context.Context, engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		event := engine.Event{Kind: engine.EventFrames, Frames: make([]engine.Frame, 1)}
		for i := range f.frameCount {
			if event.Frames[0].JSON = fmt.Sprintf(`{"index":%d,"padding":"%1000s"}`, i, ""); i == f.frameCount-1 {
				event.FinishReason = engine.FinishStop
			}
			if *f.sentCount++; !yield(&event, nil) {
				return
			}
		}
	}
}

func TestUnreadPassthroughStreamHoldsNoSlotAndABoundedBacklog(t *testing.T) {
	for _, frameCount := range []int{100, 5000} {
		synctest.Test(t, func(t *testing.T) {
			server, sentCount := newFixture(t, nil), 0
			modelQueue := server.installLongContext(1, func(model *inference.Model) {
				model.Text, model.Forwarder = nil, countingForwarder{frameCount, &sentCount}
			})
			readEvents := server.openUnreadResponse(`{"prompt":"a","stream":true}`)
			server.assertRunningCount(0)
			assertEqual(t, "slots in use", modelQueue.Stats().Running, 0)
			if sentCount < 100 || sentCount > 2048 {
				t.Errorf("%d frames were read from the worker, expected 100 to 2048", sentCount)
			}
			events := readEvents()
			assertEqual(t, "event count", len(events), frameCount)
			for i, event := range events {
				if actual := int(event.Get("index").Int()); actual != i {
					t.Fatalf("event %d has index %d", i, actual)
				}
			}
		})
	}
}

func TestDisconnectEndsPausedStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newFixture(t, fake.RepeatEvent(fake.NewTokenEvent("a")))
		body := `{"prompt":"a","stream":true}`
		conn := server.postRawWithLength(body, len(body))
		time.Sleep(time.Second)
		conn.Close()
		assertEqual(t, "the log has code client_gone", strings.Contains(<-server.logLines, `"code":"client_gone"`), true)
		requests, _ := server.engine.GetRequests()
		assertEqual(t, "sequences started", len(requests), 1)
	})
}

// A client's receive window reopens in large steps, so the server sees a steady reader as one that reads in bursts.
func TestReaderAtTheMinimumRateIsNotCutUntilItStops(t *testing.T) {
	const burstBytes, burstInterval = 160 << 10, 70 * time.Second // 2.3 KB/s
	for _, variant := range [][2]string{{"HTTP/1.1", "http"}, {"HTTP/1.1", "https"}, {"HTTP/2.0", "https"}} {
		protocol, scheme := variant[0], variant[1]
		for _, isStreamed := range []bool{false, true} {
			t.Run(fmt.Sprint(protocol, " ", scheme, " stream ", isStreamed), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					server := newFixture(t, fake.EmitTokens())
					httpServer := httptest.NewTestServer(t, server.Server)
					httpServer.EnableHTTP2 = protocol == "HTTP/2.0"
					client := httpServer.Client()
					transport := client.Transport.(*http.Transport)
					transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 16 << 10}
					if scheme == "http" {
						client = server.client
					}
					body := fmt.Sprintf(`{"n":128,"echo":true,"logprobs":20,"stream":%t,"prompt":[%s]}`, isStreamed, joinNumbered("#", 50))
					ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
						if tlsConn, ok := info.Conn.(*tls.Conn); ok && !httpServer.EnableHTTP2 {
							tlsConn.NetConn().(bufferedConn).SetReadBufferSize(4096)
						}
					}})
					resp := must(client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, scheme+"://example.com"+completionsPath, strings.NewReader(body))))) //nolint:bodyclose // The linter does not follow the response through must.
					defer resp.Body.Close()
					assertEqual(t, "protocol", resp.Proto, protocol)
					for range 5 {
						must(io.CopyN(io.Discard, resp.Body, burstBytes))
						time.Sleep(burstInterval)
					}
					assertEqual(t, "requests that have ended", len(server.logLines), 0)
					time.Sleep(2*time.Minute + time.Second - burstInterval)
					if scheme == "https" && !httpServer.EnableHTTP2 {
						time.Sleep(5 * time.Second) // the timeout of crypto/tls for sending close_notify
					}
					assertEqual(t, "requests that have ended", len(server.logLines), 1)
				})
			})
		}
	}
}

// A heapSamplingWriter discards a response, and samples the live heap after every 4 MiB of it.
type heapSamplingWriter struct {
	*httptest.ResponseRecorder
	writtenBytes, maxHeapBytes int
}

func measureLiveHeapBytes() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func (w *heapSamplingWriter) Write(data []byte) (int, error) {
	if w.writtenBytes += len(data); w.writtenBytes%(4<<20) < len(data) {
		w.maxHeapBytes = max(w.maxHeapBytes, measureLiveHeapBytes())
	}
	return len(data), nil
}

func TestLargeEchoIsNeverWhollyInMemory(t *testing.T) {
	for _, isStreamed := range []bool{false, true} {
		server := newFixture(t, fake.EmitTokens())
		server.installLongContext(64, func(*inference.Model) {})
		body := fmt.Sprintf(`{"n":128,"echo":true,"logprobs":20,"max_tokens":0,"stream":%t,"prompt":[%s7]}`, isStreamed, strings.Repeat("7,", 400))
		writer, baseBytes := &heapSamplingWriter{ResponseRecorder: httptest.NewRecorder()}, measureLiveHeapBytes()
		server.ServeHTTP(writer, server.newRequest(http.MethodPost, completionsPath, body))
		if growthBytes := writer.maxHeapBytes - baseBytes; writer.writtenBytes < 8<<20 || growthBytes > 2<<20 {
			t.Errorf("stream %t: the heap grew by %d bytes for a response of %d, expected at most 2 MiB for at least 8 MiB", isStreamed, growthBytes, writer.writtenBytes)
		}
	}
}
