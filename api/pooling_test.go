package api

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
	"kvrelay/engine/queue"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
)

// A fakePoolingForwarder returns [length, 0.5] as an input's vector, in reverse order, and a document's length
// as its score. It counts 3 tokens for each, and ignores every option. If response is set, it returns that instead.
type fakePoolingForwarder struct{ response string }

func (f fakePoolingForwarder) Forward(_ context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	var items []string
	for i, input := range gjson.GetBytes(req.Body, "input").Array() {
		items = slices.Insert(items, 0, fmt.Sprintf(`{"index":%d,"embedding":[%d,0.5]}`, i, max(len(input.Str), len(input.Array()))))
	}
	for i, document := range gjson.GetBytes(req.Body, "documents").Array() {
		items = append(items, fmt.Sprintf(`{"index":%d,"relevance_score":%d}`, i, len(document.Str)))
	}
	if f.response == "" {
		f.response = fmt.Sprintf(`{"data":[%s],"results":[%[1]s],"usage":{"prompt_tokens":%d}}`, strings.Join(items, ","), 3*len(items))
	}
	req.Pin.Claim(&engine.Fingerprint{})
	return func(yield func(*engine.Event, error) bool) {
		yield(&engine.Event{Kind: engine.EventFrames, Frames: []engine.Frame{{JSON: f.response}}, FinishReason: engine.FinishStop}, nil)
	}
}

func newPoolingFixture(t *testing.T, forwarder fakePoolingForwarder) *fixture {
	server := newFixture(t, fake.EmitTokens())
	server.updateModel(func(model *inference.Model) { model.Forwarder = forwarder })
	return server
}

// An interruptedForwarder loses its first worker after that has announced a response of responseBytes.
type interruptedForwarder struct {
	responseBytes int
	onRetry       func()
}

func (f interruptedForwarder) Forward(ctx context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		if err := req.ReserveMemory(f.responseBytes); err != nil {
			yield(new(engine.Event), err)
		} else if yield(&engine.Event{Kind: engine.EventStageStarted}, nil) {
			f.onRetry()
			fakePoolingForwarder{}.Forward(ctx, req)(yield)
		}
	}
}

func TestRetriedBatchHoldsASlotAndItsMemoryIsBounded(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	modelQueue, slotCounts := server.installQueue(queue.Size{Sequences: 10, Tokens: 1000}), make(chan int, 1)
	setResponseBytes := func(responseBytes int) {
		server.updateModel(func(model *inference.Model) {
			model.Queue, model.Forwarder = modelQueue, interruptedForwarder{responseBytes, func() { slotCounts <- modelQueue.Stats().Running }}
		})
	}
	setResponseBytes(1 << 20)
	server.post(engine.PathEmbeddings, `{"input":"Hi"}`).assertOK()
	assertEqual(t, "slots in use during the retry", <-slotCounts, 1)
	setResponseBytes(1 << 40)
	server.post(engine.PathEmbeddings, `{"input":"Hi"}`).assertError(413, "request_too_large")
}

func TestEmbeddingInputFormsAndEncodings(t *testing.T) {
	server := newPoolingFixture(t, fakePoolingForwarder{})
	for body, expectedVectors := range map[string]string{
		`{"input":"abc","user":"u","dimensions":null,"encoding_format":null}`: `[[3,0.5]]`,
		`{"input":["a","abcd"],"dimensions":2.0}`:                             `[[1,0.5],[4,0.5]]`,
		`{"input":[7, 8]}`:                         `[[2,0.5]]`,
		`{"input":[[7,8,9],[0]]}`:                  `[[3,0.5],[1,0.5]]`,
		`{"input":"\ud83d"}`:                       `[[3,0.5]]`,
		`{"input":"a","encoding_format":"base64"}`: `["AACAPwAAAD8="]`, // Python's b64encode(struct.pack("<2f", 1, 0.5))
	} {
		assertEqual(t, body, gjson.Get(server.post(engine.PathEmbeddings, body).assertOK().body, "data.#.embedding").Raw, expectedVectors)
	}
}

