package queue_test

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/queue"
)

const stepDuration = 10 * time.Millisecond

// A fixture is a queue and a fake engine that takes stepDuration per prompt or
// completion token, independent of its number of sequences.
type fixture struct {
	*queue.Queue
	t       *testing.T
	ctx     context.Context
	clients sync.WaitGroup

	mu                            sync.Mutex
	runningCount, maxRunningCount int
}

// runScenario calls runSteps on a fake clock. It then cancels all clients and asserts that the queue is empty.
func runScenario(t *testing.T, slotCount int, maxSize queue.Size, hasMultipleTenants bool, runSteps func(*testing.T, *fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		f := &fixture{Queue: queue.New(queue.Config{MaxSize: maxSize, HasMultipleTenants: func() bool { return hasMultipleTenants }}), t: t, ctx: ctx}
		f.SetCapacity(queue.Capacity{SlotCount: slotCount, PrefillWorkerCount: 1})
		runSteps(t, f)
		cancel()
		f.clients.Wait()
		if stats := f.Stats(); stats.Waiting != (queue.Size{}) || stats.Running != 0 {
			t.Errorf("actual final stats %+v, expected an empty queue", stats)
		}
	})
}

func (f *fixture) addRunning(delta int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.runningCount += delta
	f.maxRunningCount = max(f.maxRunningCount, f.runningCount)
}

func (f *fixture) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		f.addRunning(1)
		defer f.addRunning(-1)
		for position, stepCount := req.Len(), req.Len(); position < req.MaxLen; position, stepCount = position+1, 1 {
			select {
			case <-time.After(time.Duration(stepCount) * stepDuration):
			case <-ctx.Done():
			}
			if !yield(&engine.Event{Kind: engine.EventToken}, ctx.Err()) || ctx.Err() != nil {
				return
			}
		}
	}
}

// A requestShape describes a request of sequenceCount sequences with equal lengths.
type requestShape struct{ sequenceCount, promptLen, completionLen int }

// parseShare returns the share of a tenant named "NAME[:WEIGHT[:batch]]".
func parseShare(tenant string) engine.Share {
	share := engine.Share{TenantID: uint64(crc32.ChecksumIEEE([]byte(tenant)))}
	if fields := strings.Split(tenant, ":"); len(fields) > 1 {
		share.Weight, _ = strconv.Atoi(fields[1])
	}
	if strings.HasSuffix(tenant, ":batch") {
		share.Priority = engine.PriorityBatch
	}
	return share
}

func (f *fixture) reserve(tenant string, shape requestShape) (*queue.Reservation, error) {
	return f.ReserveShare(parseShare(tenant), queue.Size{Sequences: shape.sequenceCount, Tokens: shape.sequenceCount * shape.promptLen})
}

func (f *fixture) runSequences(ctx context.Context, reservation *queue.Reservation, shape requestShape) {
	defer reservation.Close()
	var sequences sync.WaitGroup
	for range shape.sequenceCount {
		sequences.Go(func() {
			for _, err := range reservation.WrapEngine(f).Continue(ctx, engine.Request{Prompt: make([]int32, shape.promptLen), MaxLen: shape.promptLen + shape.completionLen}) {
				if err != nil && ctx.Err() == nil {
					f.t.Errorf("admitted request failed: %v", err)
				}
			}
		})
	}
	sequences.Wait()
}

func (f *fixture) sendRequest(ctx context.Context, tenant string, shape requestShape) error {
	reservation, err := f.reserve(tenant, shape)
	if err == nil {
		f.runSequences(ctx, reservation, shape)
	}
	return err
}

// startRequests starts requestCount requests in order, and returns the number admitted.
func (f *fixture) startRequests(tenant string, requestCount int, shape requestShape) (admittedCount int) {
	for range requestCount {
		if reservation, err := f.reserve(tenant, shape); err == nil {
			admittedCount++
			f.clients.Go(func() { f.runSequences(f.ctx, reservation, shape) })
			synctest.Wait()
		} else if !errors.Is(err, engine.ErrBusy) {
			f.t.Errorf("actual error %v, expected ErrBusy", err)
		}
	}
	return admittedCount
}

