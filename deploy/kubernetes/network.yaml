# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
---
# Together these policies select every pod, so ingress that they do not list is denied.
# Egress is unrestricted, for DNS and the model download.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
spec:
  podSelector:
    matchLabels: {app: "kvrelay", role: gateway}
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 8001}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: {app: "kvrelay"}
    matchExpressions: [{key: role, operator: In, values: [prefill, decode]}]
  ingress:
    - ports: [{port: 9000}]
      from:
        - podSelector:
            matchLabels: {app: "kvrelay", role: gateway}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app: "kvrelay", role: redis}
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {app: "kvrelay"}
