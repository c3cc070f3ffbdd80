package native_test

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"kvrelay/engine"
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/sample"
	"kvrelay/internal/grammar"
	"kvrelay/internal/testenv"
	"kvrelay/internal/tokenizer"
)

var allSchemasFlag = flag.Bool("all-schemas", false, "sample the real model 10 times for each of 20 schemas, which takes minutes")

type schemaTask struct {
	Name           string           `json:"name"`
	Prompt         string           `json:"ask"`
	Schema         jsontext.Value   `json:"schema"`
	ValidDocuments []jsontext.Value `json:"valid"`
}

func readSchemaTasks(tb testing.TB) (tasks []schemaTask) {
	tb.Helper()
	data, err := os.ReadFile("../../internal/grammar/testdata/schemas.json")
	if err == nil {
		err = json.Unmarshal(data, &tasks)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return tasks
}

// validate checks text against task.Schema with an independent implementation of JSON Schema.
func (task schemaTask) validate(text string) error {
	compiler := jsonschema.NewCompiler()
	compiler.AssertFormat()
	source, err := jsonschema.UnmarshalJSON(strings.NewReader(string(task.Schema)))
	if err == nil {
		err = compiler.AddResource("mem:schema", source)
	}
	if err != nil {
		return err
	}
	schema, err := compiler.Compile("mem:schema")
	if err != nil {
		return err
	}
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(text))
	if err != nil {
		return err
	}
	return schema.Validate(document)
}

func TestRealModelFollowsSchemas(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the real model")
	}
	fixture := newGrammarFixture(t, testenv.DownloadDefaultModel(t))
	nativeEngine, tasks, sampleCount := fixture.startEngine(), readSchemaTasks(t), 10
	if !*allSchemasFlag {
		tasks, sampleCount = tasks[:4], 1
	}
	outputs := make([]generationOutput, len(tasks)*sampleCount)
	var requestGroup sync.WaitGroup
	for i := range outputs {
		task := tasks[i/sampleCount]
		req := fixture.buildRequest(task.Prompt+" Answer in JSON.", fixture.compileSchema(task.Schema), 512)
		req.Seed = uint64(i)
		requestGroup.Go(func() { outputs[i] = fixture.runStage(nativeEngine, &req) })
	}
	requestGroup.Wait()

	stoppedCount, tokenCount := 0, 0
	for i, output := range outputs {
		task := tasks[i/sampleCount]
		if tokenCount += len(output.tokens); i%sampleCount == 0 || output.finishReason != engine.FinishStop {
			t.Logf("%s, %s: %.200q", task.Name, output.finishReason, output.text)
		}
		if output.finishReason == engine.FinishStop {
			stoppedCount, output.err = stoppedCount+1, task.validate(output.text)
		}
		if output.err != nil {
			t.Errorf("%s: %q: %v", task.Name, output.text, output.err)
		}
	}
	t.Logf("%d of %d ended with stop, in %d tokens", stoppedCount, len(outputs), tokenCount)
	if stoppedCount*10 < len(outputs)*9 {
		t.Error("fewer than 90% of the outputs finished with stop")
	}
}

// BenchmarkGrammarDecode alternately generates the same number of tokens with the default model,
// with a schema whose masks are cached and without a schema.
func BenchmarkGrammarDecode(b *testing.B) {
	fixture := newGrammarFixture(b, testenv.DownloadDefaultModel(b))
	tasks := readSchemaTasks(b)
	nativeEngine, task := fixture.startEngine(), tasks[slices.IndexFunc(tasks, func(t schemaTask) bool { return t.Name == "steps" })]
	constrainedRequest := fixture.buildRequest(task.Prompt, fixture.compileSchema(task.Schema), 64)
	unconstrainedRequest := constrainedRequest
	measureRequest := func(req engine.Request) (tokenCount int, elapsed time.Duration) {
		start := time.Now()
		return len(fixture.runStage(nativeEngine, &req).tokens), time.Since(start)
	}
	tokenCount, _ := measureRequest(constrainedRequest)
	unconstrainedRequest.Grammar, unconstrainedRequest.StopIDs, unconstrainedRequest.MaxLen = nil, nil, len(unconstrainedRequest.Prompt)+tokenCount
	var constrainedTimes, unconstrainedTimes []time.Duration
	for b.Loop() {
		_, constrainedTime := measureRequest(constrainedRequest)
		_, unconstrainedTime := measureRequest(unconstrainedRequest)
		constrainedTimes, unconstrainedTimes = append(constrainedTimes, constrainedTime), append(unconstrainedTimes, unconstrainedTime)
	}
	b.ReportMetric(slices.Min(constrainedTimes).Seconds()*1e3/float64(tokenCount), "ms/token-with")
	b.ReportMetric(slices.Min(unconstrainedTimes).Seconds()*1e3/float64(tokenCount), "ms/token-without")
}

// BenchmarkGrammarSample measures the per-token overhead of a grammar whose masks are cached, with
// Qwen3's vocabulary.
func BenchmarkGrammarSample(b *testing.B) {
	qwenTokenizer, err := tokenizer.Load(filepath.Join(testenv.FetchTokenizerDirectory(b, "qwen3"), "tokenizer.json"))
	if err != nil {
		b.Fatal(err)
	}
	fixture, task := &grammarFixture{tb: b}, readSchemaTasks(b)[0]
	compiled, err := grammar.Compile(fixture.compileSchema(task.Schema))
	if err != nil {
		b.Fatal(err)
	}
	vocabulary, ids := grammar.NewVocabulary(qwenTokenizer), qwenTokenizer.Encode(string(task.ValidDocuments[0]), false)
	logits, workspace := make([]float32, 151936), sample.NewWorkspace(kernel.ListAvailable()[0])
	sampler := sample.New(&engine.Request{Sampling: engine.Sampling{Temperature: 1}})
	for name, sampleToken := range map[string]func(matcher *grammar.Matcher, id int32){
		"without": func(*grammar.Matcher, int32) { sampler.Sample(workspace, logits, 0) },
		"with": func(matcher *grammar.Matcher, id int32) {
			sampler.SampleMasked(workspace, logits, 0, matcher.GetAllowedTokens(), matcher.IsAccepting())
			matcher.AcceptToken(id)
			matcher.IsDone()
		},
	} {
		sampleDocument := func() {
			matcher, err := vocabulary.NewMatcher(compiled)
			if err != nil {
				b.Fatal(err)
			}
			for _, id := range ids {
				sampleToken(matcher, id)
			}
		}
		sampleDocument()
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				sampleDocument()
			}
			b.ReportMetric(b.Elapsed().Seconds()*1e6/float64(b.N*len(ids)), "µs/token")
		})
	}
}
