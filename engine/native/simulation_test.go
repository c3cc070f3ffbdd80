package native

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/kvstore"
)

var (
	firstSeedFlag = flag.Uint64("seed", 0, "the simulation's first seed")
	seedCountFlag = flag.Uint64("seeds", 2000, "how many seeds to simulate")
)

// TestSimulation runs up to three workers on one store. A seed determines their limits, their speculation, the tenants,
// the requests, the interleaving, and every cancellation, preemption and fault. It asserts each token,
// each saved block and the page count after each step. At the end, every client must have finished
// and every page must be free.
func TestSimulation(t *testing.T) {
	var total engine.Counters
	for seed := *firstSeedFlag; seed < *firstSeedFlag+*seedCountFlag; seed++ {
		counters, failure := runSimulation(seed)
		if failure != nil {
			t.Fatalf("%v\nTo repeat it: go test ./engine/native -run TestSimulation -seed %d -seeds 1", failure, seed)
		}
		total.Add(counters)
	}
	t.Logf("%+v", total)
	if *seedCountFlag >= 100 && min(total.CachedTokens, total.BlocksLoaded, total.BlocksBad, total.TokensRecomputed, total.Preemptions, total.Failovers,
		total.AcceptedProposals, total.RejectedProposals) == 0 {
		t.Error("a counter is 0, so the seeds did not cover every kind of event")
	}
}

func TestSeedDeterminesSimulationResult(t *testing.T) {
	for seed := range uint64(50) {
		firstCounters, _ := runSimulation(seed)
		if secondCounters, _ := runSimulation(seed); secondCounters != firstCounters {
			t.Fatalf("seed %d: first run %+v, second run %+v", seed, firstCounters, secondCounters)
		}
	}
}

// A simulation is the state of the run for one seed.
type simulation struct {
	*rand.Rand
	shape                                    kvstore.Shape
	faultProbability                         float64 // of each fault; 0 disables faults
	loadStepProbability, saveStepProbability float64
	workers                                  []*simulatedWorker
	shares                                   []engine.Share               // one per tenant
	expectedPayloads                         map[kvstore.BlockHash][]byte // of every block that may be written
	counters                                 engine.Counters
}

func (s *simulation) drawBool(probability float64) bool { return s.Float64() < probability }

func (*simulation) failf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }

func chooseRandom[T any](sim *simulation, choices ...T) T { return choices[sim.IntN(len(choices))] }

func runSimulation(seed uint64) (counters engine.Counters, failure any) {
	defer func() { failure = recover() }()
	sim := &simulation{Rand: rand.New(rand.NewPCG(seed, 0)), expectedPayloads: map[kvstore.BlockHash][]byte{}}
	sim.shape = kvstore.Shape{DType: kvstore.BF16, Layers: 1, Heads: 1 + sim.IntN(2), Tokens: chooseRandom(sim, 1, 2, 2, 3, 4, 4, 4, testBlockSize), HeadSize: 2}
	sim.faultProbability, sim.loadStepProbability, sim.saveStepProbability = chooseRandom(sim, 0, 0.01, 0.05, 0.2), chooseRandom(sim, 0.02, 0.3, 0.9), chooseRandom(sim, 0.02, 0.3, 0.9)
	for tenantID := range chooseRandom[uint64](sim, 1, 2, 2, 3, 5) {
		sim.shares = append(sim.shares, engine.Share{TenantID: tenantID, Weight: chooseRandom(sim, 0, 1, 3, 100), Priority: chooseRandom(sim, engine.PriorityInteractive, engine.PriorityInteractive, engine.PriorityBatch)})
	}
	store := &simulatedStore{simulation: sim, values: map[kvstore.BlockHash][]byte{}}
	maxSequencePageCount := 2 + sim.IntN(40/sim.shape.Tokens%12+1) // of the longest sequence
	for range 1 + sim.IntN(3) {
		cfg := Config{
			BlockSize: sim.shape.Tokens, CacheTokens: (maxSequencePageCount + chooseRandom(sim, 0, 1, sim.IntN(2*maxSequencePageCount))) * sim.shape.Tokens,
			MaxBatchTokens: chooseRandom(sim, 1, 3, 7, 64), MaxSeqs: chooseRandom(sim, 1, 3, 16, 16),
			Store: store, SyncLoad: sim.drawBool(0.3), Log: zerolog.Nop(),
		}
		worker := sim.newWorker(cfg)
		if sim.drawBool(0.7) {
			worker.enableSpeculation(cfg, sim.drawBool(0.5))
		}
		sim.workers = append(sim.workers, worker)
	}
	sim.runClients(store, maxSequencePageCount*sim.shape.Tokens)
	return sim.counters, nil
}

