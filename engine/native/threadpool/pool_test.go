package threadpool

import (
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEachTaskRunsOnceAndSeriallyPerThread(t *testing.T) {
	for _, threadCount := range []int{1, 2, 7} {
		pool := New(threadCount)
		for jobIndex := range 500 {
			runCounts, countsByThread := make([]int, jobIndex%40), make([]int, threadCount)
			pool.Run(len(runCounts), func(threadIndex, taskIndex int) {
				runCounts[taskIndex]++
				countsByThread[threadIndex]++ // the race detector reports concurrent use of one threadIndex
			})
			for taskIndex, runCount := range runCounts {
				if runCount != 1 {
					t.Fatalf("%d threads, job %d: task %d ran %d times, expected 1", threadCount, jobIndex, taskIndex, runCount)
				}
			}
		}
		pool.Close()
	}
}

func TestRunWakesBlockedWorkersAndBlockedCaller(t *testing.T) {
	pool := New(2)
	defer pool.Close()
	waitUntilBlocked := func(s *conditionSignal) {
		for s.blockedCount.Load() == 0 {
			time.Sleep(spinDuration)
		}
	}
	waitUntilBlocked(&pool.jobStarted)
	workerStarted := make(chan struct{})
	pool.Run(2, func(threadIndex, _ int) {
		if threadIndex == 0 {
			<-workerStarted
			return
		}
		close(workerStarted)
		waitUntilBlocked(&pool.jobFinished)
	})
	if pendingCount := pool.pendingTaskCount.Load(); pendingCount != 0 {
		t.Errorf("Run returned with %d pending tasks, expected 0", pendingCount)
	}
}
