// Package threadpool runs many short parallel jobs on a fixed set of threads.
//
// A forward pass consists of hundreds of jobs of a few microseconds each, so threads spin briefly for
// the next job before they block. Each thread starts with its own contiguous range of a job's tasks,
// which keeps its reads sequential, and then steals from the back of the other ranges. A job is
// complete when all its tasks are, so an idle thread that the OS has not scheduled does not delay it.
package threadpool

import (
	"sync"
	"sync/atomic"
)

// A Pool runs one job at a time. The caller of Run is thread 0.
type Pool struct {
	taskRanges []taskRange
	runTask    func(threadIndex, taskIndex int) // read only by a thread that has claimed a task

	jobCount         atomic.Uint64 // number of jobs started
	_                [cacheLineBytes]byte
	pendingTaskCount atomic.Int64 // tasks not yet finished
	_                [cacheLineBytes]byte
	isClosed         atomic.Bool
	jobStarted       conditionSignal
	jobFinished      conditionSignal
	workers          sync.WaitGroup
}

const cacheLineBytes = 128 // two lines on amd64, whose prefetcher pairs them

// New starts a pool of threadCount threads, including the caller of Run. The caller must Close it.
func New(threadCount int) *Pool {
	pool := &Pool{taskRanges: make([]taskRange, threadCount)}
	pool.jobStarted.init()
	pool.jobFinished.init()
	for threadIndex := 1; threadIndex < threadCount; threadIndex++ {
		pool.workers.Go(func() { pool.runWorkerLoop(threadIndex) })
	}
	return pool
}

// Size returns the number of threads.
func (p *Pool) Size() int { return len(p.taskRanges) }

// Run calls runTask once for each taskIndex in [0, taskCount), and returns when all calls have returned.
func (p *Pool) Run(taskCount int, runTask func(threadIndex, taskIndex int)) {
	if taskCount <= 1 || p.Size() == 1 {
		for taskIndex := range taskCount {
			runTask(0, taskIndex)
		}
		return
	}
	p.runTask = runTask
	p.pendingTaskCount.Store(int64(taskCount))
	getRangeStart := func(threadIndex int) int { return (threadIndex*taskCount + p.Size() - 1) / p.Size() }
	for threadIndex := range p.taskRanges {
		p.taskRanges[threadIndex].setBounds(getRangeStart(threadIndex), getRangeStart(threadIndex+1))
	}
	p.jobCount.Add(1)
	p.jobStarted.notifyAll()
	p.runTasks(0)
	p.jobFinished.waitUntil(func() bool { return p.pendingTaskCount.Load() == 0 })
}

// Close stops the worker threads. It must not be called concurrently with Run.
func (p *Pool) Close() {
	p.isClosed.Store(true)
	p.jobCount.Add(1)
	p.jobStarted.notifyAll()
	p.workers.Wait()
}

func (p *Pool) runWorkerLoop(threadIndex int) {
	for seenJobCount := uint64(0); ; {
		p.jobStarted.waitUntil(func() bool { return p.jobCount.Load() != seenJobCount })
		seenJobCount = p.jobCount.Load()
		if p.isClosed.Load() {
			return
		}
		p.runTasks(threadIndex)
	}
}

func (p *Pool) runTasks(threadIndex int) {
	var completedCount int64
	for i := range p.taskRanges {
		queue := &p.taskRanges[(threadIndex+i)%p.Size()]
		for taskIndex, ok := queue.popTask(i == 0); ok; taskIndex, ok = queue.popTask(i == 0) {
			p.runTask(threadIndex, taskIndex)
			completedCount++
		}
	}
	if completedCount > 0 && p.pendingTaskCount.Add(-completedCount) == 0 {
		p.jobFinished.notifyAll()
	}
}

// A taskRange is a half-open range of task indices. bounds holds the start in its upper 32 bits and
// the end in its lower 32 bits.
type taskRange struct {
	bounds atomic.Uint64
	_      [cacheLineBytes - 8]byte
}

func (r *taskRange) setBounds(start, end int) { r.bounds.Store(uint64(start)<<32 | uint64(end)) }

func (r *taskRange) popTask(isFromFront bool) (taskIndex int, ok bool) {
	for {
		bounds := r.bounds.Load()
		start, end := int(bounds>>32), int(uint32(bounds))
		switch {
		case start == end:
			return 0, false
		case isFromFront && r.bounds.CompareAndSwap(bounds, bounds+1<<32):
			return start, true
		case !isFromFront && r.bounds.CompareAndSwap(bounds, bounds-1):
			return end - 1, true
		}
	}
}
