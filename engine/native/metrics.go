package native

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kvrelay/engine"
	"kvrelay/internal/telemetry"
	"kvrelay/kvstore"
)

type metrics struct {
	*telemetry.CacheCounters
	blocksSkipped, blocksSaved, blocksDropped prometheus.Counter
	acceptedProposals, rejectedProposals      prometheus.Counter

	mu     sync.Mutex
	status engine.Status
}

func newMetrics(registerer prometheus.Registerer) *metrics {
	factory := promauto.With(registerer)
	newCounter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	var badBlockReasons []string
	for _, err := range []error{kvstore.ErrChecksum, kvstore.ErrHeader, kvstore.ErrSize, kvstore.ErrVanished, context.DeadlineExceeded, kvstore.ErrDown} {
		badBlockReasons = append(badBlockReasons, kvstore.ClassifyError(err))
	}
	result := &metrics{
		CacheCounters: telemetry.NewCacheCounters(registerer, badBlockReasons...),
		blocksSkipped: newCounter("kvrelay_kv_blocks_skipped_total", "Blocks not loaded because the store was slower than computing them, or their load waited past its deadline."),
		blocksSaved:   newCounter("kvrelay_kv_blocks_saved_total", "Blocks written to the store."),
		blocksDropped: newCounter("kvrelay_kv_blocks_dropped_total", "Blocks whose save was dropped because the store was slow or failing."),

		acceptedProposals: newCounter("kvrelay_speculation_accepted_tokens_total", "Proposed tokens that equalled the sampled token."),
		rejectedProposals: newCounter("kvrelay_speculation_rejected_tokens_total", "Proposed tokens that were computed and discarded."),
	}
	registerGauge := func(name, help string, getValue func(engine.Status) int) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(getValue(result.getStatus())) })
	}
	registerGauge("kvrelay_requests_running", "Sequences that hold pages.", func(s engine.Status) int { return s.Running })
	registerGauge("kvrelay_requests_waiting", "Sequences that wait for pages or for a slot in the batch.", func(s engine.Status) int { return s.Waiting })
	registerGauge("kvrelay_kv_pages", "Pages in the page pool.", func(s engine.Status) int { return s.Pages })
	registerGauge("kvrelay_kv_pages_in_use", "Pages held by a sequence or a transfer.", func(s engine.Status) int { return s.PagesInUse })
	return result
}

func (m *metrics) addCounters(delta engine.Counters) {
	m.Add(delta)
	m.acceptedProposals.Add(float64(delta.AcceptedProposals))
	m.rejectedProposals.Add(float64(delta.RejectedProposals))
}

// recordStatus stores status and increments its Progress. The step loop calls it once per step.
func (m *metrics) recordStatus(status engine.Status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	status.Progress = m.status.Progress + 1
	m.status = status
}

func (m *metrics) getStatus() engine.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.status
}