// generateLoad runs clientCount closed-loop clients, and returns the counter of their served tokens.
func (f *fixture) generateLoad(tenant string, clientCount int, shape requestShape) *atomic.Int64 {
	var tokenCount atomic.Int64
	for range clientCount {
		f.clients.Go(func() {
			for f.ctx.Err() == nil {
				if start := time.Now(); f.sendRequest(f.ctx, tenant, shape) == nil {
					tokenCount.Add(int64(shape.sequenceCount * (shape.promptLen + shape.completionLen)))
				} else if time.Since(start) > 0 {
					f.t.Error("rejection was not immediate")
				} else {
					time.Sleep(time.Second)
				}
			}
		})
	}
	return &tokenCount
}

func TestReserveEnforcesMaxSize(t *testing.T) {
	maxSize := queue.Size{Sequences: 20, Tokens: 1000}
	for name, testCase := range map[string]struct {
		shape         requestShape
		admittedCount int
	}{
		"sequences":                   {requestShape{1, 1, 9}, 20},
		"sequences, counting choices": {requestShape{6, 1, 9}, 3},
		"tokens":                      {requestShape{1, 100, 9}, 10},
		"tokens, counting choices":    {requestShape{3, 100, 9}, 3},
		"choices exceed MaxSize":      {requestShape{50, 1, 9}, 1},
		"tokens exceed MaxSize":       {requestShape{1, 5000, 9}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			runScenario(t, 2, maxSize, false, func(t *testing.T, f *fixture) {
				f.startRequests("", 2, requestShape{1, 1, 9})
				expected := queue.Size{Sequences: testCase.admittedCount * testCase.shape.sequenceCount, Tokens: testCase.admittedCount * testCase.shape.sequenceCount * testCase.shape.promptLen}
				if actual := f.startRequests("", 100, testCase.shape); actual != testCase.admittedCount || f.Stats().Waiting != expected {
					t.Errorf("actual %d admitted and stats %+v, expected %d admitted and %+v waiting", actual, f.Stats(), testCase.admittedCount, expected)
				}
				if f.clients.Wait(); f.maxRunningCount != 2 {
					t.Errorf("actual %d concurrent sequences, expected 2", f.maxRunningCount)
				}
			})
		})
	}
}

func TestDefaultMaxSizeAdmitsTypicalBursts(t *testing.T) {
	for name, testCase := range map[string]struct {
		slotCount, requestCount int
		shape                   requestShape
	}{
		"256 streams of long prompts": {64, 256, requestShape{1, 30_000, 1}},
		"32 batches of 64 prompts":    {64, 32, requestShape{64, 2000, 1}},
		"burst on 6400 slots":         {6400, 50_000, requestShape{1, 4000, 1}},
	} {
		q := queue.New(queue.Config{HasMultipleTenants: func() bool { return true }})
		q.SetCapacity(queue.Capacity{SlotCount: testCase.slotCount, PrefillWorkerCount: 1})
		for i := range testCase.requestCount {
			if _, err := (&fixture{Queue: q}).reserve("a", testCase.shape); err != nil {
				t.Fatalf("%s: request %d: %v", name, i, err)
			}
		}
	}
}

func TestCancellationReleasesReservationAndSlot(t *testing.T) {
	runScenario(t, 1, queue.Size{Sequences: 3}, false, func(t *testing.T, f *fixture) {
		var cancelFuncs []func()
		for _, shape := range []requestShape{{1, 1, 1000}, {3, 1, 1000}} {
			ctx, cancel := context.WithCancel(f.ctx)
			cancelFuncs = append(cancelFuncs, cancel)
			f.clients.Go(func() { _ = f.sendRequest(ctx, "", shape) })
			synctest.Wait()
		}
		for i, expected := range []int{0, 3, 1} {
			if actual := f.startRequests("", 9, requestShape{1, 1, 1000}); actual != expected {
				t.Errorf("after %d cancellations: actual %d admitted, expected %d", i, actual, expected)
			}
			cancelFuncs[max(0, 1-i)]()
			synctest.Wait()
		}
	})
}

func TestRemainingChoicesRunBeforeNewerRequests(t *testing.T) {
	runScenario(t, 1, queue.Size{}, false, func(t *testing.T, f *fixture) {
		reservation, _ := f.reserve("", requestShape{2, 1, 1})
		defer reservation.Close()
		firstSlot, _ := reservation.AcquireSlot(f.ctx, 1)
		f.startRequests("", 10, requestShape{1, 1, 100})
		time.AfterFunc(stepDuration, firstSlot.Release)
		start := time.Now()
		secondSlot, _ := reservation.AcquireSlot(f.ctx, 1)
		if secondSlot.Release(); time.Since(start) != stepDuration {
			t.Errorf("second choice waited %v, expected %v", time.Since(start), stepDuration)
		}
	})
}

