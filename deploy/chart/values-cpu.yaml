# For a cluster with no GPUs. It fits one node of two cores and 12 GiB, even during an upgrade:
#   helm install llm deploy/chart --values deploy/chart/values-cpu.yaml
image: shardline:cpu  # Load it into the nodes, or name your registry's copy.
model: HuggingFaceTB/SmolLM2-135M-Instruct

router:
  resources:
    requests: {cpu: 250m, memory: 1Gi}

groups:
  device: cpu
  # Ranks size their threads and caches by the limits. Without any they would take the whole node.
  # For steady speed, request as many cores as the limit.
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
