package telemetry

import (
	"maps"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"kvrelay/engine"
)

func TestCacheCountersExportEverySeriesAndCountBadBlocksOnce(t *testing.T) {
	for name, testCase := range map[string]struct {
		reasons           []string
		expectedBadSeries map[string]float64
	}{
		"without reasons": {nil, map[string]float64{"kvrelay_kv_blocks_bad_total": 2}},
		"with reasons":    {[]string{"checksum", "size"}, map[string]float64{"kvrelay_kv_blocks_bad_total reason=checksum": 0, "kvrelay_kv_blocks_bad_total reason=size": 0}},
	} {
		registry := prometheus.NewRegistry()
		NewCacheCounters(registry, testCase.reasons...).Add(engine.Counters{BlocksLoaded: 1, BlocksBad: 2, TokensRecomputed: 3, Preemptions: 4})

		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		actual := map[string]float64{}
		for _, family := range families {
			for _, metric := range family.GetMetric() {
				series := family.GetName()
				for _, label := range metric.GetLabel() {
					series += " " + label.GetName() + "=" + label.GetValue()
				}
				actual[series] = metric.GetCounter().GetValue()
			}
		}
		expected := map[string]float64{"kvrelay_kv_blocks_loaded_total": 1, "kvrelay_tokens_recomputed_total": 3, "kvrelay_preemptions_total": 4}
		maps.Copy(expected, testCase.expectedBadSeries)
		if !maps.Equal(actual, expected) {
			t.Errorf("%s: actual %v, expected %v", name, actual, expected)
		}
	}
}
