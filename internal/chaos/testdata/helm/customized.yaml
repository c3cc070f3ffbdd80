# An external Redis with client certificates, another Secret, tenants, a second model, and every pod setting.
imagePullSecrets: [{name: registry}]
longestRequestSeconds: 3600
secret:
  name: inference
  keys: {apiKey: "", adminKey: admin-token, workerSecret: worker-token, redisPassword: redis-token}
sharedEnv: {KVRELAY_LOG_LEVEL: warn, KVRELAY_QUEUE_TOKENS: 2000000}
redis:
  url: rediss://kvrelay@127.0.0.1:6380
  tls: {secretName: redis-tls, certKey: tls.crt, keyKey: tls.key}
gateway:
  service: {type: LoadBalancer, annotations: {example.com/scheme: internal}}
  env:
    - name: SEARCH_KEY
      valueFrom: {secretKeyRef: {name: tenants, key: search-key}}
  config:
    tenants:
      - {name: search, api-key: "${SEARCH_KEY}", tokens-per-minute: 2000000}
    models:
      - {model: other, engine: openai, worker: ["http://127.0.0.1:8101"]}
native:
  args: [--quantize=int8]
  modelVolume: {persistentVolumeClaim: {claimName: models}}
  nodeSelector: {pool: cpu}
  tolerations: [{key: dedicated, operator: Exists}]
  priorityClassName: inference
  serviceAccountName: inference
  podAnnotations: {example.com/team: search}
  envFrom: [{secretRef: {name: proxy}}]
  volumes: [{name: scratch, emptyDir: {}}]
  volumeMounts: [{name: scratch, mountPath: /scratch}]
prefill:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - {weight: 1, preference: {matchExpressions: [{key: avx512, operator: Exists}]}}
decode:
  replicas: 0
  args: [--max-seqs=32]
  nodeSelector: {pool: memory}
  resources:
    limits: {cpu: 8, memory: 16Gi}
podDisruptionBudget: {maxUnavailable: 25%}
networkPolicy:
  apiPeers: [{ipBlock: {cidr: 10.0.0.0/8}}]
  monitoringPeers: []
