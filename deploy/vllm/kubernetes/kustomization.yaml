# deploy/kubernetes with vLLM on GPUs in place of the native workers, sized as in docs/sizing.md.
# Create the namespace and the Secret as for that, and then: kubectl apply -k deploy/vllm/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvrelay
resources:
  - ../../kubernetes
components:
  - patches
images:
  - name: kvrelay-vllm
    newName: registry.example.com/kvrelay-vllm # the repository to which you pushed the image of connectors/vllm
    newTag: v1
