{{- define "kvrelay.gatewayContainer" -}}
name: kvrelay
image: {{ quote .root.Values.image }}
args:
  - gateway
  - --drain-pause={{ int .values.drainPauseSeconds }}s # time for the load balancer to deregister the pod
  - --drain-timeout={{ .drainSeconds }}s # includes the pause; a stream cannot move to another gateway
  {{- range .values.args }}
  - {{ include "kvrelay.quoteScalar" . }}
  {{- end }}
ports:
  - {name: api, containerPort: 8000}
  - {name: admin, containerPort: 8001}
{{ include "kvrelay.probes" 8000 }}
{{- end -}}

{{/* Variables instead of flags, so that kvrelay doctor has the same settings under kubectl exec. */}}
{{- define "kvrelay.gatewayEnv" -}}
{{- $root := .root -}}
{{- $workers := dict "worker" .values.externalWorkers -}}
{{- range $pool := include "kvrelay.pools" $root | fromJsonArray -}}
{{- $role := $root.Values.prefill.enabled | ternary $pool "worker" -}}
{{- $url := printf "dns+http://%s:9000" (include "kvrelay.name" (list $root $pool)) -}}
{{- $_ := set $workers $role (prepend (get $workers $role | default list) $url) -}}
{{- end -}}
- {name: KVRELAY_ENGINE, value: {{ $root.Values.engine }}}
{{- range $role, $urls := $workers }}
{{- with $urls }}
- {name: KVRELAY_{{ upper $role }}, value: {{ join "," . | quote }}}
{{- end }}
{{- end }}
{{- with .values.servedModelNames }}
- {name: KVRELAY_SERVED_MODEL_NAME, value: {{ join "," . | quote }}}
{{- end }}
{{- if .values.config }}
- {name: KVRELAY_CONFIG, value: /etc/kvrelay/config.yaml}
{{- end }}
- {name: KVRELAY_LISTEN, value: "0.0.0.0:8000"}
- {name: KVRELAY_ADMIN_LISTEN, value: "0.0.0.0:8001"}
{{- include "kvrelay.secretEnv" (list .root "KVRELAY_API_KEY" "apiKey") }}
{{- include "kvrelay.secretEnv" (list .root "KVRELAY_ADMIN_KEY" "adminKey") }}
{{- include "kvrelay.secretEnv" (list .root (eq .root.Values.engine "openai" | ternary "KVRELAY_WORKER_API_KEY" "KVRELAY_WORKER_SECRET") "workerSecret") }}
{{- end -}}

{{- $gateway := .Values.gateway -}}
{{- $name := include "kvrelay.name" (list . "gateway") -}}
{{- $drainSeconds := add $gateway.drainPauseSeconds .Values.longestRequestSeconds -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  {{- with $gateway.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{ include "kvrelay.selector" (list . "gateway") }}
  ports: [{name: api, port: 8000}]
---
{{ include "kvrelay.workload" (dict
  "root" . "component" "gateway" "values" $gateway "container" "kvrelay.gatewayContainer" "env" "kvrelay.gatewayEnv"
  "drainSeconds" $drainSeconds "graceSeconds" (add $drainSeconds 10)) }}
{{- with $gateway.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  config.yaml: | {{- toYaml . | nindent 4 }}
{{- end }}
