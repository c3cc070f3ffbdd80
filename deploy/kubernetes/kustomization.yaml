# Create the namespace and the Secret first, as docs/kubernetes.md shows. Then:
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvrelay
resources:
  - settings.yaml
  - gateway.yaml
  - prefill.yaml
  - decode.yaml
  - redis.yaml
  - network.yaml
images:
  - name: kvrelay
    newName: registry.example.com/kvrelay # the repository to which you pushed the Dockerfile's image
    newTag: v1
