package vllm

import (
	"kvrelay/engine"
	"kvrelay/engine/httpworker"
)

// updateSaveState sets the block counts of state, and derives IsSaveFailing from their change since previous.
// A store that is full or read-only stays up, so only the connector's counters show that it rejects writes.
func (f metricFamilies) updateSaveState(state, previous *httpworker.ServerState) {
	sumCounters := func(name string) (sum float64) {
		for _, series := range f[name].GetMetric() {
			sum += series.GetCounter().GetValue()
		}
		return sum
	}
	state.SavedBlockCount = sumCounters("vllm:kvrelay_kv_blocks_saved_total")
	state.DroppedBlockCount = sumCounters("vllm:kvrelay_kv_blocks_dropped_total")
	switch {
	case state.Store != engine.StoreUp || previous.Store != engine.StoreUp || !state.IsSameInstance(previous):
		// The dropped blocks may be those of an outage or of an earlier process.
	case state.SavedBlockCount == previous.SavedBlockCount:
		state.Status.IsSaveFailing = previous.Status.IsSaveFailing || state.DroppedBlockCount > previous.DroppedBlockCount
	}
}
