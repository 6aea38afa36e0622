# docs/guide/kubernetes.md has the procedures that these comments name.

# What the objects' names start with, in place of RELEASE-gradwire. An upgrade cannot change it.
fullnameOverride: ""

# Each holds an equal share of every model. Once there are volumes, only resharding changes it.
shards: 2

# Runs no shard, and keeps the volumes and the token.
stopped: false

image:
  # No image is published: build one and push it to where your nodes can pull it.
  repository: gradwire
  # By default the chart's appVersion. It may end in @sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
# A list of {name: SECRET}, for every pod.
imagePullSecrets: []

token:
  # A Secret that holds the admin secret. By default the chart makes one and keeps it across
  # upgrades.
  existingSecret: ""
  key: token

# journal syncs every round. checkpoints does not, which suits dense runs.
durability: journal
# The most seconds between checkpoints of a job that changes.
checkpointInterval: 300
# A shard refuses jobs past this, counting 16 bytes for each element of its share. By default it
# is 40% of what the memory limit leaves after 256Mi.
maxMemory: ""
log:
  level: info # debug, info, warning or error
  format: text # text or json

# A shard has a thread for each CPU that it requests. The request for memory is by default the limit.
resources:
  requests:
    cpu: 2
  limits:
    memory: 4Gi

persistence:
  # For each shard.
  size: 20Gi
  # By default the cluster's own. "-" takes only volumes that have no class.
  storageClass: ""
  accessMode: ReadWriteOnce
  # Delete makes `helm uninstall` delete the volumes, and every job on them.
  whenDeleted: Retain

reshard:
  # Renders a Job that copies the stopped shards' data to this many new volumes.
  to: 0
  # The Job holds the whole of the largest model: allow 32 bytes for each element.
  resources:
    requests:
      cpu: 1
    limits:
      memory: 8Gi

# A shard checkpoints every job as it stops.
terminationGracePeriodSeconds: 300
# With OnDelete an upgrade restarts no shard until you delete its pod.
updateStrategy: RollingUpdate

# Startup and liveness ask /healthz, which answers during recovery, so a long one is not cut short.
probes:
  startup: {periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
  readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
  liveness: {periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6}

disruptionBudget:
  enabled: true
  # Rounds pause while any shard is away. 0 blocks the draining of their nodes altogether.
  maxUnavailable: 1

# Spreads the shards evenly over each of these node labels. DoNotSchedule makes it a demand.
spread:
  - topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
# These four also place the Job that reshards and the pod of `helm test`.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# For the shards' pods.
podLabels: {}
podAnnotations: {}
# For the shards too, as in a pod's spec. The chart's own names and paths are refused.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# For every pod. Set an id to null where the cluster assigns its own.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
# For every pod: an account that exists, as a service mesh or a security policy may ask for. No pod
# mounts its token.
serviceAccountName: ""

clusterDomain: cluster.local
# Listens on [::] in place of 0.0.0.0, for clusters whose pods have IPv6 addresses first.
ipv6: false

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the workers' port. The chart's own pods always may.
  workers:
    - podSelector: {}
  # Those that may reach the HTTP port, which needs no token and shows the names of jobs.
  monitoring:
    - podSelector: {}
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  # A shard's pod may reach only DNS and the other shards, but an injected sidecar may need more.
  allowEgress: false

# A Service for each shard, for workers outside the cluster. It leaves out the HTTP port.
external:
  enabled: false
  type: LoadBalancer # or NodePort
  # Required: the CIDR ranges from which the shards see those workers come.
  sourceRanges: []
  # For each Service. {shard} in a value becomes the shard's number.
  annotations: {}
  # With NodePort: a name or address that reaches a node, and the port of shard 0.
  host: ""
  firstNodePort: 30760

# These two need the Prometheus Operator. kube-prometheus-stack selects them by the label
# `release: ITS-OWN-RELEASE`.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  # By default the release's.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# An Indexed Job that runs examples/train.py against the shards.
trainer:
  enabled: false
  # The run's name. Another name replaces the Job with a new one.
  job: example
  workers: 4
  # Such as [--epochs, 1].
  args: []
  # A Secret with this job's token under the key `token`. By default they get the admin secret.
  tokenSecret: ""
  # As for the shards.
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  image:
    repository: gradwire-trainer
    tag: ""
    pullPolicy: IfNotPresent
  # How many pods may fail before the Job does.
  backoffLimit: 6
  resources:
    requests:
      cpu: 1
    limits:
      memory: 2Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
