package doctor

import (
	"slices"
	"sync"

	"github.com/rs/zerolog"
	"github.com/tidwall/gjson"
)

// maxRecordedWarnings bounds the memory of a recorder whose worker restarts repeatedly.
const maxRecordedWarnings = 4096

// A warningRecorder keeps the warnings that a gateway would log. The zero value is ready, and it is safe for concurrent use.
type warningRecorder struct {
	mu     sync.Mutex
	events []gjson.Result
}

func (r *warningRecorder) newLogger() zerolog.Logger { return zerolog.New(r).Level(zerolog.WarnLevel) }

// Write records one log event, which is a JSON object.
func (r *warningRecorder) Write(event []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.events) < maxRecordedWarnings {
		r.events = append(r.events, gjson.Parse(string(event)))
	}
	return len(event), nil
}

// findEvents returns the events that have the field fieldName.
func (r *warningRecorder) findEvents(fieldName string) []gjson.Result {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(event gjson.Result) bool { return !event.Get(fieldName).Exists() })
}