func TestTenfoldOverloadDelaysNoOtherTenant(t *testing.T) {
	for name, loadShapes := range map[string][]requestShape{
		"short requests":   {{1, 5, 20}},
		"long completions": {{1, 5, 100_000}},
		"large batches":    {{500, 5, 20}},
		"three tenants":    {{1, 5, 20}, {8, 5, 20}, {1, 50, 200}},
	} {
		t.Run(name, func(t *testing.T) {
			runScenario(t, 16, queue.Size{Sequences: 64}, true, func(t *testing.T, f *fixture) {
				for i, shape := range loadShapes {
					f.generateLoad(fmt.Sprint(i), 10*(16+64), shape)
				}
				time.Sleep(5 * time.Second)
				for range 20 {
					start, shape := time.Now(), requestShape{1, 10, 11}
					if err := f.sendRequest(f.ctx, "low load", shape); err != nil || time.Since(start) != 20*stepDuration {
						t.Fatalf("actual duration %v and error %v, expected %v", time.Since(start), err, 20*stepDuration)
					}
				}
				// Each tenant that arrives gets its share of the 14 unreserved slots at once.
				maxPeak := map[int]int{1: 14 + 1, 3: 14 + 7 + 4}[len(loadShapes)]
				if f.addRunning(0); f.maxRunningCount > maxPeak || f.Stats().Running < 14 || f.Stats().Running > 16 {
					t.Errorf("actual peak of %d sequences and stats %+v, expected a peak of at most %d and 14 to 16 running", f.maxRunningCount, f.Stats(), maxPeak)
				}
			})
		})
	}
}

func TestTenantsGetEqualTokensForAnyRequestShape(t *testing.T) {
	runScenario(t, 32, queue.Size{Sequences: 1000}, true, func(t *testing.T, f *fixture) {
		// Tokens served to a tenant while no other tenant waits do not lower its later priority.
		earlyTenantTokens := f.generateLoad("early", 40, requestShape{1, 10, 10})
		time.Sleep(20 * time.Second)
		earlyTenantTokens.Store(0)
		tokenCounters := []*atomic.Int64{
			earlyTenantTokens, f.generateLoad("many clients", 200, requestShape{1, 10, 10}), f.generateLoad("choices", 8, requestShape{8, 10, 10}),
			f.generateLoad("long prompts", 40, requestShape{1, 150, 2}), f.generateLoad("long answers", 40, requestShape{1, 2, 150}),
		}
		time.Sleep(time.Minute)
		var tokenCounts []int64
		for _, counter := range tokenCounters {
			tokenCounts = append(tokenCounts, counter.Load())
		}
		if minTokenCount := slices.Min(tokenCounts); minTokenCount == 0 || slices.Max(tokenCounts) > minTokenCount*11/10 {
			t.Errorf("actual token counts %v, expected them to differ by at most 10%%", tokenCounts)
		}
	})
}

func TestPromptWindowLimitsConcurrentPrefillsForMultipleTenants(t *testing.T) {
	for hasMultipleTenants, expected := range map[bool]int{true: 4, false: 64} {
		runScenario(t, 64, queue.Size{}, hasMultipleTenants, func(t *testing.T, f *fixture) {
			if f.startRequests("a", 100, requestShape{1, 3000, 10_000}); f.Stats().Running != expected {
				t.Errorf("hasMultipleTenants %t: actual %+v, expected %d running", hasMultipleTenants, f.Stats(), expected)
			}
			if time.Sleep(3001 * stepDuration); hasMultipleTenants && f.Stats().Running != 2*expected {
				t.Errorf("after the first tokens: actual %+v, expected %d running", f.Stats(), 2*expected)
			}
		})
	}
}

