# See docs/cluster.md.

image:
  # Where you have pushed what "make image" builds.
  repository: ""
  # By default the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

nodes: 3

# A node's data directory, with its pool.
volume:
  size: 100Gi
  storageClass: ""

postgres:
  # postgres://USER:PASSWORD@HOST:PORT/DATABASE
  url: ""

bucket:
  # s3://BUCKET/PREFIX, gs:// or az://
  url: ""
  # Such as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL. They go into the Secret.
  variables: {}

# Each is made at the first install where it is empty, and kept at an uninstall. Give both where the chart is
# rendered without its cluster, as by "helm template".
keys:
  master: ""
  admin: ""

# A Secret of your own, in place of postgres.url, bucket.variables and keys. It has HIBERNAL_CATALOG,
# HIBERNAL_MASTER_KEY, HIBERNAL_API_KEY and the bucket's variables.
existingSecret: ""

# Any flags of "hibernal serve", such as {max-running: 500, lease: 30s}.
settings: {}

# How long a stopping node has to send its sandboxes away.
drainSeconds: 900

service:
  type: ClusterIP
  port: 8700
  annotations: {}

ingress:
  enabled: false
  className: ""
  # It serves this name, and ports as <port>-<id>.<host>.
  host: ""
  # With a certificate for both.
  tlsSecret: ""
  # Uploads are large and streams are long, so turn off the controller's buffering and its limits on size and time.
  annotations: {}

# It looks after the Sandbox resources of the release's namespace.
controller:
  enabled: true
  # A Secret whose HIBERNAL_API_KEY is a member's key of the team that is to have them. By default it uses the admin key.
  keySecret: ""
  resources: {}

serviceAccount:
  # For the bucket, where the cloud gives its rights that way.
  annotations: {}

# A node counts on all of its machine's memory, so give it no limit and a machine of its own.
resources:
  requests: {cpu: 500m, memory: 1Gi}
oneNodePerMachine: true
nodeSelector: {}
tolerations: []
podAnnotations: {}
priorityClassName: ""
