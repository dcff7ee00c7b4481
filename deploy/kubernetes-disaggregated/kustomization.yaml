# kubectl apply -k deploy/kubernetes-disaggregated. See docs/disaggregation.md.
# The engines of ../kubernetes decode. Their Service, policy and budget cover the prefill engines too.
# Add your cluster's RDMA device, and IPC_LOCK, to both kinds of engine. TCP is too slow for pages.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, prefill.yaml]
images:
  - {name: twinpod-engine, newName: registry.example/twinpod-engine}
patches:
  - target: {kind: Deployment, name: twinpod-engine}
    patch: |
      - {op: add, path: /spec/selector/matchLabels/role, value: decode}
      - {op: add, path: /spec/template/metadata/labels/role, value: decode}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-kv-transfer}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --role=decode}
  # UCX chooses its own ports, so engines admit each other on all.
  - target: {kind: NetworkPolicy, name: twinpod-engine}
    patch: |
      - op: add
        path: /spec/ingress/-
        value: {from: [{podSelector: {matchLabels: {app.kubernetes.io/name: twinpod-engine}}}]}
