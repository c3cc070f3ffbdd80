# Environment variables of both gateways and workers. Pods read them at startup.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ quote .Release.Name }}
data: {{- include "kvrelay.settings" . | nindent 2 }}