func TestSetCapacityChangesSlotCountWithoutPreemption(t *testing.T) {
	runScenario(t, 2, queue.Size{}, false, func(t *testing.T, f *fixture) {
		f.startRequests("", 20, requestShape{1, 1, 10})
		f.SetCapacity(queue.Capacity{SlotCount: 5})
		countAfterIncrease := f.Stats().Running
		f.SetCapacity(queue.Capacity{SlotCount: 1})
		countAfterDecrease := f.Stats().Running
		if time.Sleep(11 * stepDuration); countAfterIncrease != 5 || countAfterDecrease != 5 || f.Stats().Running != 1 {
			t.Errorf("actual running counts %d, %d and %d, expected 5, 5 and 1", countAfterIncrease, countAfterDecrease, f.Stats().Running)
		}
	})
}

func TestRandomTrafficRespectsLimitsAndLeaksNothing(t *testing.T) {
	maxSize := queue.Size{Sequences: 40, Tokens: 600}
	for seed := range uint64(20) {
		runScenario(t, 6, maxSize, seed%2 == 0, func(t *testing.T, f *fixture) {
			rng := rand.New(rand.NewPCG(seed, 0))
			tenantCount, maxRunning := 1, 6
			if seed%2 == 0 {
				tenantCount, maxRunning = 4, 5+2+1+1 // the shares of 5 unreserved slots among 1, 2, 3 and 4 tenants
			}
			for range 200 {
				tenant, shape := fmt.Sprint(rng.IntN(tenantCount)), requestShape{1 + rng.IntN(8), 1 + rng.IntN(30), 1 + rng.IntN(10)}
				ctx, cancel := context.WithTimeout(f.ctx, time.Duration(rng.IntN(200))*stepDuration)
				f.clients.Go(func() {
					defer cancel()
					_ = f.sendRequest(ctx, tenant, shape)
				})
				time.Sleep(time.Duration(rng.IntN(5)) * stepDuration)
				if stats := f.Stats(); stats.Waiting.Sequences > maxSize.Sequences || stats.Waiting.Tokens > maxSize.Tokens || stats.Running > maxRunning {
					t.Fatalf("seed %d: actual %+v, expected at most %+v waiting and %d running", seed, stats, maxSize, maxRunning)
				}
			}
		})
	}
}

func TestComputeCapacity(t *testing.T) {
	newMember := func(role engine.Role, health pool.Health, report engine.Report) pool.Member {
		report.Status.MaxRunning = 64
		return pool.Member{Role: role, Health: health, Report: report}
	}
	newIdleMember := func(role engine.Role) pool.Member { return newMember(role, pool.Healthy, engine.Report{}) }
	newBusyPool := func(report engine.Report) []pool.Member {
		return []pool.Member{newMember(pool.Both, pool.Healthy, report)}
	}
	for name, testCase := range map[string]struct {
		members                       []pool.Member
		slotCount, prefillWorkerCount int
	}{
		"prefill and decode workers": {[]pool.Member{newIdleMember(engine.Prefill), newIdleMember(engine.Prefill), newIdleMember(engine.Decode), newIdleMember(pool.Both)}, 128, 3},
		"no healthy decode worker":   {[]pool.Member{newIdleMember(engine.Prefill), newMember(engine.Decode, pool.Down, engine.Report{})}, 64, 1},
		"no healthy prefill worker":  {[]pool.Member{newIdleMember(engine.Decode), newIdleMember(engine.Decode), newMember(pool.Both, pool.Draining, engine.Report{})}, 128, 2},
		"no healthy worker":          {[]pool.Member{newMember(pool.Both, pool.Down, engine.Report{})}, 64, 1},
		"MaxRunning not reported":    {[]pool.Member{{Role: pool.Both, Health: pool.Healthy}}, 256, 1},
		"limited by pages":           {newBusyPool(engine.Report{Status: engine.Status{Running: 4, Pages: 1000, PagesInUse: 500}}), 9, 1},
		"lightly loaded peer":        {newBusyPool(engine.Report{PeerSequenceCount: 10, PeerGatewayCount: 1}), 54, 1},
		"peers use all slots":        {newBusyPool(engine.Report{PeerSequenceCount: 64, PeerGatewayCount: 3}), 16, 1},
	} {
		if actual, expected := queue.ComputeCapacity(testCase.members), (queue.Capacity{SlotCount: testCase.slotCount, PrefillWorkerCount: testCase.prefillWorkerCount}); actual != expected {
			t.Errorf("%s: actual %+v, expected %+v", name, actual, expected)
		}
	}
}
