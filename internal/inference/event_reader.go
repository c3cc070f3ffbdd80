package inference

import (
	"context"
	"iter"
	"sync"
	"sync/atomic"

	"kvrelay/engine"
)

// An eventSource runs one sequence. After each event it checks whether its backlog is full,
// and then releases its slot until the backlog is empty.
type eventSource func(context.Context, *backlog) iter.Seq2[*engine.Event, error]

// An eventReader decouples a sequence's worker from a slow client.
//
// The source runs as a coroutine of the consumer, so a token goes from the worker's connection to the
// client's without the scheduler. If the consumer blocks, a new goroutine takes over the coroutine and
// reads the remaining events ahead into the backlog. So the slot is released when the worker is done.
type eventReader struct {
	ctx        context.Context
	nextEvent  func() (*engine.Event, error, bool)
	stopSource func()
	backlog    *backlog

	// isSourceIdle means that nobody is calling the source. Whoever clears it owns the source.
	isSourceIdle  atomic.Bool
	readAheadDone sync.WaitGroup
	// These are the consumer's copies, because the source reuses its event and its slice when it reads ahead.
	event  engine.Event
	frames []engine.Frame
}

// readEvents returns the events of source. The source has ended before an event with a finish reason is yielded.
func (g *generation) readEvents(ctx context.Context, source eventSource) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		reader := &eventReader{ctx: ctx, backlog: newBacklog(g.Memory(), maxBacklogBytes/g.countConcurrentSequences())}
		reader.nextEvent, reader.stopSource = iter.Pull2(source(ctx, reader.backlog))
		defer reader.close(g.readers, cancel)
		if wasBlocked := g.readers.add(reader); wasBlocked {
			reader.startReadAhead()
		} else if !reader.yieldDirectly(yield) {
			return
		}
		reader.backlog.drainEvents(yield)
	}
}

// yieldDirectly reports whether the remaining events are in the backlog.
func (r *eventReader) yieldDirectly(yield func(*engine.Event, error) bool) (hasBacklog bool) {
	for {
		sourceEvent, err, ok := r.nextEvent()
		if !ok {
			return false
		}
		event := &r.event
		if *event = *sourceEvent; event.Frames != nil {
			r.frames = append(r.frames[:0], event.Frames...)
			event.Frames = r.frames
		}
		if err != nil || event.FinishReason != "" {
			r.stopSource()
			yield(event, err)
			return false
		}
		r.isSourceIdle.Store(true)
		if !yield(event, nil) {
			return false
		}
		if !r.isSourceIdle.CompareAndSwap(true, false) {
			return true
		}
	}
}

// startReadAhead must be called by the owner of the source, and passes it to a new goroutine.
func (r *eventReader) startReadAhead() {
	r.readAheadDone.Go(func() { r.backlog.close(r.readAhead()) })
}

func (r *eventReader) readAhead() (err error) {
	defer RecoverToError(&err)
	defer r.stopSource()
	for r.ctx.Err() == nil {
		event, err, ok := r.nextEvent()
		if !ok || err != nil {
			return err
		}
		if r.backlog.push(event); event.FinishReason != "" {
			return nil
		}
	}
	return r.ctx.Err()
}

// close ends the source. It cancels the context only for a goroutine that is reading
// ahead, because a source treats a cancellation as a failed stage, unlike a break.
func (r *eventReader) close(readers *readerSet, cancel context.CancelFunc) {
	if isReadingAhead := readers.remove(r); isReadingAhead {
		cancel()
	}
	r.readAheadDone.Wait()
	r.stopSource()
	r.backlog.releaseMemory()
}
