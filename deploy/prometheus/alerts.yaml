# Alerts for what kvrelay survives, and so would otherwise suffer in silence.
# Scrape each gateway's admin listener and each worker. docs/operations.md says what to do about each alert.
groups:
  - name: kvrelay
    rules:
      # Damage is never normal, so one block is enough. A gateway in front of vLLM counts bad blocks with no reason.
      - alert: KvrelayDamagedBlocks
        expr: sum by (job, instance, reason) (increase(kvrelay_kv_blocks_bad_total{reason!~"vanished|timeout|error"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has read damaged blocks from the store{{ with $labels.reason }} ({{ . }}){{ end }}."

      # Now and then a block expires between its lookup and its read, so this one takes a share.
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
          summary: "Over 5% of the blocks that the store offers {{ $labels.instance }} do not arrive."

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

      # A pool that has had no worker for a day is taken to be empty on purpose.
      - alert: KvrelayPoolEmpty
        expr: |
          kvrelay_model_workers_healthy == 0
          and on (job, model, role) max_over_time(kvrelay_model_workers_healthy[1d]) > 0
          and on (job, instance, model) kvrelay_model_workers_healthy > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no healthy {{ $labels.role }} worker for {{ $labels.model }}, so the other pool does its work."

      # A rolling upgrade mixes fingerprints too, so this one waits.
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
