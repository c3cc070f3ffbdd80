# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Service, name: decode}
    patch: |
      - op: replace
        path: /spec/publishNotReadyAddresses
        value: false
  - target: {kind: Deployment, name: decode}
    patch: |
      - op: replace
        path: /spec/progressDeadlineSeconds
        value: 3650
      - op: replace
        path: /spec/strategy/rollingUpdate/maxSurge
        value: 0
      - op: replace
        path: /spec/strategy/rollingUpdate/maxUnavailable
        value: 1
      - op: remove
        path: /spec/template/spec/containers/0/readinessProbe
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
        - $(KVRELAY_MODEL)
        - --port=9000
        - --shutdown-timeout=1200
        - --gpu-memory-utilization=0.92
        - --enable-prompt-tokens-details
        - --middleware=kvrelay_vllm.worker_report.ReportMiddleware
        - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
        - --kv-transfer-config
        - '{"kv_connector": "KVRelayConnector", "kv_connector_module_path": "kvrelay_vllm.connector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}'
      - op: add
        path: /spec/template/spec/containers/0/command
        value:
        - vllm
        - serve
      - op: replace
        path: /spec/template/spec/containers/0/env
        value:
        - name: HF_HOME
          value: /models
        - name: VLLM_CACHE_ROOT
          value: /models/vllm
        - name: VLLM_ENGINE_READY_TIMEOUT_S
          value: '1800'
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: worker-secret
              name: kvrelay
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              key: hf-token
              name: kvrelay
              optional: true
      - op: replace
        path: /spec/template/spec/containers/0/image
        value: kvrelay-vllm
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value:
          preStop:
            exec:
              command:
              - sleep
              - '35'
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe/failureThreshold
        value: 6
      - op: replace
        path: /spec/template/spec/containers/0/livenessProbe/timeoutSeconds
        value: 10
      - op: replace
        path: /spec/template/spec/containers/0/name
        value: vllm
      - op: remove
        path: /spec/template/spec/containers/0/resources/limits/cpu
      - op: remove
        path: /spec/template/spec/containers/0/resources/limits/memory
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/containers/0/resources/requests
        value:
          cpu: '8'
          ephemeral-storage: 30Gi
          memory: 32Gi
      - op: replace
        path: /spec/template/spec/containers/0/securityContext/readOnlyRootFilesystem
        value: false
      - op: add
        path: /spec/template/spec/containers/0/startupProbe
        value:
          failureThreshold: 360
          httpGet:
            path: /health
            port: 9000
          periodSeconds: 5
          timeoutSeconds: 5
      - op: replace
        path: /spec/template/spec/containers/0/volumeMounts
        value:
        - mountPath: /models
          name: models
        - mountPath: /secrets
          name: credentials
          readOnly: true
        - mountPath: /dev/shm
          name: shm
      - op: remove
        path: /spec/template/spec/securityContext/fsGroup
      - op: remove
        path: /spec/template/spec/securityContext/runAsGroup
      - op: remove
        path: /spec/template/spec/securityContext/runAsNonRoot
      - op: remove
        path: /spec/template/spec/securityContext/runAsUser
      - op: replace
        path: /spec/template/spec/terminationGracePeriodSeconds
        value: 1250
      - op: add
        path: /spec/template/spec/tolerations
        value:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      - op: replace
        path: /spec/template/spec/volumes
        value:
        - emptyDir: {}
          name: models
        - name: credentials
          projected:
            sources:
            - secret:
                items:
                - key: redis-password
                  path: redis-password
                name: kvrelay
        - emptyDir:
            medium: Memory
            sizeLimit: 16Gi
          name: shm
  - target: {kind: Deployment, name: gateway}
    patch: |
      - op: replace
        path: /spec/progressDeadlineSeconds
        value: 3625
      - op: replace
        path: /spec/template/spec/containers/0/args/2
        value: --drain-timeout=1215s
      - op: replace
        path: /spec/template/spec/containers/0/env/0/value
        value: vllm
      - op: replace
        path: /spec/template/spec/terminationGracePeriodSeconds
        value: 1225
  - target: {kind: Service, name: prefill}
    patch: |
      - op: replace
        path: /spec/publishNotReadyAddresses
        value: false
  - target: {kind: Deployment, name: prefill}
    patch: |
      - op: replace
        path: /spec/progressDeadlineSeconds
        value: 3650
      - op: replace
        path: /spec/strategy/rollingUpdate/maxSurge
        value: 0
      - op: replace
        path: /spec/strategy/rollingUpdate/maxUnavailable
        value: 1
      - op: remove
        path: /spec/template/spec/containers/0/readinessProbe
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
        - $(KVRELAY_MODEL)
        - --port=9000
        - --shutdown-timeout=1200
        - --gpu-memory-utilization=0.92
        - --enable-prompt-tokens-details
        - --middleware=kvrelay_vllm.worker_report.ReportMiddleware
        - --disable-access-log-for-endpoints=/health,/metrics,/v1/models
        - --kv-transfer-config
        - '{"kv_connector": "KVRelayConnector", "kv_connector_module_path": "kvrelay_vllm.connector", "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}'
      - op: add
        path: /spec/template/spec/containers/0/command
        value:
        - vllm
        - serve
      - op: replace
        path: /spec/template/spec/containers/0/env
        value:
        - name: HF_HOME
          value: /models
        - name: VLLM_CACHE_ROOT
          value: /models/vllm
        - name: VLLM_ENGINE_READY_TIMEOUT_S
          value: '1800'
        - name: VLLM_API_KEY
          valueFrom:
            secretKeyRef:
              key: worker-secret
              name: kvrelay
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              key: hf-token
              name: kvrelay
              optional: true
      - op: replace
        path: /spec/template/spec/containers/0/image
        value: kvrelay-vllm
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value:
          preStop:
            exec:
              command:
              - sleep
              - '35'
      - op: add
        path: /spec/template/spec/containers/0/livenessProbe/failureThreshold
        value: 6
      - op: replace
        path: /spec/template/spec/containers/0/livenessProbe/timeoutSeconds
        value: 10
      - op: replace
        path: /spec/template/spec/containers/0/name
        value: vllm
      - op: remove
        path: /spec/template/spec/containers/0/resources/limits/cpu
      - op: remove
        path: /spec/template/spec/containers/0/resources/limits/memory
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/containers/0/resources/requests
        value:
          cpu: '8'
          ephemeral-storage: 30Gi
          memory: 32Gi
      - op: replace
        path: /spec/template/spec/containers/0/securityContext/readOnlyRootFilesystem
        value: false
      - op: add
        path: /spec/template/spec/containers/0/startupProbe
        value:
          failureThreshold: 360
          httpGet:
            path: /health
            port: 9000
          periodSeconds: 5
          timeoutSeconds: 5
      - op: replace
        path: /spec/template/spec/containers/0/volumeMounts
        value:
        - mountPath: /models
          name: models
        - mountPath: /secrets
          name: credentials
          readOnly: true
        - mountPath: /dev/shm
          name: shm
      - op: remove
        path: /spec/template/spec/securityContext/fsGroup
      - op: remove
        path: /spec/template/spec/securityContext/runAsGroup
      - op: remove
        path: /spec/template/spec/securityContext/runAsNonRoot
      - op: remove
        path: /spec/template/spec/securityContext/runAsUser
      - op: replace
        path: /spec/template/spec/terminationGracePeriodSeconds
        value: 1250
      - op: add
        path: /spec/template/spec/tolerations
        value:
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      - op: replace
        path: /spec/template/spec/volumes
        value:
        - emptyDir: {}
          name: models
        - name: credentials
          projected:
            sources:
            - secret:
                items:
                - key: redis-password
                  path: redis-password
                name: kvrelay
        - emptyDir:
            medium: Memory
            sizeLimit: 16Gi
          name: shm
  - target: {kind: Deployment, name: redis}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args/1
        value: 64gb
      - op: replace
        path: /spec/template/spec/containers/0/resources/limits/memory
        value: 81920Mi
      - op: replace
        path: /spec/template/spec/containers/0/resources/requests/cpu
        value: '2'
