image:
  # Required: where you have pushed the image.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 3
# This many pods, from the first on, keep the metadata.
voters: 3
clusterDomain: cluster.local

# Broker settings, such as `num.partitions: 8`. They show in the pod's arguments, so give
# a secret as a placeholder that names one of `env`.
settings: {}
env: []

storage:
  size: 100Gi
  # The default is the cluster's default class.
  className: ""

tls:
  # A secret with tls.key, tls.crt and ca.crt. The certificate must name
  # SERVICE.NAMESPACE.svc.cluster.local and *.SERVICE-nodes.NAMESPACE.svc.cluster.local.
  secretName: ""

sasl:
  # A secret with node-password, for the nodes among themselves, and admin-password, which
  # the user `admin` gets at the first start.
  secretName: ""

metrics:
  # For the Prometheus Operator. The pods always have prometheus.io annotations.
  podMonitor: false
  labels: {}

# The CPU limit sets the number of shards, and half of the memory limit is the memory budget.
resources:
  limits:
    cpu: 2
    memory: 2Gi

# Under this one the broker runs on epoll. For io_uring, put packaging/seccomp.json on the
# machines, and give `type: Localhost` and `localhostProfile`.
seccompProfile:
  type: RuntimeDefault
# On a platform that assigns users, set each of these to null.
podSecurityContext:
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000

# A pod is ready this long after its broker, which can meanwhile rejoin the ISRs.
rejoinSeconds: 30
nodeSelector: {}
tolerations: []
# The default prefers a machine for each pod.
affinity: {}