func (s *simulation) runClients(store *simulatedStore, contextLen int) {
	var clients []*simulatedClient
	histories := [][]int32{nil}
	pendingArrivalCount, arrivalProbability := 2+s.IntN(8), chooseRandom(s, 0.02, 0.2, 1)
	for iteration := 0; ; iteration++ {
		busyWorkers := slices.DeleteFunc(slices.Clone(s.workers), func(worker *simulatedWorker) bool { return !worker.isBusy() })
		switch {
		case iteration == 1_000_000:
			s.failf("the simulation did not finish in 1,000,000 iterations")
		case pendingArrivalCount > 0 && (len(busyWorkers) == 0 || s.drawBool(arrivalProbability)):
			client := s.newClient(chooseRandom(s, histories...), contextLen)
			pendingArrivalCount, clients, histories = pendingArrivalCount-1, append(clients, client), append(histories, client.getHistory())
		case len(busyWorkers) == 0:
			s.assertFinalState(clients)
			return
		case s.drawBool(s.faultProbability):
			store.corruptRandomValue()
		case len(clients) > 0 && s.drawBool(0.03):
			chooseRandom(s, clients...).injectInterruption()
		default:
			chooseRandom(s, busyWorkers...).runRandomGoroutine()
		}
		clients = slices.DeleteFunc(clients, func(client *simulatedClient) bool { return !client.readEvents() })
	}
}

func (s *simulation) assertFinalState(unfinishedClients []*simulatedClient) {
	if len(unfinishedClients) > 0 {
		s.failf("%d clients are unfinished, but every worker is idle", len(unfinishedClients))
	}
	for _, worker := range s.workers {
		if status := worker.scheduler.GetStatus(); status.Running+status.Waiting+status.PagesInUse+len(worker.sequences) != 0 {
			s.failf("an idle worker has %+v and %d open streams", status, len(worker.sequences))
		}
	}
	if s.faultProbability == 0 && s.counters.BlocksBad+s.counters.TokensRecomputed != 0 {
		s.failf("expected no bad block or recomputed token without faults, actual %+v", s.counters)
	}
}

// A simulatedClient simulates a client and the relay that runs its stages.
type simulatedClient struct {
	*simulation
	req            engine.Request
	expectedTokens []engine.Token // not yet received
	worker         *simulatedWorker
	stage          *sequence
	isDone         bool
}

// newClient starts a client whose prompt extends a prefix of history.
func (s *simulation) newClient(history []int32, contextLen int) *simulatedClient {
	prompt := slices.Clone(history[:min(chooseRandom(s, len(history), s.IntN(len(history)+1)), contextLen-1)])
	for remainingCount := s.IntN(contextLen - len(prompt)); remainingCount > 0 || len(prompt) == 0; remainingCount -= 2 {
		prompt = append(prompt, s.Int32N(fakeVocabSize))
	}
	client := s.newClientForRequest(engine.Request{
		Prompt: prompt, MaxLen: chooseRandom(s, contextLen, len(prompt)+s.IntN(contextLen-len(prompt)+1)),
		Sampling: engine.Sampling{Temperature: chooseRandom[float32](s, 0, 1), FrequencyPenalty: chooseRandom[float32](s, 0, 0.5)},
		Seed:     s.Uint64N(2), StopIDs: []int32{s.Int32N(fakeVocabSize)}, RootHash: [32]byte{chooseRandom[byte](s, 0, 0, 0, 1)},
		Share: chooseRandom(s, s.shares...), Logprobs: true, PromptLogprobStart: chooseRandom(s, 0, 0, 0, s.IntN(len(prompt)+1)),
	})
	if s.drawBool(0.5) {
		client.req.Prediction = s.generatePrediction(client.getHistory()[len(prompt):])
	}
	client.startStage()
	return client
}

