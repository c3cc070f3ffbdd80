{{- with .Values.gateway.autoscaling }}
{{- if .enabled }}
{{- $name := include "kvrelay.name" (list $ "gateway") }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .targetCPUPercent }}}
{{- end }}
{{- end }}

{{- $job := include "kvrelay.job" . }}
{{- range $pool := include "kvrelay.pools" . | fromJsonArray }}
{{- $autoscaling := (get $.Values $pool).autoscaling }}
{{- if $autoscaling.enabled }}
{{- $name := include "kvrelay.name" (list $ $pool) }}
{{- /*
Each query is the pool's total demand, and the replica count is the demand divided by the threshold. Unlike a mean
per pod, a total does not depend on the replica count, so pods that are still loading cause no further scale-up.
*/}}
{{- $sequenceQuery := "sum(avg_over_time(kvrelay_requests_running{POOL}[1m])) + sum(avg_over_time(kvrelay_requests_waiting{POOL}[1m]))" }}
{{- $kvQuery := "sum(avg_over_time(kvrelay_kv_pages_in_use{POOL}[1m]) / kvrelay_kv_pages{POOL})" }}
{{- if eq $.Values.engine "vllm" }}
{{- $sequenceQuery = "sum(avg_over_time(vllm:num_requests_running{POOL}[1m])) + sum(avg_over_time(vllm:num_requests_waiting{POOL}[1m]))" }}
{{- $kvQuery = "sum(avg_over_time(vllm:kv_cache_usage_perc{POOL}[1m]))" }}
{{- end }}
{{- if eq $pool "decode" }}
{{- /* The gateways' queues wait for concurrency slots, which decode workers provide. */}}
{{- $model := first $.Values.gateway.servedModelNames | default $.Values.model }}
{{- $sequenceQuery = printf "%s + (sum(avg_over_time(kvrelay_queue_sequences{job=%q,model=%q}[1m])) or vector(0))" $sequenceQuery $job $model }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $autoscaling.minReplicas }}
  maxReplicaCount: {{ int $autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
        scaleDown: # A worker is removed only after it has been unneeded for as long as it may take to replace.
          stabilizationWindowSeconds: {{ min 3600 (max 300 $.Values.modelLoadSeconds) }}
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    {{- range list (list "sequences" $sequenceQuery $autoscaling.targetSequences) (list "kv-usage" $kvQuery $autoscaling.targetKVUsage) }}
    - type: prometheus
      name: {{ first . }}
      metricType: AverageValue
      {{- with $.Values.keda.authenticationRef }}
      authenticationRef: {{- toYaml . | nindent 8 }}
      {{- end }}
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusURL }}
        query: {{ index . 1 | replace "{POOL}" (printf "{job=%q,component=%q}" $job $pool) | quote }}
        threshold: {{ last . | toJson | quote }}
        ignoreNullValues: "false" # Missing series are an error, which prevents a scale-down, instead of zero demand.
        {{- with $.Values.keda.triggerMetadata }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- end }}
{{- end }}
{{- end }}
