# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
---
# One pod with no persistence and no disruption budget: while it is unavailable,
# workers recompute the blocks instead of loading them. A restart loses the stored
# responses: see docs/responses.md.
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: "kvrelay", role: redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  replicas: 1
  strategy: {type: Recreate} # Two pods behind one Service would each hold half of the blocks.
  selector:
    matchLabels: {app: "kvrelay", role: redis}
  template:
    metadata:
      labels: {app: "kvrelay", role: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: "redis:8.12-alpine"
          command: [redis-server]
          args: [--maxmemory, 4gb, --maxmemory-policy, volatile-lru, --save, "", --appendonly, "no", --requirepass, $(PASSWORD)]
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: "1"}
            limits: {memory: 5120Mi} # maxmemory does not count fragmentation
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: "kvrelay", key: "redis-password"}}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
