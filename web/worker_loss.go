package web

import (
	"slices"

	"kvrelay/engine/pool"
)

// maxWorkerLossCount bounds a workerLossList.
const maxWorkerLossCount = 20

// A workerLoss counts the sequences that one worker has interrupted. It outlasts the worker's outage.
type workerLoss struct {
	Model         string       `json:"model"`
	Worker        string       `json:"worker"`
	SequenceCount int          `json:"sequenceCount"`
	LastTime      milliseconds `json:"lastTimeMs"`
}

// A workerLossList is ordered by LastTime.
type workerLossList []workerLoss

func (l *workerLossList) add(modelName, workerName string, now milliseconds) {
	l.removeExpired(now)
	loss := workerLoss{Model: modelName, Worker: workerName, SequenceCount: 1, LastTime: now}
	if index := slices.IndexFunc(*l, func(old workerLoss) bool { return old.Model == modelName && old.Worker == workerName }); index >= 0 {
		loss.SequenceCount += (*l)[index].SequenceCount
		*l = slices.Delete(*l, index, index+1)
	} else if len(*l) == maxWorkerLossCount {
		*l = slices.Delete(*l, 0, 1)
	}
	*l = append(*l, loss)
}

func (l *workerLossList) removeExpired(now milliseconds) {
	*l = slices.DeleteFunc(*l, func(loss workerLoss) bool { return now-loss.LastTime >= bucketDuration*bucketCount })
}

// isFailoverPlanned reports whether the sequence has left its current worker
// because that is being taken out of service, or has too short a context.
func (t *trace) isFailoverPlanned(model Model) bool {
	return slices.ContainsFunc(model.Members(), func(member pool.Member) bool {
		isContextFull := member.Health == pool.Healthy && member.ContextLen > 0 && member.ContextLen <= t.PromptTokens+t.CompletionTokens
		isStopping := member.Health == pool.Draining || member.Health == pool.Leaving || member.Health == pool.Drained
		return member.Name == t.getCurrentStage().Worker && (isStopping || isContextFull)
	})
}
