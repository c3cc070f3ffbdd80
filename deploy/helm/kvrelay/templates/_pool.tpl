{{/* The objects of a pool, or nothing if the chart does not run it. Takes (list ROOT POOL). */}}
{{- define "kvrelay.pool" -}}
{{- $root := first . -}}
{{- $pool := last . -}}
{{- if has $pool (include "kvrelay.pools" $root | fromJsonArray) -}}
{{- $engine := $root.Values.engine -}}
{{- $values := deepCopy (get $root.Values $engine) -}}
{{- range $key, $value := get $root.Values $pool -}}
{{- if has $key (list "args" "env" "envFrom" "volumes" "volumeMounts") }}{{ $value = concat (get $values $key | default list) $value }}{{ end -}}
{{- $_ := set $values $key $value -}}
{{- end -}}
# Headless Service: gateways balance load across the pods and check their health.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrelay.name" . }}
spec:
  clusterIP: None
  # A native worker reports its own drain. vLLM cannot, so its terminating pods must leave DNS.
  publishNotReadyAddresses: {{ eq $engine "native" }}
  selector: {{ include "kvrelay.selector" . }}
  ports: [{name: worker, port: 9000}]
---
{{- /* vLLM's grace period also covers its preStop hook and the teardown of its engine. */}}
{{ include "kvrelay.workload" (dict
  "root" $root "component" $pool "values" $values
  "container" (printf "kvrelay.%sContainer" $engine) "env" (printf "kvrelay.%sEnv" $engine)
  "graceSeconds" (add $root.Values.longestRequestSeconds (eq $engine "vllm" | ternary 50 10))) }}
{{- end -}}
{{- end -}}

{{- define "kvrelay.nativeContainer" -}}
name: kvrelay
image: {{ quote .root.Values.image }}
args:
  - worker
  - --role={{ .root.Values.prefill.enabled | ternary .component "both" }}
  - --drain-timeout={{ int .root.Values.longestRequestSeconds }}s # for streams that cannot move to another worker
  {{- range .values.args }}
  - {{ include "kvrelay.quoteScalar" . }}
  {{- end }}
ports:
  - {name: worker, containerPort: 9000}
{{ include "kvrelay.probes" 9000 }}
{{- end -}}

{{- define "kvrelay.nativeEnv" -}}
- {name: KVRELAY_LISTEN, value: "0.0.0.0:9000"}
{{- include "kvrelay.secretEnv" (list .root "KVRELAY_WORKER_SECRET" "workerSecret") }}
{{- end -}}

{{- define "kvrelay.vllmContainer" -}}
name: vllm
image: {{ required "vllm.image is required: build connectors/vllm, push the image, and set its reference" .values.image | quote }}
command: [vllm, serve]
args:
  - $(KVRELAY_MODEL)
  - --port=9000 # vLLM's key guards only some routes, so the NetworkPolicy restricts this port.
  - --shutdown-timeout={{ int .root.Values.longestRequestSeconds }} # Without it, SIGTERM aborts every request.
  - --gpu-memory-utilization={{ .values.gpuMemoryUtilization }}
  - --enable-prompt-tokens-details
  - --middleware=kvrelay_vllm.worker_report.ReportMiddleware
  - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
  - --kv-transfer-config
  - >-
    {"kv_connector": "KVRelayConnector", "kv_connector_module_path": "kvrelay_vllm.connector",
    "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
  {{- range .values.args }}
  - {{ include "kvrelay.quoteScalar" . }}
  {{- end }}
ports:
  - {name: worker, containerPort: 9000}
lifecycle:
  preStop: # SIGTERM waits until DNS caches, which last up to 30 s, have dropped the pod.
    exec: {command: [sleep, "35"]}
startupProbe: # The pod is ready, and enters DNS, once this succeeds.
  httpGet: {path: /health, port: 9000}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add .root.Values.modelLoadSeconds 4) 5 }}
livenessProbe:
  httpGet: {path: /health, port: 9000}
  timeoutSeconds: 10
  failureThreshold: 6
{{- end -}}

{{- define "kvrelay.vllmEnv" -}}
- {name: HF_HOME, value: /models}
- {name: VLLM_CACHE_ROOT, value: /models/vllm} # compiled graphs
- {name: VLLM_ENGINE_READY_TIMEOUT_S, value: {{ int .root.Values.modelLoadSeconds | quote }}} # The default is 600.
{{- include "kvrelay.secretEnv" (list .root "VLLM_API_KEY" "workerSecret") }}
{{- end -}}
