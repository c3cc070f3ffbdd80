package telemetry

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kvrelay/engine"
)

// CacheCounters export the [engine.Counters] that every backend reports, under
// the same metric names.
type CacheCounters struct {
	BlocksLoaded, TokensRecomputed, Preemptions prometheus.Counter
	BlocksBad                                   *prometheus.CounterVec

	hasReasonLabel bool
}

// NewCacheCounters registers the counters, unless registerer is nil. A backend that
// knows why a block is bad lists every reason in badBlockReasons, and increments
// BlocksBad itself with the label "reason". Without reasons, BlocksBad has no label.
func NewCacheCounters(registerer prometheus.Registerer, badBlockReasons ...string) *CacheCounters {
	factory := promauto.With(registerer)
	newCounter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	c := &CacheCounters{
		BlocksLoaded:     newCounter("kvrelay_kv_blocks_loaded_total", "Blocks loaded from the store, verified and used."),
		TokensRecomputed: newCounter("kvrelay_tokens_recomputed_total", "Tokens computed again because their block was bad or lost."),
		Preemptions:      newCounter("kvrelay_preemptions_total", "Sequences preempted because no page was free."),
		hasReasonLabel:   len(badBlockReasons) > 0,
	}
	badBlockOptions := prometheus.CounterOpts{Name: "kvrelay_kv_blocks_bad_total", Help: "Blocks that a lookup found and that then failed to load or to verify."}
	// Every series starts at 0: rate() would miss the increment that creates one.
	if c.hasReasonLabel {
		c.BlocksBad = factory.NewCounterVec(badBlockOptions, []string{"reason"})
		for _, reason := range badBlockReasons {
			c.BlocksBad.WithLabelValues(reason)
		}
	} else {
		c.BlocksBad = factory.NewCounterVec(badBlockOptions, nil)
		c.BlocksBad.WithLabelValues()
	}
	return c
}

// Add adds delta to the counters. It skips BlocksBad if that has the label "reason".
func (c *CacheCounters) Add(delta engine.Counters) {
	c.BlocksLoaded.Add(float64(delta.BlocksLoaded))
	c.TokensRecomputed.Add(float64(delta.TokensRecomputed))
	c.Preemptions.Add(float64(delta.Preemptions))
	if !c.hasReasonLabel {
		c.BlocksBad.WithLabelValues().Add(float64(delta.BlocksBad))
	}
}
