{{- if not .Values.redis.url -}}
{{- $redis := .Values.redis -}}
{{- $name := include "kvrelay.name" (list . "redis") -}}
{{- $selector := include "kvrelay.selector" (list . "redis") -}}
# One pod with no persistence and no disruption budget: while it is unavailable,
# workers recompute the blocks instead of loading them. A restart loses the stored
# responses: see docs/responses.md.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ $selector }}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two pods behind one Service would each hold half of the blocks.
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ $selector }}
    spec:
      {{- include "kvrelay.podFields" (list . $redis) | nindent 6 }}
      {{- include "kvrelay.podSecurityContext" 999 | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          command: [redis-server]
          args: [--maxmemory, {{ int $redis.maxmemoryGiB }}gb, --maxmemory-policy, volatile-lru, --save, "", --appendonly, "no", --requirepass, $(PASSWORD)]
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: {{ quote $redis.cpu }}}
            limits: {memory: {{ mul $redis.maxmemoryGiB 1280 }}Mi} # maxmemory does not count fragmentation
          env: {{- include "kvrelay.secretEnv" (list . "PASSWORD" "redisPassword") | trim | nindent 12 }}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          {{- include "kvrelay.containerSecurityContext" true | nindent 10 }}
{{- end }}
