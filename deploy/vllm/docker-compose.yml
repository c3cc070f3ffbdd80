# export KVRELAY_API_KEY=… VLLM_API_KEY=…
# docker compose -f deploy/vllm/docker-compose.yml up --wait
#
# vLLM on two NVIDIA GPUs, with the API on http://127.0.0.1:8000 and the dashboard
# on port 8001. See docs/vllm.md.
name: kvrelay-vllm

x-vllm: &vllm
  build: ../../connectors/vllm
  command:
    - ${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --shutdown-timeout=120 # Without it, SIGTERM aborts every request.
    - --gpu-memory-utilization=0.92 # vLLM's default, 1, does not allow for the connector's device buffers.
    - --enable-prompt-tokens-details
    - --middleware=kvrelay_vllm.worker_report.ReportMiddleware
    - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
    - --kv-transfer-config
    - >-
      {"kv_connector": "KVRelayConnector", "kv_connector_module_path": "kvrelay_vllm.connector",
      "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
  environment:
    KVRELAY_STORE: redis://redis:6379
    VLLM_API_KEY: ${VLLM_API_KEY:?set it to a key for the gateway to send to vLLM}
    VLLM_BATCH_INVARIANT: ${VLLM_BATCH_INVARIANT:-0} # With 1, a failover keeps the answer's bytes.
    HF_TOKEN:
  volumes: ["weights:/root/.cache/huggingface"]
  shm_size: 16gb
  restart: unless-stopped
  stop_grace_period: 130s
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
    interval: 5s
    start_period: 30m # for the download

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  gateway:
    <<: *confined
    build: ../..
    command: [gateway, --engine, vllm, --prefill, "dns+http://prefill:8000", --decode, "dns+http://decode:8000"]
    environment:
      KVRELAY_MODEL: ${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      KVRELAY_LISTEN: 0.0.0.0:8000
      KVRELAY_ADMIN_LISTEN: 0.0.0.0:8001
      KVRELAY_API_KEY: ${KVRELAY_API_KEY:?set it to a key for clients}
      KVRELAY_ADMIN_KEY: ${KVRELAY_ADMIN_KEY:-$KVRELAY_API_KEY}
      KVRELAY_WORKER_SECRET: ${VLLM_API_KEY}
      KVRELAY_MODE:
      HF_TOKEN:
    # vLLM's ports are not published: its key guards only some of its routes.
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["models:/models"]
    stop_grace_period: 30s
    depends_on:
      prefill: {condition: service_started}
      decode: {condition: service_started}
    healthcheck:
      test: [CMD, kvrelay, health, --ready]
      interval: 2s
      start_period: 30m

  prefill:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  decode:
    <<: *vllm
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  redis:
    <<: *confined
    image: redis:8.12-alpine
    user: redis
    # A cache: bounded, evicting and never saved, since a lost block is recomputed.
    command: [redis-server, --maxmemory, 16gb, --maxmemory-policy, volatile-lru, --save, "", --appendonly, "no"]
    tmpfs: [/data]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s

volumes:
  models:
  weights:
