package queue

import (
	"context"
	"iter"
	"time"

	"kvrelay/engine"
)

// A Reservation is an admitted request, whose sequences may acquire slots. It is safe for concurrent use.
type Reservation struct {
	queue          *Queue
	tenantID       uint64
	tenant         *tenantState
	id             uint64
	maxCountedSize Size // the upper limit of its contribution to reservedSize

	// The queue's mutex guards these fields.
	waitingSize Size
	startTime   time.Time
}

func (r *Reservation) setWaitingSize(size Size) {
	queue, delta := r.queue, size.clamp(r.maxCountedSize).subtract(r.waitingSize.clamp(r.maxCountedSize))
	queue.reservedSize, r.tenant.reservedSize = queue.reservedSize.add(delta), r.tenant.reservedSize.add(delta)
	queue.waitingSize, r.waitingSize = queue.waitingSize.add(size.subtract(r.waitingSize)), size
}

// GetStartTime returns when the first sequence acquired a slot, or the zero time if none has.
func (r *Reservation) GetStartTime() time.Time {
	r.queue.mu.Lock()
	defer r.queue.mu.Unlock()
	return r.startTime
}

// Close releases the capacity of sequences that have not started. Call it once, when no [Reservation.AcquireSlot] is in progress.
func (r *Reservation) Close() {
	r.queue.mu.Lock()
	defer r.queue.mu.Unlock()
	r.setWaitingSize(Size{})
	if r.tenant.reservationCount--; r.tenant.reservationCount == 0 {
		delete(r.queue.tenants, r.tenantID)
	}
}

// AcquireSlot blocks until one of r's sequences is granted a slot, or returns ctx's error.
func (r *Reservation) AcquireSlot(ctx context.Context, promptTokens int) (*Slot, error) {
	queue, slot := r.queue, &Slot{reservation: r, promptTokens: promptTokens, granted: make(chan struct{})}
	queue.mu.Lock()
	queue.enqueueSlot(slot)
	queue.mu.Unlock()
	select {
	case <-slot.granted:
	case <-ctx.Done():
	}
	if err := ctx.Err(); err != nil {
		slot.Release()
		return nil, err
	}
	return slot, nil
}

// WrapEngine returns an engine that acquires a slot for each sequence before it calls inner.
func (r *Reservation) WrapEngine(inner engine.Engine) engine.Engine { return queuedEngine{r, inner} }

type queuedEngine struct {
	reservation *Reservation
	engine      engine.Engine
}

func (e queuedEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		slot, err := e.reservation.AcquireSlot(ctx, len(req.Prompt))
		if err != nil {
			yield(new(engine.Event), err)
			return
		}
		defer slot.Release()
		for event, err := range e.engine.Continue(ctx, req) {
			if event.Kind == engine.EventToken {
				slot.ChargeTokens(1)
			}
			if !yield(event, err) {
				return
			}
		}
	}
}

// A Slot is the concurrency slot that one sequence holds for all its stages. One goroutine uses it at a time.
type Slot struct {
	reservation         *Reservation
	id                  uint64
	promptTokens        int
	overtakenTokenCount int // prompt tokens that were granted a slot while it was its tenant's oldest waiter
	granted             chan struct{}
	isRunning           bool
	countedPromptTokens int // its contribution to activePromptTokens
}

func (s *Slot) grant() {
	reservation := s.reservation
	if reservation.startTime.IsZero() {
		reservation.startTime = time.Now()
	}
	reservation.setWaitingSize(reservation.waitingSize.subtract(Size{1, s.promptTokens}.clamp(reservation.waitingSize)))
	reservation.tenant.unchargedTokens.Add(int64(s.promptTokens))
	s.isRunning = true
	s.setCountedPromptTokens(min(s.promptTokens, maxCountedPromptTokens))
	reservation.queue.runningCount++
	reservation.tenant.runningCount++
	close(s.granted)
}

func (s *Slot) setCountedPromptTokens(tokenCount int) {
	tenant, delta := s.reservation.tenant, tokenCount-s.countedPromptTokens
	s.reservation.queue.activePromptTokens += delta
	tenant.activePromptTokens += delta
	tenant.longPromptCount += delta / maxCountedPromptTokens
	s.countedPromptTokens = tokenCount
}

// ChargeTokens adds tokenCount to the tenant's served tokens, and marks the prompt as computed. Only the first call takes a lock.
func (s *Slot) ChargeTokens(tokenCount int) {
	s.reservation.tenant.unchargedTokens.Add(int64(tokenCount))
	if queue := s.reservation.queue; s.countedPromptTokens > 0 {
		queue.mu.Lock()
		defer queue.mu.Unlock()
		s.setCountedPromptTokens(0)
		queue.dispatchSlots()
	}
}

// Release frees the slot. It is idempotent.
func (s *Slot) Release() {
	queue, tenant := s.reservation.queue, s.reservation.tenant
	queue.mu.Lock()
	defer queue.mu.Unlock()
	if s.isRunning {
		s.setCountedPromptTokens(0)
		s.isRunning = false
		queue.runningCount--
		tenant.runningCount--
	} else {
		tenant.removeWaiter(s)
	}
	queue.dispatchSlots()
}
