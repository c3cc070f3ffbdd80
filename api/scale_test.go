package api

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"

	"kvrelay/internal/inference/fake"

	"github.com/rs/zerolog"
)

// A workload is a request body and a model output that grow with size. Size 1 is typical.
type workload struct {
	name, path string
	buildInput func(size int) (body, output string)
}

func joinNumbered(format string, count int) string {
	items := make([]string, count)
	for i := range items {
		items[i] = strings.ReplaceAll(format, "#", fmt.Sprint(i))
	}
	return strings.Join(items, ",")
}

func getWorkloads() []workload {
	fillerText := strings.Repeat("some words ", 20)
	buildSchema := func(propertyCount int) string {
		return `{"type":"object","additionalProperties":false,"properties":{` + joinNumbered(`"p#":{"enum":["a#","b"]}`, propertyCount) + `},"required":[` + joinNumbered(`"p#"`, propertyCount) + `]}`
	}
	return []workload{
		{"messages", chatPath, func(size int) (string, string) {
			return `{"messages":[` + joinNumbered(`{"role":"user","content":"`+fillerText+`"}`, 100*size) + `]}`, ""
		}},
		{"items", responsesPath, func(size int) (string, string) {
			return `{"input":[` + joinNumbered(`{"type":"function_call","name":"f","arguments":"{\"a\":#}"},{"type":"function_call_output","output":"`+fillerText+`"}`, 50*size) + `]}`, ""
		}},
		{"strict_tools", chatPath, func(size int) (string, string) {
			return `{` + helloMessages + `,"tools":[` + joinNumbered(`{"type":"function","function":{"name":"f#","strict":true,"parameters":`+buildSchema(5)+`}}`, 20*size) + `]}`, ""
		}},
		{"schema", responsesPath, func(size int) (string, string) {
			return `{"input":"a","text":{"format":{"type":"json_schema","schema":` + buildSchema(50*size) + `}}}`, ""
		}},
		{"arguments", chatPath, func(size int) (string, string) {
			return `{` + helloMessages + `,` + chatTools + `}`, strings.Replace(weatherCall, "Lim", strings.Repeat(fillerText, 10*size), 1)
		}},
		{"whitespace", chatPath, func(size int) (string, string) {
			return `{` + helloMessages + `,` + chatTools + `}`, "a" + strings.Repeat(" ", 2000*size)
		}},
		{"streamed_calls", responsesPath, func(size int) (string, string) {
			return `{"input":"a","stream":true,` + responsesTools + `}`, strings.Repeat(weatherCall, 20*size)
		}},
	}
}

// newRunner returns a function that serves the workload once.
func (workload workload) newRunner(tb testing.TB, size int) func() {
	body, output := workload.buildInput(size)
	server, model := New(Config{Log: zerolog.Nop()}), fake.NewModel(&fake.Engine{TB: tb, Script: fake.EmitText(output)})
	model.ContextLen = 1 << 20
	server.SetModels(model)
	requestCount := 0
	return func() {
		// The salt is part of the grammar cache's key, so each request compiles its grammar.
		requestCount++
		saltedBody := io.MultiReader(strings.NewReader(fmt.Sprintf(`{"cache_salt":"%d",`, requestCount)), strings.NewReader(body[1:]))
		w := httptest.NewRecorder()
		server.ServeHTTP(w, httptest.NewRequest(http.MethodPost, workload.path, saltedBody))
		if w.Code != http.StatusOK {
			tb.Fatalf("%d %s", w.Code, w.Body)
		}
	}
}

func TestMemoryGrowsLinearly(t *testing.T) {
	for _, workload := range getWorkloads() {
		measureAllocatedBytes := func(size int) uint64 {
			runWorkload := workload.newRunner(t, size)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			runWorkload()
			runtime.ReadMemStats(&after)
			return after.TotalAlloc - before.TotalAlloc
		}
		// The bound is twice the scale factor, to allow for buffers that grow by doubling.
		if baseBytes, scaledBytes := measureAllocatedBytes(1), measureAllocatedBytes(10); scaledBytes > 20*baseBytes {
			t.Errorf("%s: %d bytes, and %d at ten times the size", workload.name, baseBytes, scaledBytes)
		}
	}
}

func BenchmarkScale(b *testing.B) {
	for _, workload := range getWorkloads() {
		for _, size := range []int{1, 10} {
			b.Run(fmt.Sprintf("%s/%dx", workload.name, size), func(b *testing.B) {
				runWorkload := workload.newRunner(b, size)
				b.ReportAllocs()
				for b.Loop() {
					runWorkload()
				}
			})
		}
	}
}
