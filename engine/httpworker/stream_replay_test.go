package httpworker

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/engine"
)

func TestReplayComparesWholeTokens(t *testing.T) {
	for replayedTokens, expected := range map[string]error{
		"[169,5,7]": nil, "[ 169, 5 ]": nil, "[16,9]": engine.ErrDiverged, "[1695]": engine.ErrDiverged, "[169,5,70]": engine.ErrDiverged,
	} {
		record := streamRecord{}
		record.add(&choiceChunk{tokens: "[169, 5]"})
		record.add(&choiceChunk{tokens: "[7]"})
		if _, actual := record.startReplay().removeDelivered(&StageOutput{TokenIDs: JSONSpan{Raw: replayedTokens}}); !errors.Is(actual, expected) {
			t.Errorf("%s: actual error %v, expected %v", replayedTokens, actual, expected)
		}
	}
}

// A replacement worker replays faster than it generates, so one read returns several events, and the next overwrites them.
func TestReplayRetainsNothingFromTheReadBuffer(t *testing.T) {
	const deliveredCount = 40
	for _, deltaFormat := range []string{`{"content":"%s"}`, `{"tool_calls":[{"index":0,"function":{"arguments":"%s"}}]}`} {
		record, body := streamRecord{}, ""
		for i := range deliveredCount + 1 {
			delta, tokens := fmt.Sprintf(deltaFormat, fmt.Sprint(" word", i*i)), fmt.Sprintf("[%d]", i)
			if body += fmt.Sprintf("data: "+chatChunkFormat+"\n\n", delta, tokens); i < deliveredCount {
				record.add(&choiceChunk{index: 1, delta: delta, tokens: tokens})
			}
		}
		replay, stream := record.startReplay(), newEventStream(&http.Response{Body: io.NopCloser(strings.NewReader(body))}, frameDialect{}, nil)
		for i := range deliveredCount {
			if err := stream.readOutput(); err != nil {
				t.Fatal(err)
			}
			if chunk, err := replay.removeDelivered(&stream.output); chunk != "" || err != nil {
				t.Fatalf("replayed token %d: actual delta %s and error %v, expected neither", i, gjson.Get(chunk, "choices.0.delta"), err)
			}
		}
		if len(replay) != 0 {
			t.Errorf("%s: the replay has not caught up after all %d delivered tokens", deltaFormat, deliveredCount)
		}
	}
}
