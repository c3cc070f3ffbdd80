# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: "kvrelay", role: decode}
---
# Headless Service: gateways balance load across the pods and check their health.
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  clusterIP: None
  # A native worker reports its own drain. vLLM cannot, so its terminating pods must leave DNS.
  publishNotReadyAddresses: true
  selector: {app: "kvrelay", role: decode}
  ports: [{name: worker, port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  minReadySeconds: 35 # Cached DNS records may omit a new pod for 30 s.
  # A new pod can wait for the old pod's resources, pull its image for 10 min, and then wait for the model to load.
  progressDeadlineSeconds: 3010
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels: {app: "kvrelay", role: decode}
  template:
    metadata:
      labels: {app: "kvrelay", role: decode}
    spec:
      terminationGracePeriodSeconds: 610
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
            matchLabels: {app: "kvrelay", role: decode}
      containers:
        - name: kvrelay
          image: "kvrelay"
          args:
            - worker
            - --role=decode
            - --drain-timeout=600s # for streams that cannot move to another worker
          ports:
            - {name: worker, containerPort: 9000}
          # /health responds during the model download, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /health, port: 9000}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: 9000}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits:
              cpu: "4"
              memory: 4Gi
          envFrom:
            - configMapRef: {name: "kvrelay"}
          env:
            - {name: KVRELAY_LISTEN, value: "0.0.0.0:9000"}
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
