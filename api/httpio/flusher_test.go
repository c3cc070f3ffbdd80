package httpio

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/internal/inference"
)

// A flushRecorder records the events of each flush.
type flushRecorder struct {
	*httptest.ResponseRecorder
	flushes []string
}

func (r *flushRecorder) Flush() {
	r.flushes = append(r.flushes, r.Body.String())
	r.Body.Reset()
}

// A fingerprintEncoder writes each delta's FingerprintID as an event.
type fingerprintEncoder struct {
	inference.StreamEncoder
	events *EventWriter
}

func (e fingerprintEncoder) WriteDelta(delta inference.Delta) error {
	e.events.WriteText("", delta.FingerprintID)
	return nil
}

func TestTokensOfOneStepShareOneWriteWithoutDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recorder, outputMutex := &flushRecorder{ResponseRecorder: httptest.NewRecorder()}, make(inference.ChannelMutex, 1)
		events := newResponseWriter(recorder, new(http.Request), nil).Events()
		flusher := startFlusher(outputMutex, events, fingerprintEncoder{events: events})
		defer flusher.stop()
		var expected []string
		for _, step := range [][]inference.Delta{
			{{FingerprintID: "first"}},
			{{FingerprintID: "a", HasSuccessor: true}, {FingerprintID: "b", HasSuccessor: true}, {FingerprintID: "c"}},
			{{FingerprintID: "its successor has no text", HasSuccessor: true}},
		} {
			time.Sleep(15 * time.Millisecond)
			stepEvents := ""
			outputMutex.Lock()
			for _, delta := range step {
				if stepEvents += "data: " + delta.FingerprintID + "\n\n"; flusher.WriteDelta(delta) != nil {
					t.Error("WriteDelta failed")
				}
			}
			outputMutex.Unlock()
			synctest.Wait()
			if expected = append(expected, stepEvents); !slices.Equal(recorder.flushes, expected) {
				t.Fatalf("actual flushes %q, expected %q", recorder.flushes, expected)
			}
		}
	})
}
