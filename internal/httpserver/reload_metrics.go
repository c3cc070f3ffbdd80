package httpserver

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// reloadMetrics describe the last reload. As in Prometheus, the start counts as a successful one.
type reloadMetrics struct {
	isSuccessful, successTime prometheus.Gauge
}

func newReloadMetrics(registry prometheus.Registerer) reloadMetrics {
	factory := promauto.With(registry)
	metrics := reloadMetrics{
		factory.NewGauge(prometheus.GaugeOpts{Name: "kvrelay_config_last_reload_successful", Help: "0 if the last reload failed, and otherwise 1."}),
		factory.NewGauge(prometheus.GaugeOpts{
			Name: "kvrelay_config_last_reload_success_timestamp_seconds", Help: "Unix time of the last successful reload, or of the start.",
		}),
	}
	metrics.recordResult(nil)
	return metrics
}

func (m reloadMetrics) recordResult(err error) {
	if err != nil {
		m.isSuccessful.Set(0)
		return
	}
	m.successTime.SetToCurrentTime()
	m.isSuccessful.Set(1)
}
