# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
---
# Environment variables of both gateways and workers. Pods read them at startup.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "kvrelay"
data:
  KVRELAY_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct"
  KVRELAY_STORE: "redis://redis:6379"
  KVRELAY_STORE_PASSWORD_FILE: /secrets/redis-password
