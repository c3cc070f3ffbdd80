package cpu

import "kvrelay/engine/native/threadpool"

// A ThreadPool is the compute threads of one or more runners. It runs one forward
// pass at a time, in the order of the calls to [Runner.Forward].
type ThreadPool struct {
	threads *threadpool.Pool
	// passMutex is locked by a send and unlocked by a receive. Unlike a sync.Mutex,
	// a channel serves its waiters in FIFO order, so no engine is starved.
	passMutex chan struct{}
}

// NewThreadPool starts a pool of threadCount threads. The caller must close it.
func NewThreadPool(threadCount int) *ThreadPool {
	return &ThreadPool{threads: threadpool.New(threadCount), passMutex: make(chan struct{}, 1)}
}

// Size returns the number of threads.
func (p *ThreadPool) Size() int { return p.threads.Size() }

// Close stops the threads. No forward pass may be running, or start afterwards.
func (p *ThreadPool) Close() { p.threads.Close() }
