package native

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine/native/paged"
)

// A timedExecutor holds a FIFO mutex, like a thread pool's, for passDuration of simulated time.
type timedExecutor struct {
	Executor
	passMutex    chan struct{}
	passDuration time.Duration
}

func (e timedExecutor) Forward(*paged.Cache, []paged.Chunk, paged.Sink) paged.PassStats {
	e.passMutex <- struct{}{}
	time.Sleep(e.passDuration)
	<-e.passMutex
	return paged.PassStats{Duration: e.passDuration}
}

func TestActiveModelsGetEqualComputeTime(t *testing.T) {
	const ms, stepGap = time.Millisecond, 50 * time.Microsecond
	type modelLoad struct {
		engineCount     int
		passDuration    time.Duration
		startAt, stopAt time.Duration
		expectedTime    time.Duration
	}
	for name, loads := range map[string][]modelLoad{
		"small and large":        {{1, 10 * ms, 0, 20000 * ms, 10000 * ms}, {1, 200 * ms, 0, 20000 * ms, 10000 * ms}},
		"two engines and one":    {{2, 100 * ms, 0, 20000 * ms, 10000 * ms}, {1, 100 * ms, 0, 20000 * ms, 10000 * ms}},
		"three models":           {{1, 10 * ms, 0, 30000 * ms, 10000 * ms}, {2, 50 * ms, 0, 30000 * ms, 10000 * ms}, {1, 200 * ms, 0, 30000 * ms, 10000 * ms}},
		"one is idle":            {{1, 10 * ms, 0, 20000 * ms, 20000 * ms}, {0, 0, 0, 0, 0}},
		"one stops":              {{1, 10 * ms, 0, 10000 * ms, 5000 * ms}, {1, 200 * ms, 0, 20000 * ms, 15000 * ms}},
		"a late start, no boost": {{1, 10 * ms, 10000 * ms, 20000 * ms, 5000 * ms}, {1, 200 * ms, 0, 20000 * ms, 15000 * ms}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var (
				scheduler TimeScheduler
				engines   sync.WaitGroup
				mu        sync.Mutex
			)
			passMutex, startTime, actualTimes := make(chan struct{}, 1), time.Now(), make([]time.Duration, len(loads))
			for i, load := range loads {
				executor := scheduler.AddShare().WrapExecutor(timedExecutor{passMutex: passMutex, passDuration: load.passDuration})
				for range load.engineCount {
					engines.Go(func() {
						for time.Sleep(load.startAt); time.Since(startTime) < load.stopAt; time.Sleep(stepGap) {
							stats := executor.Forward(nil, nil, nil)
							mu.Lock()
							actualTimes[i] += stats.Duration
							mu.Unlock()
						}
					})
				}
			}
			engines.Wait()
			for i, load := range loads {
				if (actualTimes[i] - load.expectedTime).Abs() > 400*ms { // two of the longest passes
					t.Errorf("%s: model %d computed for %v, expected %v", name, i, actualTimes[i], load.expectedTime)
				}
			}
		})
	}
}
