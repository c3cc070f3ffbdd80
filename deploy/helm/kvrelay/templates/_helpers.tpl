{{/*
The name of an object. Takes (list ROOT COMPONENT). The release kvrelay has no prefix, so its names and its
immutable selectors are those of deploy/kubernetes.
*/}}
{{- define "kvrelay.name" -}}
{{- $release := (first .).Release.Name -}}
{{- if ne $release "kvrelay" }}{{ $release }}-{{ end }}{{ last . -}}
{{- end -}}

{{/* The labels and the selector of a component's pods. Takes (list ROOT COMPONENT). */}}
{{- define "kvrelay.selector" -}}
{app: {{ (first .).Release.Name | quote }}, role: {{ last . }}}
{{- end -}}

{{/* The names of the pools that the chart runs, as a JSON array. */}}
{{- define "kvrelay.pools" -}}
{{- $pools := list -}}
{{- range $pool := list "prefill" "decode" -}}
{{- if and (ne $.Values.engine "openai") (get $.Values $pool).enabled }}{{ $pools = append $pools $pool }}{{ end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}

{{- define "kvrelay.job" -}}
{{- .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace .Release.Name) -}}
{{- end -}}

{{/* A string, number or boolean as a quoted string. quote alone would write 1048576 as 1.048576e+06. */}}
{{- define "kvrelay.quoteScalar" -}}
{{- kindIs "string" . | ternary . (toJson .) | quote -}}
{{- end -}}

{{/* The data of the ConfigMap that gateways and workers read. A change to it restarts every worker. */}}
{{- define "kvrelay.settings" -}}
KVRELAY_MODEL: {{ quote .Values.model }}
KVRELAY_STORE: {{ .Values.redis.url | default (printf "redis://%s:6379" (include "kvrelay.name" (list . "redis"))) | quote }}
{{- if .Values.secret.keys.redisPassword }}
KVRELAY_STORE_PASSWORD_FILE: /secrets/redis-password
{{- end }}
{{- if .Values.redis.tls.secretName }}
{{- range $file := list "ca" "cert" "key" }}
{{- if get $.Values.redis.tls (print $file "Key") }}
KVRELAY_STORE_{{ upper $file }}: /secrets/redis-{{ $file }}.pem
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := .Values.sharedEnv }}
{{ quote $name }}: {{ include "kvrelay.quoteScalar" $value }}
{{- end }}
{{- end -}}

{{/* A variable from the Secret, or nothing if its key is empty. Takes (list ROOT VARIABLE KEY_SETTING). */}}
{{- define "kvrelay.secretEnv" -}}
{{- $secret := (first .).Values.secret -}}
{{- with get $secret.keys (last .) }}
- name: {{ index $ 1 }}
  valueFrom: {secretKeyRef: {name: {{ quote $secret.name }}, key: {{ quote . }}{{ if eq (last $) "hfToken" }}, optional: true{{ end }}}}
{{- end -}}
{{- end -}}

{{/* The fields of a pod spec that every component has. Takes (list ROOT POD_SETTINGS). */}}
{{- define "kvrelay.podFields" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes the user id. */}}
{{- define "kvrelay.podSecurityContext" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* Takes whether the root file system is read-only. */}}
{{- define "kvrelay.containerSecurityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: {{ . }}
  capabilities: {drop: [ALL]}
{{- end -}}
