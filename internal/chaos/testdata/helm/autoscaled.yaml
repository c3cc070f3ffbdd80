monitoring: {enabled: true, labels: {release: prometheus}}
keda: {prometheusURL: "http://prometheus.monitoring:9090"}
gateway:
  autoscaling: {enabled: true}
  servedModelNames: [chat, chat-latest]
prefill:
  autoscaling: {enabled: true}
decode:
  autoscaling: {enabled: true}
