# Generated from deploy/prometheus/alerts.yaml by go generate, which overwrites edits.
# Alerts for faults that kvrelay tolerates, which would otherwise be undetected, and for outages.
# Scrape each gateway's admin listener and each worker. docs/monitoring.md has the response to each alert.
groups:
  - name: kvrelay
    rules:
      # Corruption is never expected, so one block fires the alert. With vLLM workers, the counter has no reason label.
      - alert: KvrelayDamagedBlocks
        expr: sum by (job, instance, reason) (increase(kvrelay_kv_blocks_bad_total{reason!~"vanished|timeout|error"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has read corrupt blocks from the store{{ with $labels.reason }} ({{ . }}){{ end }}."

      # A block occasionally expires between its lookup and its read, so the threshold is a ratio.
      - alert: KvrelayBlockLoadsFailing
        expr: |
          sum by (job, instance) (rate(kvrelay_kv_blocks_bad_total{reason=~"vanished|timeout|error"}[5m]))
          > 0.05 * (
            sum by (job, instance) (rate(kvrelay_kv_blocks_bad_total[5m]))
            + sum by (job, instance) (rate(kvrelay_kv_blocks_loaded_total[5m]))
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the block loads of {{ $labels.instance }} fail."

      - alert: KvrelayStoreDown
        expr: count by (job) (kvrelay_store_up == 0)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The store is down for {{ $value }} of the processes of {{ $labels.job }}."

      - alert: KvrelayStoreSavesPaused
        expr: count by (job) (kvrelay_store_saves_paused == 1 or vllm:kvrelay_store_saves_paused == 1)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Redis has no maxmemory, and {{ $value }} of the workers of {{ $labels.job }} have paused their saves."

      - alert: KvrelayHandoffsEmpty
        expr: |
          sum by (job, model) (rate(kvrelay_handoffs_total{result="empty"}[5m]))
          / sum by (job, model) (rate(kvrelay_handoffs_total[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Prefill ran and nothing was loaded in {{ $value | humanizePercentage }} of the hand-offs of {{ $labels.model }}."

      - alert: KvrelayNoHealthyWorker
        expr: sum by (job, instance, model) (kvrelay_model_workers_healthy) == 0
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has no healthy worker for {{ $labels.model }}."

      # A pool that has had no healthy worker for a day is assumed to be intentionally empty.
      - alert: KvrelayPoolEmpty
        expr: |
          kvrelay_model_workers_healthy == 0
          and on (job, model, role) max_over_time(kvrelay_model_workers_healthy[1d]) > 0
          and on (job, instance, model) kvrelay_model_workers_healthy > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no healthy {{ $labels.role }} worker for {{ $labels.model }}, so the other pool runs both stages."

      # A rolling upgrade also mixes fingerprints, so the alert fires only after 15 minutes.
      - alert: KvrelayFingerprintsDiffer
        expr: max by (job, model) (kvrelay_model_fingerprints) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The workers of {{ $labels.model }} have {{ $value }} fingerprints, and streams cannot fail over between them."

      - alert: KvrelayHandoffMismatch
        expr: max by (job, model) (kvrelay_model_handoff_mismatches) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} of the decode workers of {{ $labels.model }} cannot load the prefill pool's blocks."

      - alert: KvrelayQueueFull
        expr: sum by (job, model) (rate(kvrelay_queue_refused_total[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The queue of {{ $labels.model }} is full, and requests are being refused."

      # kvrelay_requests_total counts only the POST of a background response, so it omits these failures.
      - alert: KvrelayBackgroundResponsesFailing
        expr: |
          sum by (job) (rate(kvrelay_background_runs_total{outcome="failed"}[10m]))
          / sum by (job) (rate(kvrelay_background_runs_total{outcome=~"finished|failed"}[10m])) > 0.05
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the background responses of {{ $labels.job }} fail."

      # A rolling upgrade also causes declines, so the alert fires only after 15 minutes.
      - alert: KvrelayBackgroundTakeoversDeclined
        expr: sum by (job, instance) (rate(kvrelay_background_runs_total{outcome="declined"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot continue background responses, and leaves them to other gateways."

      # One drain or crash causes a burst of takeovers, which leaves the 5 minute window before the alert fires.
      - alert: KvrelayBackgroundTakeoversFrequent
        expr: |
          sum by (job) (rate(kvrelay_background_takeovers_total[5m]))
          > 0.1 * sum by (job) (rate(kvrelay_background_runs_total{outcome=~"finished|failed"}[5m]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The background responses of {{ $labels.job }} keep moving between gateways."

      - alert: KvrelayResponseSavesFailing
        expr: sum by (job) (rate(kvrelay_response_save_failures_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The gateways of {{ $labels.job }} fail to store responses."

      - alert: KvrelayConfigReloadFailed
        expr: kvrelay_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} failed to reload, and still has its previous settings, keys and certificate."
