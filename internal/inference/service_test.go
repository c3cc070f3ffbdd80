package inference_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/internal/chat"
	"kvrelay/internal/inference"
	"kvrelay/internal/inference/fake"
	"kvrelay/internal/quota"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A recordingEncoder records the content of each call.
type recordingEncoder struct {
	deltaTexts   []string
	finishReason engine.FinishReason
	results      []inference.Result
}

func (e *recordingEncoder) WriteDelta(delta inference.Delta) error {
	e.deltaTexts = append(e.deltaTexts, delta.JoinText(chat.Content))
	return nil
}

func (e *recordingEncoder) WriteResult(last inference.Delta, result inference.Result) error {
	e.finishReason, e.results = last.FinishReason, append(e.results, result)
	return nil
}

func newService(t *testing.T, script fake.Script) (*inference.Service, *fake.Engine) {
	service, backend := inference.NewService(inference.Config{}), &fake.Engine{TB: t, Script: script}
	service.SetModels(fake.NewModel(backend))
	return service, backend
}

func newChatRequest(t *testing.T, service *inference.Service, limits quota.Limits) *inference.Request {
	t.Helper()
	caller := inference.Caller{Tenant: "tenant", Limits: limits, ArrivalTime: time.Now()}
	req, err := inference.NewRequest(caller, service.GetModels().GetModel(fake.ModelName), inference.Options{})
	if err != nil {
		t.Fatal(err)
	}
	if err := req.SetChat(&inference.ChatRequest{Messages: []chat.Message{{Role: "user", Content: "Hi"}}}); err != nil {
		t.Fatal(err)
	}
	return req
}

func TestGenerateNeedsNoHTTPRequest(t *testing.T) {
	service, backend := newService(t, fake.EmitEvents(fake.EmitText("Yes"), fake.NewStageEvent(engine.Decode, "worker")))
	var encoder recordingEncoder
	if err := service.Generate(t.Context(), newChatRequest(t, service, quota.Limits{}), &encoder); err != nil {
		t.Fatal(err)
	}
	expectedPrompt := fake.EncodeText("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
	if diff := cmp.Diff(expectedPrompt, backend.GetLastRequest().Prompt); diff != "" {
		t.Errorf("prompt (-expected +actual):\n%s", diff)
	}
	expected := recordingEncoder{
		deltaTexts: []string{"Y", "e", "s"}, finishReason: engine.FinishStop,
		results: []inference.Result{{PromptTokens: len(expectedPrompt), CompletionTokens: 4, DecodeWorker: "worker"}},
	}
	if diff := cmp.Diff(expected, encoder, cmp.AllowUnexported(encoder)); diff != "" {
		t.Errorf("encoder calls (-expected +actual):\n%s", diff)
	}
}

func TestGenerateRunsUntilCallerCancelsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		service, backend := newService(t, fake.EmitEvents(fake.BlockUntilCancelled(), fake.NewTokenEvent("a")))
		limits, cause := quota.Limits{Concurrent: 1}, errors.New("cancelled by the test")
		ctx, cancel := context.WithCancelCause(t.Context())
		defer cancel(nil)
		req, generateErr := newChatRequest(t, service, limits), make(chan error)
		var encoder recordingEncoder
		go func() { generateErr <- service.Generate(ctx, req, &encoder) }()

		time.Sleep(time.Hour) // on the fake clock
		if _, runningCount := backend.GetRequests(); runningCount != 1 {
			t.Errorf("running sequences: actual %d, expected 1", runningCount)
		}
		if decision, _ := service.Admit(newChatRequest(t, service, limits)); decision.Exceeded != quota.Concurrency {
			t.Errorf("exceeded limit during generation: actual %q, expected %q", decision.Exceeded, quota.Concurrency)
		}

		cancel(cause)
		if err := <-generateErr; !errors.Is(err, cause) {
			t.Errorf("actual error %v, expected %v", err, cause)
		}
		if tokenCount := req.GetStats().CompletionTokens; tokenCount != 1 || encoder.results != nil {
			t.Errorf("actual %d completion tokens and results %v, expected 1 and none", tokenCount, encoder.results)
		}
		backend.Script = fake.EmitTokens()
		if err := service.Generate(t.Context(), newChatRequest(t, service, limits), &encoder); err != nil {
			t.Errorf("the concurrency slot was not released: %v", err)
		}
	})
}

func TestAdmitReturnsRateLimitStateAndChargesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		service, _ := newService(t, fake.EmitTokens())
		limits := quota.Limits{RequestsPerMinute: 2}
		for _, expectedRemaining := range []int{1, 0} {
			req := newChatRequest(t, service, limits)
			decision, err := service.Admit(req)
			if actual := decision.Requests.GetRemaining(); err != nil || actual != expectedRemaining {
				t.Fatalf("remaining requests: actual %d (error %v), expected %d", actual, err, expectedRemaining)
			}
			if err := service.Generate(t.Context(), req, &recordingEncoder{}); err != nil {
				t.Fatal(err)
			}
		}
		decision, err := service.Admit(newChatRequest(t, service, limits))
		if expected := (quota.Bucket{Limit: 2, Reset: time.Minute}); decision.Requests != expected {
			t.Errorf("request bucket: actual %+v, expected %+v", decision.Requests, expected)
		}
		if actual := inference.ToError(err); actual.Kind != inference.KindRateLimited || actual.RetryAfter != 30*time.Second {
			t.Errorf("actual error %#v, expected KindRateLimited with RetryAfter 30s", actual)
		}
	})
}
