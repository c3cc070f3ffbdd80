# See docs/kubernetes.md. After a change to this chart, run: go generate ./internal/manifests

# Required: the reference to which you pushed the Dockerfile's image.
image: ""
imagePullSecrets: []

# native, vllm, or openai for other servers, which are listed in gateway.externalWorkers.
engine: native
model: HuggingFaceTB/SmolLM2-135M-Instruct

# An existing Secret in the release's namespace, and its keys. An empty key omits that credential.
secret:
  name: kvrelay
  keys:
    apiKey: api-key
    adminKey: admin-key
    workerSecret: worker-secret
    redisPassword: redis-password
    hfToken: hf-token # may be absent from the Secret

# Environment variables of both gateways and workers, such as HF_ENDPOINT or KVRELAY_LOG_LEVEL.
sharedEnv: {}

# The longest request that a terminating pod finishes. Drain timeouts and grace periods are derived from it.
longestRequestSeconds: 600
# The time for a worker to download, load and compile the model. Startup probes and progress deadlines are derived from it.
modelLoadSeconds: 1800
# Adds a checksum of each pod's ConfigMaps to its template, so that a change to them starts a rollout.
restartOnConfigChange: true

# gateway, native, vllm, prefill and decode also accept these pod settings: args, env, envFrom, resources,
# modelVolume, volumes, volumeMounts, strategy, nodeSelector, tolerations, affinity, podAnnotations,
# priorityClassName and serviceAccountName. modelVolume is the volume source of /models, by default an emptyDir.

gateway:
  replicas: 2
  autoscaling: # a HorizontalPodAutoscaler on CPU, which needs metrics-server
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    targetCPUPercent: 70
  servedModelNames: []
  # URLs of workers of this model that run outside the chart. Each has both roles.
  externalWorkers: []
  # The gateway's --config file: tenants, limits and further models.
  config: {}
  # The time for a load balancer to deregister a terminating pod.
  drainPauseSeconds: 15
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 1Gi}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

# The pod settings of both pools, if engine is native.
native:
  resources: # The limits set the number of threads, and bound the page pool.
    limits: {cpu: "4", memory: 4Gi}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}

# The pod settings of both pools, if engine is vllm. values-vllm.yaml sizes them for a model.
vllm:
  image: "" # required: the reference to which you pushed the image of connectors/vllm
  gpuMemoryUtilization: 0.92 # vLLM's default, 1, does not allow for the connector's device buffers.
  sharedMemory: 16Gi # the limit of /dev/shm, whose contents count as the pod's memory
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0} # A surge needs a spare GPU.

# A pool's args, env, envFrom, volumes and volumeMounts are appended to the engine's. Its other pod settings replace the engine's.
prefill:
  enabled: true # If false, the decode pool runs both stages.
  replicas: 2
  autoscaling: # a KEDA ScaledObject
    enabled: false
    minReplicas: 2
    maxReplicas: 4
    targetSequences: 3 # running and waiting, per worker
    targetKVUsage: 0.8

decode:
  enabled: true # If both pools are false, the model has only gateway.externalWorkers.
  replicas: 2
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 4
    targetSequences: 16 # running and waiting, including those in the gateways' queues, per worker
    targetKVUsage: 0.8

keda:
  prometheusURL: "" # required to autoscale a pool: a Prometheus that scrapes the ServiceMonitor
  authenticationRef: {} # a TriggerAuthentication, if Prometheus needs one
  triggerMetadata: {} # further settings of KEDA's Prometheus scaler, such as authModes

redis:
  # An external Redis, Cluster or Sentinel, without the password. If empty, the chart runs one Redis pod.
  url: ""
  tls: # for a rediss:// URL: an existing Secret, and those of its keys that are used
    secretName: ""
    caKey: ca.crt
    certKey: "" # a client certificate, such as tls.crt
    keyKey: "" # its private key, such as tls.key
  # These apply to the chart's pod, as do nodeSelector, tolerations, affinity and priorityClassName.
  image: redis:8.12-alpine
  maxmemoryGiB: 4 # The pod's memory limit is 25% more.
  cpu: "1"

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  apiPeers: [] # the peers that reach the API; if empty, all
  monitoringPeers: # the peers that reach the admin listener and the workers' port
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring: # a ServiceMonitor and a PrometheusRule, which need the Prometheus Operator
  enabled: false
  labels: {} # for Prometheus's serviceMonitorSelector and ruleSelector
  job: "" # the job label of all targets; if empty, NAMESPACE/RELEASE
  intervalSeconds: 15
  alerts: true