// newClientForRequest returns a client that has not started a stage.
func (s *simulation) newClientForRequest(req engine.Request) *simulatedClient {
	client := &simulatedClient{simulation: s, req: req}
	var expectedPayloads map[kvstore.BlockHash][]byte
	client.expectedTokens, expectedPayloads = computeExpected(s.shape, &client.req)
	maps.Copy(s.expectedPayloads, expectedPayloads)
	return client
}

// getHistory returns the prompt followed by the expected generated tokens.
func (c *simulatedClient) getHistory() []int32 {
	history := slices.Clone(c.req.Prompt)
	for _, token := range c.expectedTokens {
		if token.Position == len(history) {
			history = append(history, token.ID)
		}
	}
	return history
}

func (c *simulatedClient) startStage() {
	c.startStageUntil(chooseRandom(c.simulation, 0, c.req.Len()+1, c.req.Len()+1+c.IntN(8)))
}

func (c *simulatedClient) startStageUntil(pauseAt int) {
	req := c.req
	req.PauseAt = pauseAt
	if err := req.Validate(fakeVocabSize, req.MaxLen); err != nil {
		c.failf("%v", err)
	}
	worker, stage := chooseRandom(c.simulation, c.workers...), newSequence(&req)
	c.worker, c.stage = worker, stage
	worker.postCallback(func() { worker.addSequence(stage) })
}

// endStage cancels the current stage, as [Engine.Continue] does at the end of every stream.
func (c *simulatedClient) endStage() {
	worker, stage := c.worker, c.stage
	worker.postCallback(func() { worker.cancelSequence(stage) })
}

// readEvents asserts the queued events, and reports whether the client is still unfinished.
func (c *simulatedClient) readEvents() bool {
	for !c.isDone {
		event, ok, isOpen := c.stage.events.poll()
		switch {
		case !ok && isOpen:
			return true
		case !ok && c.req.Len() != c.stage.req.PauseAt:
			c.failf("a stream closed before PauseAt, without a finish reason: %v", c.stage.err)
		case !ok:
			c.endStage()
			c.startStage()
		case event.Kind == engine.EventToken || event.Kind == engine.EventPromptLogprob:
			if len(c.expectedTokens) == 0 || !isSameToken(event.Token, c.expectedTokens[0]) {
				c.failf("actual %+v, expected %+v", event.Token, c.expectedTokens)
			}
			c.expectedTokens = c.expectedTokens[1:]
		}
		c.req.Advance(&event)
		c.counters.Add(event.Counters)
		if c.isDone = event.FinishReason != ""; c.isDone && len(c.expectedTokens) > 0 {
			c.failf("finished without %+v", c.expectedTokens)
		}
	}
	c.endStage()
	return false
}

// injectInterruption preempts the client's sequence, cancels the request, or fails over to a
// random worker without a flush.
func (c *simulatedClient) injectInterruption() {
	switch worker, stage := c.worker, c.stage; {
	case c.drawBool(0.6):
		worker.postCallback(func() {
			if stage.Pages != nil {
				worker.scheduler.Preempt(stage.Sequence)
			}
		})
	case c.drawBool(0.4):
		c.isDone = true
	case c.faultProbability > 0:
		c.counters.Failovers++
		c.endStage()
		c.startStage()
	}
}
