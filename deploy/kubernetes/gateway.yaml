# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: "kvrelay", role: gateway}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  type: ClusterIP
  selector: {app: "kvrelay", role: gateway}
  ports: [{name: api, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  # A new pod can wait for the old pod's resources, pull its image for 10 min, and then wait for the model to load.
  progressDeadlineSeconds: 3025
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels: {app: "kvrelay", role: gateway}
  template:
    metadata:
      labels: {app: "kvrelay", role: gateway}
    spec:
      terminationGracePeriodSeconds: 625
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: "kvrelay", role: gateway}
      containers:
        - name: kvrelay
          image: "kvrelay"
          args:
            - gateway
            - --drain-pause=15s # time for the load balancer to deregister the pod
            - --drain-timeout=615s # includes the pause; a stream cannot move to another gateway
          ports:
            - {name: api, containerPort: 8000}
            - {name: admin, containerPort: 8001}
          # /health responds during the model download, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: 8000}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 500m
              memory: 256Mi
          envFrom:
            - configMapRef: {name: "kvrelay"}
          env:
            - {name: KVRELAY_ENGINE, value: native}
            - {name: KVRELAY_DECODE, value: "dns+http://decode:9000"}
            - {name: KVRELAY_PREFILL, value: "dns+http://prefill:9000"}
            - {name: KVRELAY_LISTEN, value: "0.0.0.0:8000"}
            - {name: KVRELAY_ADMIN_LISTEN, value: "0.0.0.0:8001"}
            - name: KVRELAY_API_KEY
              valueFrom: {secretKeyRef: {name: "kvrelay", key: "api-key"}}
            - name: KVRELAY_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: "kvrelay", key: "admin-key"}}
            - name: KVRELAY_WORKER_SECRET
              valueFrom: {secretKeyRef: {name: "kvrelay", key: "worker-secret"}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: "kvrelay", key: "hf-token", optional: true}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: credentials, mountPath: /secrets, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: models
          emptyDir: {}
        - name: credentials
          projected:
            sources:
              - secret:
                  name: "kvrelay"
                  items: [{key: "redis-password", path: redis-password}]
