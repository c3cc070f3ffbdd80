package web

import "iter"

// A window covers the same period as a history, in coarser steps.
const (
	slotCount    = 10
	slotDuration = bucketDuration * bucketCount / slotCount
)

// A window is a ring buffer with one value for each interval of slotDuration.
type window[T any] [slotCount]struct {
	index int // intervals since Recorder.startTime
	value T
}

func getSlotIndex(elapsed milliseconds) int { return int(elapsed / slotDuration) }

// getSlot returns the value of the current interval.
func (w *window[T]) getSlot(now milliseconds) *T {
	index := getSlotIndex(now)
	slot := &w[index%slotCount]
	if slot.index != index {
		var zero T
		slot.index, slot.value = index, zero
	}
	return &slot.value
}

// getLiveSlots yields the values that have not expired, in no particular order.
func (w *window[T]) getLiveSlots(now milliseconds) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for i := range w {
			if w[i].index > getSlotIndex(now)-slotCount && !yield(&w[i].value) {
				return
			}
		}
	}
}
