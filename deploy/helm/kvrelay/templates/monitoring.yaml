{{- if .Values.monitoring.enabled -}}
{{- $monitoring := .Values.monitoring -}}
{{- $job := include "kvrelay.job" . -}}
{{- $selector := include "kvrelay.selector" (list . "metrics") -}}
# The gateway's Service can be public, so it omits the admin port. A pod is an endpoint only of the ports that it names.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrelay.name" (list . "metrics") }}
  labels: {{ $selector }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # A terminating pod is scraped while it finishes its requests.
  selector: {app: {{ quote .Release.Name }}}
  ports:
    - {name: admin, port: 8001, targetPort: admin}
    - {name: worker, port: 9000, targetPort: worker}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- toYaml $monitoring.labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{ $selector }}
  endpoints:
    {{- range $port, $key := dict "admin" .Values.secret.keys.adminKey "worker" .Values.secret.keys.workerSecret }}
    - port: {{ $port }}
      interval: {{ int $monitoring.intervalSeconds }}s
      {{- with $key }}
      authorization:
        credentials: {name: {{ quote $.Values.secret.name }}, key: {{ quote . }}}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: {{ quote $job }}}
        # The gateway's series have their own role label.
        - {targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_role]}
    {{- end }}
{{- if $monitoring.alerts }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- /* Every series selector gets the job, so that each of several releases alerts only on its own series. */}}
{{- range $rules.groups }}
{{- range .rules }}
{{- $expression := regexReplaceAll `\b(kvrelay_\w+)(?:\{([^}]*)\})?` .expr (printf "${1}{job=%q,${2}}" $job) }}
{{- $_ := set . "expr" (replace ",}" "}" $expression) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{- toYaml $monitoring.labels | nindent 4 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
