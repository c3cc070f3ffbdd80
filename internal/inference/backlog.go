package inference

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"kvrelay/engine"
	"kvrelay/internal/membudget"
)

const (
	// maxBacklogBytes bounds the backlogs of one request, and is divided among its concurrent sequences.
	maxBacklogBytes = 2 << 20
	// backlogStepBytes is the unit in which a backlog reserves memory. The first unit is always
	// granted, so that an exhausted budget does not pause a sequence after every token.
	backlogStepBytes = 16 << 10
)

// A backlog holds the events of one sequence that its worker has sent and its client has not
// read. It has one producer and one consumer. Its limit is advisory: the producer checks isFull.
type backlog struct {
	memory     *membudget.Reservation
	limitBytes int
	// isFull is set at limitBytes or when memory cannot grow, and is cleared when the backlog is empty.
	isFull atomic.Bool

	mu                       sync.Mutex
	changed                  sync.Cond
	entries                  []backlogEntry
	sizeBytes, reservedBytes int // including the entries that the consumer has taken and not yet released
	isClosed                 bool
	err                      error
}

// A backlogEntry is an event. Most have only a token, which is a fifth of the size of an [engine.Event].
type backlogEntry struct {
	token      engine.Token
	kind       engine.EventKind
	wholeEvent *engine.Event // nil if kind and token describe the event
}

func newBacklog(memory *membudget.Reservation, limitBytes int) *backlog {
	b := &backlog{memory: memory, limitBytes: limitBytes}
	b.changed.L = &b.mu
	return b
}

func newBacklogEntry(event *engine.Event) backlogEntry {
	if event.FinishReason == "" && (event.Kind == engine.EventToken || event.Kind == engine.EventPromptLogprob) {
		return backlogEntry{token: event.Token, kind: event.Kind}
	}
	wholeEvent := new(*event)
	wholeEvent.Frames = slices.Clone(event.Frames)
	return backlogEntry{wholeEvent: wholeEvent}
}

func (e *backlogEntry) copyTo(event *engine.Event) {
	if e.wholeEvent != nil {
		*event = *e.wholeEvent
	} else {
		*event = engine.Event{Kind: e.kind, Token: e.token}
	}
}

// estimateBytes includes the spare capacity of the slice that holds e.
func (e *backlogEntry) estimateBytes() int {
	const entryBytes, eventBytes = 96, 256
	byteCount := entryBytes + candidateBytes*len(e.token.TopCandidates)
	if e.wholeEvent != nil {
		byteCount += eventBytes
		for _, frame := range e.wholeEvent.Frames {
			byteCount += len(frame.JSON)
		}
	}
	return byteCount
}

// push never blocks.
func (b *backlog) push(event *engine.Event) {
	entry := newBacklogEntry(event)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.entries, b.sizeBytes = append(b.entries, entry), b.sizeBytes+entry.estimateBytes()
	isFull := b.sizeBytes >= b.limitBytes
	if b.sizeBytes > b.reservedBytes {
		growthBytes := max(backlogStepBytes, b.sizeBytes-b.reservedBytes)
		if b.memory.Grow(growthBytes) != nil {
			b.memory.ForceGrow(growthBytes)
			isFull = isFull || b.sizeBytes > backlogStepBytes
		}
		b.reservedBytes += growthBytes
	}
	if isFull {
		b.isFull.Store(true)
	}
	b.changed.Broadcast()
}

// close ends the events. The consumer gets err, which may be nil, after the last one.
func (b *backlog) close(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isClosed, b.err = true, err
	b.changed.Broadcast()
}

// waitUntilEmpty blocks the producer of a full backlog until the consumer has processed every event.
func (b *backlog) waitUntilEmpty(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.changed.Broadcast()
	})()
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.sizeBytes > 0 && ctx.Err() == nil {
		b.changed.Wait()
	}
	return ctx.Err()
}

// drainEvents yields the events until the backlog is closed, and then its error.
func (b *backlog) drainEvents(yield func(*engine.Event, error) bool) {
	event := new(engine.Event)
	for processedBytes := 0; ; {
		entries, err := b.takeEntries(processedBytes)
		if len(entries) == 0 {
			if err != nil {
				yield(new(engine.Event), err)
			}
			return
		}
		processedBytes = 0
		for i := range entries {
			if entries[i].copyTo(event); !yield(event, nil) {
				return
			}
			processedBytes += entries[i].estimateBytes()
		}
	}
}

// takeEntries releases the previous entries, which had processedBytes, and waits for further ones.
// It returns none if the backlog is closed and empty.
func (b *backlog) takeEntries(processedBytes int) (entries []backlogEntry, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.sizeBytes -= processedBytes; b.sizeBytes == 0 {
		b.isFull.Store(false)
		b.changed.Broadcast()
	}
	if spareBytes := b.reservedBytes - b.sizeBytes - backlogStepBytes; spareBytes > 0 {
		b.memory.Shrink(spareBytes)
		b.reservedBytes -= spareBytes
	}
	for len(b.entries) == 0 && !b.isClosed {
		b.changed.Wait()
	}
	entries, b.entries = b.entries, nil
	return entries, b.err
}

// releaseMemory must be called after the producer and the consumer have stopped.
func (b *backlog) releaseMemory() {
	if b.reservedBytes > 0 {
		b.memory.Shrink(b.reservedBytes)
	}
}
