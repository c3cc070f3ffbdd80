package native

import "sync"

// A queue is a FIFO queue whose push never blocks, so the step loop never waits for a consumer. It
// has no capacity limit: each use documents what bounds its length.
type queue[T any] struct {
	mu       sync.Mutex
	items    []T
	head     int
	isClosed bool
	// notifications holds a value whenever a reader should poll again.
	notifications chan struct{}
}

func newQueue[T any]() *queue[T] { return &queue[T]{notifications: make(chan struct{}, 1)} }

// push adds an item, and reports whether the queue was still open.
func (q *queue[T]) push(item T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.isClosed {
		return false
	}
	if q.head > len(q.items)/2 {
		itemCount := copy(q.items, q.items[q.head:])
		clear(q.items[itemCount:])
		q.items, q.head = q.items[:itemCount], 0
	}
	q.items = append(q.items, item)
	q.notifyReader()
	return true
}

// close rejects further pushes. Readers can still take the queued items.
func (q *queue[T]) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isClosed = true
	q.notifyReader()
}

// poll returns the next item without blocking. ok is false if the queue is empty, and isOpen is
// false once it is closed.
func (q *queue[T]) poll() (item T, ok, isOpen bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ok = q.head < len(q.items); ok {
		item, q.items[q.head] = q.items[q.head], item
		q.head++
	}
	if q.isClosed || q.head < len(q.items) {
		q.notifyReader() // other readers may be blocked in pop
	}
	return item, ok, !q.isClosed
}

// pop blocks until an item is available. It returns false once the queue is closed and empty, or
// stop is closed.
func (q *queue[T]) pop(stop <-chan struct{}) (T, bool) {
	for {
		item, ok, isOpen := q.poll()
		if ok || !isOpen {
			return item, ok
		}
		select {
		case <-q.notifications:
		case <-stop:
			return item, false
		}
	}
}

func (q *queue[T]) notifyReader() {
	select {
	case q.notifications <- struct{}{}:
	default:
	}
}
