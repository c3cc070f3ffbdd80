package queue

import (
	"cmp"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// defaultMaxRunning is the batch size assumed for a worker that reports none.
const defaultMaxRunning = 256

// A Capacity is the concurrency that a model's workers offer to one gateway.
type Capacity struct {
	SlotCount          int // concurrent sequences
	PrefillWorkerCount int // workers that compute prompts
}

// ComputeCapacity counts the slots of the healthy decode workers, which run every
// sequence, or else those of the prefill workers, which are their fallback. With no
// healthy worker, SlotCount stays positive so that requests reach the relay and fail
// there. It is then that of one worker, which may recover in the meantime.
func ComputeCapacity(members []pool.Member) Capacity {
	slotsByRole, workersByRole := map[engine.Role]int{}, map[engine.Role]int{}
	maxUnhealthySlotCount := 0
	for _, member := range members {
		if member.Health == pool.Healthy {
			slotsByRole[member.Role] += computeSlotCount(&member.Report)
			workersByRole[member.Role]++
		} else {
			maxUnhealthySlotCount = max(maxUnhealthySlotCount, computeSlotCount(&member.Report))
		}
	}
	return Capacity{
		SlotCount:          cmp.Or(slotsByRole[engine.Decode]+slotsByRole[pool.Both], slotsByRole[engine.Prefill], maxUnhealthySlotCount, defaultMaxRunning),
		PrefillWorkerCount: cmp.Or(workersByRole[engine.Prefill]+workersByRole[pool.Both], workersByRole[engine.Decode], 1),
	}
}

// computeSlotCount starts from the worker's MaxRunning, limited to one more than the
// number of sequences that fit in its pages at the current pages per sequence. This
// gateway gets the slots that its peers do not use, and at least an equal share; the
// peers then observe its load and reduce theirs.
func computeSlotCount(report *engine.Report) int {
	status := report.Status
	slotCount := cmp.Or(status.MaxRunning, defaultMaxRunning)
	if status.Running > 0 && status.PagesInUse > 0 {
		slotCount = min(slotCount, status.Running*status.Pages/status.PagesInUse+1)
	}
	return max(slotCount-report.PeerSequenceCount, (slotCount+report.PeerGatewayCount)/(1+report.PeerGatewayCount))
}
