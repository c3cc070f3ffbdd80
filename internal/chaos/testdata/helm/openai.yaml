engine: openai
model: smollm2
secret:
  keys: {workerSecret: "", redisPassword: ""}
redis: {url: "redis://127.0.0.1:6379"}
gateway:
  externalWorkers: ["http://127.0.0.1:8101", "http://127.0.0.1:8102"]
  config: {worker-concurrency: 4}
monitoring: {enabled: true}