func TestRerankSortsTruncatesAndReturnsDocuments(t *testing.T) {
	server := newPoolingFixture(t, fakePoolingForwarder{})
	for fields, expectedResults := range map[string]string{
		`"documents":["a",{"text":"a\"c"}]`:                           `[{"index":1,"relevance_score":3,"document":{"text":"a\"c"}},{"index":0,"relevance_score":1,"document":{"text":"a"}}]`,
		`"documents":["","b","c"],"top_n":2,"return_documents":false`: `[{"index":1,"relevance_score":1},{"index":2,"relevance_score":1}]`,
		`"documents":"ab","top_n":5,"return_documents":false`:         `[{"index":0,"relevance_score":2}]`,
	} {
		assertEqual(t, fields, gjson.Get(server.post(engine.PathRerank, `{"query":"q",`+fields+`}`).assertOK().body, "results").Raw, expectedResults)
	}
}

func TestInvalidPoolingRequestsNameTheField(t *testing.T) {
	server := newPoolingFixture(t, fakePoolingForwarder{})
	for body, expectedText := range map[string]string{
		`{}`: "'input' is required", `{"input":""}`: "'input' must not be empty", `{"input":[]}`: "'input' must not be empty",
		`{"input":["a",""]}`: "'input[1]' must not be empty", `{"input":["a",[1]]}`: "'input[1]' must have the type", `{"input":5}`: "'input' must be a string",
		`{"input":[1,"a"]}`: "'input[1]' must be a token id", `{"input":[[1,-1]]}`: "'input[0][1]' must be a token id",
		`{"input":[{"image_url":"a"}]}`: "'input[0]' must be a string", `{"input":` + buildJSONArray(`"a"`, 2049) + `}`: "2048",
		`{"input":"a","encoding_format":"bytes"}`: "float, base64", `{"input":"a","dimensions":0}`: "'dimensions'",
	} {
		server.post(engine.PathEmbeddings, body).assertError(400, "invalid_value", expectedText)
	}
	for body, expectedText := range map[string]string{
		`{"documents":["a"]}`: "'query' is required", `{"query":"q"}`: "'documents' is required", `{"query":"q","documents":[]}`: "'documents'",
		`{"query":"q","documents":["a",{"text":"a","image":"b"}]}`: "'documents[1]'", `{"query":"q","documents":["a"],"top_n":-1}`: "'top_n'",
		`{"query":"q","documents":` + buildJSONArray(`"a"`, 2049) + `}`: "2048",
	} {
		server.post(engine.PathRerank, body).assertError(400, "invalid_value", expectedText)
	}
	server.post(engine.PathEmbeddings, `{"input":"a","embed_dtype":"fp8_e4m3"}`).assertError(400, "unsupported_parameter", "'embed_dtype'")
	server.post(engine.PathEmbeddings, `{"input":"a","dimensions":1}`).assertError(400, "unsupported_parameter", "2 dimensions")
	server.post(engine.PathEmbeddings, `{"input":"a","model":"other"}`).assertError(404, "model_not_found")
}

func TestNativeModelRejectsPoolingRequests(t *testing.T) {
	server := newFixture(t, fake.EmitTokens())
	server.post(engine.PathEmbeddings, `{"input":"a"}`).assertError(400, "invalid_request", "cannot compute embeddings")
	server.post(engine.PathRerank, `{"query":"a","documents":["a"]}`).assertError(400, "invalid_request", "cannot rerank")
}

func TestMalformedVectorsAreNeverReturned(t *testing.T) {
	for _, lastItem := range []string{``, `,{"index":0,"embedding":[1,2]}`, `,{"index":1,"embedding":[1]}`, `,{"index":1,"embedding":[1,null]}`, `,{"index":1}`} {
		server := newPoolingFixture(t, fakePoolingForwarder{`{"data":[{"index":0,"embedding":[1,2]}` + lastItem + `]}`})
		server.post(engine.PathEmbeddings, `{"input":["a","b"]}`).assertError(500, "internal_error")
	}
}
