# Qwen3-8B in bf16, on one 48 GB GPU per worker. docs/sizing.md has the arithmetic.
engine: vllm
model: Qwen/Qwen3-8B
longestRequestSeconds: 1200 # 32,768 tokens at 30 tokens/s take 1,092 s.

vllm:
  resources:
    requests:
      cpu: "8" # for the API server, the engine, and the connector's transfer threads
      memory: 32Gi
      ephemeral-storage: 30Gi # 15.3 GiB of weights, and the compilation cache

decode:
  autoscaling:
    targetSequences: 64

redis:
  maxmemoryGiB: 64
  cpu: "2"
