package api

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"iter"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/testenv"
)

// A seedEchoForwarder streams one delta for each byte of a text with the request's seed, with random ids as vLLM's are.
// If stallIndex is not 0, it waits for its cancellation before that delta.
type seedEchoForwarder struct{ stallIndex int }

func (f seedEchoForwarder) Forward(ctx context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		workerID, text := strings.ToLower(rand.Text()), "seed "+gjson.GetBytes(req.Body, "seed").Raw
		emit := func(name, members string, finishReason engine.FinishReason) bool {
			frame := engine.Frame{EventName: "response." + name, JSON: fmt.Sprintf(`{"sequence_number":0,"type":"response.%s",%s}`, name, members)}
			return yield(&engine.Event{Kind: engine.EventFrames, Frames: []engine.Frame{frame}, FinishReason: finishReason}, nil)
		}
		response := fmt.Sprintf(`"response":{"id":"resp_%s","created_at":%d,"output":[],"status":`, workerID, workerID[0])
		isOpen := emit("created", response+`"in_progress"}`, "") && emit("in_progress", response+`"in_progress"}`, "")
		for i := 0; isOpen && i < len(text); i++ {
			if i == f.stallIndex && i > 0 {
				<-ctx.Done()
				yield(new(engine.Event), ctx.Err())
				return
			}
			isOpen = emit("output_text.delta", fmt.Sprintf(`"output_index":0,"item_id":"msg_%s","delta":%q`, workerID, text[i:i+1]), "")
		}
		if isOpen {
			emit("completed", response+`"completed"}`, engine.FinishStop)
		}
	}
}

func TestForwardedBackgroundResponseIsReplayedWithItsSeed(t *testing.T) {
	t.Parallel()
	redisURL := testenv.StartRedis(t).URL
	startServer := func(forwarder engine.Forwarder) *fixture {
		server := newBackgroundFixture(t, redisURL, Config{}, nil)
		server.updateModel(func(model *inference.Model) { model.Text, model.Forwarder = nil, forwarder })
		return server
	}
	owner, successor := startServer(seedEchoForwarder{stallIndex: 6}), startServer(seedEchoForwarder{})
	stream := owner.openStream(responsesPath, `{"input":"Hi","background":true,"stream":true}`)
	defer stream.Close()
	reader, delivered := bufio.NewReader(stream), ""
	for strings.Count(delivered, `"delta":`) < 6 {
		delivered += must(reader.ReadString('\n'))
	}
	owner.Abort()
	_, firstData, _ := strings.Cut(delivered, "data: ")
	id := gjson.Get(firstData, "response.id").Str
	resumed := must(successor.client.Do(successor.newRequest(http.MethodGet, responsesPath+"/"+id+"?stream=true", ""))) //nolint:bodyclose // The linter does not follow the response through must.
	defer resumed.Body.Close()
	actual := string(must(io.ReadAll(resumed.Body)))

	assertEqual(t, "the stream starts with the delivered events", strings.HasPrefix(actual, delivered), true)
	var text string
	for i, event := range strings.Split(strings.TrimSpace(actual), "\n\n") {
		_, data, _ := strings.Cut(event, "data: ")
		assertEqual(t, "sequence_number", gjson.Get(data, "sequence_number").Int(), int64(i))
		text += gjson.Get(data, "delta").Str
	}
	if !strings.HasPrefix(text, "seed ") || !strings.Contains(actual, "event: response.completed") {
		t.Errorf("actual stream %s, expected the seed and a completed response", actual)
	}
}
