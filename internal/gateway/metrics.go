package gateway

import (
	"github.com/prometheus/client_golang/prometheus"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/telemetry"
)

// Describe sends no descriptor, which makes m an unchecked collector: its series change with the served models.
func (*modelManager) Describe(chan<- *prometheus.Desc) {}

// Collect exports the state of the pools and queues.
func (m *modelManager) Collect(metrics chan<- prometheus.Metric) {
	newDesc := func(name, help string, labelNames ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labelNames, nil)
	}
	var (
		healthyWorkers      = newDesc("kvrelay_workers_healthy", "Workers that accept new sequences. A worker with both roles counts in each.", "role")
		modelHealthyWorkers = newDesc("kvrelay_model_workers_healthy", "kvrelay_workers_healthy for one model.", "model", "role")
		workerLoad          = newDesc("kvrelay_worker_load", "Sequences that this gateway has sent to a worker, or has reserved it for.", "model", "worker")
		workerDrained       = newDesc("kvrelay_worker_drained", "1 while an operator has drained the worker on this gateway.", "model", "worker")
		waitingSequences    = newDesc("kvrelay_queue_sequences", "Sequences that wait for a concurrency slot.", "model")
		waitingTokens       = newDesc("kvrelay_queue_tokens", "Prompt tokens of the waiting sequences.", "model")
		slots               = newDesc("kvrelay_queue_places", "Concurrency slots: sequences that this gateway runs on the workers at once.", "model")
		usedSlots           = newDesc("kvrelay_queue_places_in_use", "Sequences that hold a concurrency slot.", "model")
		fingerprints        = newDesc("kvrelay_model_fingerprints", "Distinct fingerprints among the workers in service. Streams fail over only within one.", "model")
		handoffMismatches   = newDesc("kvrelay_model_handoff_mismatches", "Decode workers whose block namespace differs from that of every prefill worker with their fingerprint.", "model")
	)
	sendGauge := func(desc *prometheus.Desc, value int, labelValues ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labelValues...)
	}
	roles, totalHealthyCounts := []engine.Role{engine.Prefill, engine.Decode}, map[engine.Role]int{}
	for _, model := range m.listModels() {
		modelLabel, healthyCounts := telemetry.SanitizeLabel(model.names[0]), map[engine.Role]int{}
		stats := model.queue.Stats()
		sendGauge(waitingSequences, stats.Waiting.Sequences, modelLabel)
		sendGauge(waitingTokens, stats.Waiting.Tokens, modelLabel)
		sendGauge(slots, stats.SlotCount, modelLabel)
		sendGauge(usedSlots, stats.Running, modelLabel)
		members := model.pool.ListMembers()
		compatibility := pool.CheckCompatibility(members)
		sendGauge(fingerprints, compatibility.FingerprintCount, modelLabel)
		sendGauge(handoffMismatches, compatibility.HandOffMismatchCount, modelLabel)
		for _, member := range members {
			sendGauge(workerLoad, member.Load, modelLabel, member.Name)
			drainedValue := 0
			if member.IsDrained {
				drainedValue = 1
			}
			sendGauge(workerDrained, drainedValue, modelLabel, member.Name)
			if member.Health == pool.Healthy {
				healthyCounts[member.Role]++
			}
		}
		for _, role := range roles {
			healthyCount := healthyCounts[role] + healthyCounts[pool.Both]
			sendGauge(modelHealthyWorkers, healthyCount, modelLabel, string(role))
			totalHealthyCounts[role] += healthyCount
		}
	}
	for _, role := range roles {
		sendGauge(healthyWorkers, totalHealthyCounts[role], string(role))
	}
}
