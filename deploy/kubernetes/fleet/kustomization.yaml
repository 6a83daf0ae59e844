apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, replicas-service.yaml, proxy.yaml]
patches:
  - path: on-demand.yaml
  - path: through-proxy.yaml
configMapGenerator:
  - name: trtserve-proxy
    files: [haproxy.cfg]
