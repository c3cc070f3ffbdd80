# promtool test rules deploy/prometheus/alerts_test.yaml
# Each alert has series that must fire it, and similar series that must not. The sample interval is 1 minute.
rule_files: [alerts.yaml]

tests:
  - name: one corrupt block fires an alert that resolves after 10 minutes
    interval: 1m
    input_series:
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="a", reason="checksum"}', values: 0x4 1x20}
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="a", reason="vanished"}', values: 0x4 1x20}
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="restarted", reason="size"}', values: 3x4 0x20}
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="vllm"}', values: 0x4 1x20}
    alert_rule_test:
      - {alertname: KvrelayDamagedBlocks, eval_time: 4m}
      - alertname: KvrelayDamagedBlocks
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: a, reason: checksum}
            exp_annotations: {summary: a has read corrupt blocks from the store (checksum).}
          - exp_labels: {severity: warning, job: k, instance: vllm}
            exp_annotations: {summary: vllm has read corrupt blocks from the store.}
      - {alertname: KvrelayDamagedBlocks, eval_time: 16m}

  - name: a load failure ratio of 10% fires an alert, and 1% does not
    interval: 1m
    input_series:
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="a", reason="timeout"}', values: 0+10x20}
      - {series: 'kvrelay_kv_blocks_loaded_total{job="k", instance="a"}', values: 0+90x20}
      - {series: 'kvrelay_kv_blocks_bad_total{job="k", instance="b", reason="vanished"}', values: 0+1x20}
      - {series: 'kvrelay_kv_blocks_loaded_total{job="k", instance="b"}', values: 0+99x20}
    alert_rule_test:
      - {alertname: KvrelayBlockLoadsFailing, eval_time: 8m}
      - alertname: KvrelayBlockLoadsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: a}
            exp_annotations: {summary: Over 5% of the block loads of a fail.}

  - name: a rolling upgrade fires no alert, and a permanent difference between workers does
    interval: 1m
    input_series:
      - {series: 'kvrelay_model_fingerprints{job="k", instance="a", model="mixed"}', values: 2x20}
      - {series: 'kvrelay_model_fingerprints{job="k", instance="b", model="mixed"}', values: 2x20}
      - {series: 'kvrelay_model_fingerprints{job="k", instance="a", model="upgraded"}', values: 2x10 1x9}
      - {series: 'kvrelay_model_handoff_mismatches{job="k", instance="a", model="mixed"}', values: 1x20}
      - {series: 'kvrelay_model_handoff_mismatches{job="k", instance="a", model="upgraded"}', values: 1x10 0x9}
    alert_rule_test:
      - {alertname: KvrelayFingerprintsDiffer, eval_time: 10m}
      - alertname: KvrelayFingerprintsDiffer
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, model: mixed}
            exp_annotations: {summary: "The workers of mixed have 2 fingerprints, and streams cannot fail over between them."}
      - {alertname: KvrelayHandoffMismatch, eval_time: 10m}
      - alertname: KvrelayHandoffMismatch
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, model: mixed}
            exp_annotations: {summary: 1 of the decode workers of mixed cannot load the prefill pool's blocks.}

  - name: a transient store failure is ignored, and an outage fires one alert
    interval: 1m
    input_series:
      - {series: 'kvrelay_store_up{job="k", instance="a"}', values: 1 0 1 1 0 0 0 1}
      - {series: 'kvrelay_store_up{job="k", instance="b"}', values: 1 0 1 1 0 0 0 1}
      - {series: 'kvrelay_store_up{job="k", instance="c"}', values: 1x7}
    alert_rule_test:
      - {alertname: KvrelayStoreDown, eval_time: 1m}
      - alertname: KvrelayStoreDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: k}
            exp_annotations: {summary: The store is down for 2 of the processes of k.}
      - {alertname: KvrelayStoreDown, eval_time: 7m}

  - name: a short pause of saves is ignored, and a long one fires one alert for native and vLLM workers
    interval: 1m
    input_series:
      - {series: 'kvrelay_store_saves_paused{job="k", instance="a", reason="no_maxmemory"}', values: 0 1 0 0 1 1 1 0}
      - {series: 'kvrelay_store_saves_paused{job="k", instance="b", reason="no_maxmemory"}', values: 0x7}
      - {series: 'vllm:kvrelay_store_saves_paused{job="k", instance="c", reason="no_maxmemory"}', values: 0 0 0 0 1 1 1 0}
    alert_rule_test:
      - {alertname: KvrelayStoreSavesPaused, eval_time: 1m}
      - alertname: KvrelayStoreSavesPaused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: k}
            exp_annotations: {summary: "Redis has no maxmemory, and 2 of the workers of k have paused their saves."}
      - {alertname: KvrelayStoreSavesPaused, eval_time: 7m}

  - name: 100% empty hand-offs fire an alert, and 5% or no traffic do not
    interval: 1m
    input_series:
      - {series: 'kvrelay_handoffs_total{job="k", model="broken", result="empty"}', values: 0+5x20}
      - {series: 'kvrelay_handoffs_total{job="k", model="broken", result="ok"}', values: 0x20}
      - {series: 'kvrelay_handoffs_total{job="k", model="healthy", result="empty"}', values: 0+5x20}
      - {series: 'kvrelay_handoffs_total{job="k", model="healthy", result="ok"}', values: 0+95x20}
      - {series: 'kvrelay_handoffs_total{job="k", model="idle", result="empty"}', values: 7x20}
      - {series: 'kvrelay_handoffs_total{job="k", model="idle", result="ok"}', values: 0x20}
    alert_rule_test:
      - {alertname: KvrelayHandoffsEmpty, eval_time: 8m}
      - alertname: KvrelayHandoffsEmpty
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, model: broken}
            exp_annotations: {summary: Prefill ran and nothing was loaded in 100% of the hand-offs of broken.}

  - name: losing all workers or the prefill pool fires an alert, and a pool that was always empty does not
    interval: 1m
    input_series:
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="unavailable", role="prefill"}', values: 1 1 0x8}
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="unavailable", role="decode"}', values: 2 2 0x8}
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="degraded", role="prefill"}', values: 1 1 0x8}
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="degraded", role="decode"}', values: 2x10}
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="decode-only", role="prefill"}', values: 0x10}
      - {series: 'kvrelay_model_workers_healthy{job="k", instance="g", model="decode-only", role="decode"}', values: 2x10}
    alert_rule_test:
      - {alertname: KvrelayNoHealthyWorker, eval_time: 1m}
      - alertname: KvrelayNoHealthyWorker
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: k, instance: g, model: unavailable}
            exp_annotations: {summary: g has no healthy worker for unavailable.}
      - {alertname: KvrelayPoolEmpty, eval_time: 3m}
      - alertname: KvrelayPoolEmpty
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: g, model: degraded, role: prefill}
            exp_annotations: {summary: "g has no healthy prefill worker for degraded, so the other pool runs both stages."}

  - name: sustained queue rejections fire an alert, and a single burst does not
    interval: 1m
    input_series:
      - {series: 'kvrelay_queue_refused_total{job="k", model="burst"}', values: 0 0 500x10}
      - {series: 'kvrelay_queue_refused_total{job="k", model="overloaded"}', values: 0+3x12}
    alert_rule_test:
      - {alertname: KvrelayQueueFull, eval_time: 3m}
      - alertname: KvrelayQueueFull
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: k, model: overloaded}
            exp_annotations: {summary: "The queue of overloaded is full, and requests are being refused."}

  - name: 20% failed background responses fire an alert, and 1% or cancellations do not
    interval: 1m
    input_series:
      - {series: 'kvrelay_background_runs_total{job="k", outcome="finished"}', values: 0+8x20}
      - {series: 'kvrelay_background_runs_total{job="k", outcome="failed"}', values: 0+2x20}
      - {series: 'kvrelay_background_runs_total{job="k", outcome="released"}', values: 0+90x20}
      - {series: 'kvrelay_background_runs_total{job="healthy", outcome="finished"}', values: 0+99x20}
      - {series: 'kvrelay_background_runs_total{job="healthy", outcome="failed"}', values: 0+1x20}
      - {series: 'kvrelay_background_runs_total{job="healthy", outcome="fenced"}', values: 0+50x20}
    alert_rule_test:
      - {alertname: KvrelayBackgroundResponsesFailing, eval_time: 10m}
      - alertname: KvrelayBackgroundResponsesFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, job: k}
            exp_annotations: {summary: 20% of the background responses of k fail.}

  - name: sustained takeovers and declines fire alerts, and those of one rolling upgrade do not
    interval: 1m
    input_series:
      - {series: 'kvrelay_background_runs_total{job="k", instance="a", outcome="finished"}', values: 0+10x20}
      - {series: 'kvrelay_background_runs_total{job="k", instance="a", outcome="declined"}', values: 0x20}
      - {series: 'kvrelay_background_runs_total{job="k", instance="b", outcome="declined"}', values: 0+2x20}
      - {series: 'kvrelay_background_takeovers_total{job="k", instance="b"}', values: 0+2x20}
      - {series: 'kvrelay_background_runs_total{job="upgraded", instance="c", outcome="finished"}', values: 0+10x20}
      - {series: 'kvrelay_background_runs_total{job="upgraded", instance="c", outcome="declined"}', values: 0+5x5 25x15}
      - {series: 'kvrelay_background_takeovers_total{job="upgraded", instance="c"}', values: 0+50x5 250x15}
      - {series: 'kvrelay_background_runs_total{job="busy", instance="d", outcome="finished"}', values: 0+100x20}
      - {series: 'kvrelay_background_takeovers_total{job="busy", instance="d"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: KvrelayBackgroundTakeoversDeclined, eval_time: 8m}
      - alertname: KvrelayBackgroundTakeoversDeclined
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: b}
            exp_annotations: {summary: "b cannot continue background responses, and leaves them to other gateways."}
      - {alertname: KvrelayBackgroundTakeoversFrequent, eval_time: 8m}
      - alertname: KvrelayBackgroundTakeoversFrequent
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: k}
            exp_annotations: {summary: The background responses of k keep moving between gateways.}

  - name: sustained failures to store responses fire an alert, and a single burst does not
    interval: 1m
    input_series:
      - {series: 'kvrelay_response_save_failures_total{job="k"}', values: 0+1x12}
      - {series: 'kvrelay_response_save_failures_total{job="burst"}', values: 0 0 50x10}
    alert_rule_test:
      - {alertname: KvrelayResponseSavesFailing, eval_time: 3m}
      - alertname: KvrelayResponseSavesFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: k}
            exp_annotations: {summary: The gateways of k fail to store responses.}

  - name: a failed reload fires an alert until one succeeds, and a prompt correction does not
    interval: 1m
    input_series:
      - {series: 'kvrelay_config_last_reload_successful{job="k", instance="a"}', values: 1 0x7 1}
      - {series: 'kvrelay_config_last_reload_successful{job="k", instance="corrected"}', values: 1 0 0 1x6}
    alert_rule_test:
      - {alertname: KvrelayConfigReloadFailed, eval_time: 2m}
      - alertname: KvrelayConfigReloadFailed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: k, instance: a}
            exp_annotations: {summary: "a failed to reload, and still has its previous settings, keys and certificate."}
      - {alertname: KvrelayConfigReloadFailed, eval_time: 9m}
