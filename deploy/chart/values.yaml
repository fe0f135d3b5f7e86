image: ""  # required: built from deploy/Dockerfile, with the target of groups.device
imagePullSecrets: []
model: ""  # required: a Hugging Face name, or a path under /cache or one of volumeMounts

cells: 1  # A cell is one router and its groups.
drainSeconds: 60  # --drain-timeout. Grace periods and sidecars' drains follow from it.
env: {}  # for routers and shards alike, such as OTEL_EXPORTER_OTLP_ENDPOINT

# Names of Secrets in the release's namespace.
secrets:
  shardSecret: ""  # its key is shard-secret. Default: one is made at the first install.
  apiKey: ""  # its key is api-key. Default: the APIs are open.
  hfToken: ""  # its key is hf-token

# The volume at /cache, such as `persistentVolumeClaim: {claimName: models}`. All pods mount it.
cache: {}  # Default: an emptyDir, so each new pod downloads the model.

# For models and adapters, written as in a pod's spec. Routers and shards all mount them alike.
volumes: []  # such as {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
volumeMounts: []  # such as {name: models, mountPath: /models, readOnly: true}

# Cells prefer not to share a node or a zone, and so do a cell's groups.
spread:
  nodes: true
  zones: true

listenAddress: "::"  # IPv6 and IPv4. 0.0.0.0 is IPv4 alone.

service:
  type: ClusterIP
  ipFamilyPolicy: ""  # Default: PreferDualStack for a ClusterIP, and else the cluster's own.
  annotations: {}

router:
  image: ""  # Default: `image`. The cpu target will do, and is much smaller.
  flags: {}  # of `shardline router`, such as `max-model-len: 8192`. A map is passed as JSON.
  resources:
    requests: {cpu: "1", memory: 1Gi}
  annotations: {}
  pod: {}  # more of the pod's spec: nodeSelector, tolerations, affinity, serviceAccountName...

groups:
  perCell: 1
  device: cuda  # or cpu. With cuda, each rank gets one nvidia.com/gpu.
  ranksPerPod: 1
  podsPerGroup: 1  # More than one needs LeaderWorkerSet.
  pipelineParallelSize: 1  # stages, which divide the group's ranksPerPod x podsPerGroup ranks
  flags: {}  # of `shardline shard`, such as `kv-cache-dtype: fp8`
  resources:
    requests: {cpu: "2", memory: 8Gi}
  sharedMemory: 1Gi
  # A new group is ready before an old one stops, which takes a spare group's GPUs.
  rollout: {maxSurge: 1, maxUnavailable: 0}
  annotations: {}
  pod: {}

# Needs KEDA, and a Prometheus that gives the routers' metrics `namespace` and `pod` labels.
autoscaling:
  enabled: false
  prometheus: ""  # its URL
  maxGroupsPerCell: 4  # The least is groups.perCell.
  waitingPerGroup: 8
  runningPerGroup: 64
  scaleDownSeconds: 600

# A PodMonitor and the alert rules. Needs the Prometheus Operator.
monitoring:
  enabled: false
  labels: {}  # those that your Prometheus selects

networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may call the routers, Prometheus too. Default: all.

mesh:
  kind: none  # or istio, or linkerd
  streamTimeout: 1h  # Istio: the longest that one response may last
  collectorPorts: [4317, 4318]  # Istio: what shards reach through the mesh, besides their router
