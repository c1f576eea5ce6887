# docs/kubernetes.md explains these values. Every Secret and claim that they name must already exist
# in the release's namespace.

image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: a Secret whose key `token` has the token, or several, one on each line.
tokenSecret: ""
# A Secret of the same form, whose tokens can only read.
readTokenSecret: ""

tls:
  # A Secret with tls.crt and tls.key. Under etcd, or with `mutual`, it also needs ca.crt.
  secret: ""
  # Whether clients must show a certificate from ca.crt.
  mutual: false

servers:
  # Turn them off for a release that has only followers.
  enabled: true
  # How many servers there are, or under etcd, how many shares the cluster is founded with.
  count: 2
  # Each server's budget, and its limit on calls in progress. Both are in MiB or GiB.
  memory: 4GiB
  inFlight: 512MiB
  # log, sync or none.
  durability: log
  # Each server's volume. Kubernetes does not let an upgrade change these.
  storage:
    size: 100Gi
    # By default, the cluster's default class.
    className: ""
  # Whether it is `preferred` or `required` that each server has a node of its own.
  spread: preferred
  # How many servers a node's drain may take down at once.
  maxUnavailable: 1
  # How long a server may take to stop cleanly. If it is killed, its next start replays its log.
  stopSeconds: 300
  # The memory request and limit default to `memory`, plus four times `inFlight`, plus 128 MiB.
  resources:
    requests:
      cpu: 1
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

etcd:
  # HOST:PORT of each member of an existing etcd. The other values here need them.
  endpoints: []
  # The cluster's name in etcd. By default, NAMESPACE.RELEASE.
  cluster: ""
  # There are servers.count * copies + spares pods.
  copies: 1
  spares: 0
  # A Secret with etcd's authority in ca.crt. It turns on TLS to etcd.
  tlsSecret: ""
  # Whether to show etcd that Secret's tls.crt and tls.key.
  clientCertificate: false

# The save root. Give one of the two, or clients cannot save.
saves:
  # s3://bucket/prefix
  url: ""
  # A PersistentVolumeClaim that all pods can mount at once (ReadWriteMany).
  claim: ""

followers:
  # The save to serve: its name below the save root, or an s3:// URL. It turns the followers on.
  save: ""
  # How many parts the save is split into, and how many pods serve each part.
  count: 1
  replicas: 2
  # The limit on each pod's scratch files, which hold the rows that exceed its budget.
  scratchSize: 20Gi
  # The rest are as for servers. `spread` and `maxUnavailable` apply to the pods of each part.
  memory: 4GiB
  inFlight: 512MiB
  spread: preferred
  maxUnavailable: 1
  stopSeconds: 30
  resources:
    requests:
      cpu: 1
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

s3:
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""
  region: ""
  # The URL of a store other than Amazon's.
  endpoint: ""

serviceAccount:
  # For a web identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

metrics:
  enabled: true
  # Serves the metrics without a password. With TLS, they can be served in no other way.
  public: false

# json or text.
logFormat: json
# The user and group that the pods run as, and that must be able to write to saves.claim.
user: 65532
clusterDomain: cluster.local
