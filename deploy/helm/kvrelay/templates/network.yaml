{{- if .Values.networkPolicy.enabled -}}
{{- $policy := .Values.networkPolicy -}}
# Together these policies select every pod, so ingress that they do not list is denied.
# Egress is unrestricted, for DNS and the model download.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrelay.name" (list . "gateway") }}
spec:
  podSelector:
    matchLabels: {{ include "kvrelay.selector" (list . "gateway") }}
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.apiPeers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* A rule with an empty from admits every peer. */}}
    {{- with $policy.monitoringPeers }}
    - ports: [{port: 8001}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- if include "kvrelay.pools" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrelay.name" (list . "workers") }}
spec:
  podSelector:
    matchLabels: {app: {{ quote .Release.Name }}}
    matchExpressions: [{key: role, operator: In, values: [prefill, decode]}]
  ingress:
    - ports: [{port: 9000}]
      from:
        - podSelector:
            matchLabels: {{ include "kvrelay.selector" (list . "gateway") }}
        {{- with $policy.monitoringPeers }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- if not .Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrelay.name" (list . "redis") }}
spec:
  podSelector:
    matchLabels: {{ include "kvrelay.selector" (list . "redis") }}
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {app: {{ quote .Release.Name }}}
{{- end }}
{{- end }}
