package vllm

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	prommodel "github.com/prometheus/common/model"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
)

func TestSaveStateFollowsConnectorCounters(t *testing.T) {
	var previous httpworker.ServerState
	for _, probe := range []struct {
		name                     string
		store                    engine.StoreState
		savedCount, droppedCount int
		expected                 bool
	}{
		{"drops before the first probe", engine.StoreUp, 0, 5, false},
		{"only drops", engine.StoreUp, 0, 6, true},
		{"no writes", engine.StoreUp, 0, 6, true},
		{"saves and drops", engine.StoreUp, 4, 7, false},
		{"an outage", engine.StoreDown, 4, 8, false},
		{"drops at the end of the outage", engine.StoreUp, 4, 9, false},
	} {
		var text strings.Builder
		for name, count := range map[string]int{"saved": probe.savedCount, "dropped": probe.droppedCount} {
			fmt.Fprintf(&text, "# TYPE vllm:kvrelay_kv_blocks_%[1]s_total counter\nvllm:kvrelay_kv_blocks_%[1]s_total %d\n", name, count)
		}
		parser := expfmt.NewTextParser(prommodel.UTF8Validation)
		families, err := parser.TextToMetricFamilies(strings.NewReader(text.String()))
		if err != nil {
			t.Fatal(err)
		}
		state := httpworker.ServerState{Model: "m", Store: probe.store}
		if metricFamilies(families).updateSaveState(&state, &previous); state.Status.IsSaveFailing != probe.expected {
			t.Errorf("IsSaveFailing after %s: actual %t, expected %t", probe.name, state.Status.IsSaveFailing, probe.expected)
		}
		previous = state
	}
}
