{{/*
The Deployment and the PodDisruptionBudget of the gateways or of a pool. Takes a dict:
  root          the chart's context
  component     gateway, prefill or decode
  values        the component's values, with its pod settings
  container     the name of a template that renders the container's name, image, command, args, ports and probes
  env           the name of a template that renders the container's variables
  graceSeconds  the termination grace period
*/}}
{{- define "kvrelay.workload" -}}
{{- $root := .root -}}
{{- $values := .values -}}
{{- $name := include "kvrelay.name" (list $root .component) -}}
{{- $selector := include "kvrelay.selector" (list $root .component) -}}
{{- $isGateway := eq .component "gateway" -}}
{{- $isVLLM := and (not $isGateway) (eq $root.Values.engine "vllm") -}}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) -}}
{{- if $root.Values.restartOnConfigChange -}}
{{- $_ := set $annotations "checksum/config" (print (include "kvrelay.settings" $root) (toJson $values.config) | sha256sum) -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  {{- if not $isGateway }}
  minReadySeconds: 35 # Cached DNS records may omit a new pod for 30 s.
  {{- end }}
  # A new pod can wait for the old pod's resources, pull its image for 10 min, and then wait for the model to load.
  progressDeadlineSeconds: {{ add .graceSeconds 600 $root.Values.modelLoadSeconds }}
  strategy: {{- toYaml $values.strategy | nindent 4 }}
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ $selector }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ .graceSeconds }}
      {{- include "kvrelay.podFields" (list $root $values) | nindent 6 }}
      {{- if $isVLLM }}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      {{- else }}
      {{- include "kvrelay.podSecurityContext" 65532 | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $selector }}
      containers:
        - {{ include .container . | indent 10 | trim }}
          resources: {{- toYaml $values.resources | nindent 12 }}
          envFrom:
            - configMapRef: {name: {{ quote $root.Release.Name }}}
            {{- with $values.envFrom }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            {{- print (include .env .) (include "kvrelay.secretEnv" (list $root "HF_TOKEN" "hfToken")) | nindent 12 }}
            {{- with $values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: credentials, mountPath: /secrets, readOnly: true}
            {{- if $values.config }}
            - {name: config, mountPath: /etc/kvrelay, readOnly: true}
            {{- end }}
            {{- if $isVLLM }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- include "kvrelay.containerSecurityContext" (not $isVLLM) | nindent 10 }}
      volumes:
        - name: models
          {{- $values.modelVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: credentials
          projected:
            sources: {{- include "kvrelay.credentialSources" $root | default " []" | replace "\n" "\n              " }}
        {{- if $values.config }}
        - name: config
          configMap: {name: {{ $name }}}
        {{- end }}
        {{- if $isVLLM }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $values.sharedMemory }}}
        {{- end }}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if $root.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: {{ $root.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $selector }}
{{- end }}
{{- end -}}

{{/* The files of /secrets. The mount has no subPath, so the kubelet updates them when a Secret changes. */}}
{{- define "kvrelay.credentialSources" -}}
{{- with .Values.secret.keys.redisPassword }}
- secret:
    name: {{ quote $.Values.secret.name }}
    items: [{key: {{ quote . }}, path: redis-password}]
{{- end }}
{{- with .Values.redis.tls.secretName }}
- secret:
    name: {{ quote . }}
    items:
      {{- range $file := list "ca" "cert" "key" }}
      {{- with get $.Values.redis.tls (print $file "Key") }}
      - {key: {{ quote . }}, path: redis-{{ $file }}.pem}
      {{- end }}
      {{- end }}
{{- end }}
{{- end -}}

{{/* The probes of a kvrelay container. Takes the port. */}}
{{- define "kvrelay.probes" -}}
# /health responds during the model download, so no startup probe is needed.
livenessProbe:
  httpGet: {path: /health, port: {{ . }}}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /ready, port: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end -}}
