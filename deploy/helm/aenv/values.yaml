# docs/kubernetes.md explains these. No password or key belongs here: values only name Secrets.

# Required: the Dockerfile's `aenv` target, as REPOSITORY:TAG or REPOSITORY@DIGEST.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The existing Secret that holds each password and key below which names no `secret` of its own.
secret: ""

redis:
  # Required, and without its password: rediss://[USER@]HOST:PORT/0, or rediss+sentinel://...
  url: ""
  password: {secret: "", key: redis-password}
  # Give a key only if the Sentinels have a password of their own.
  sentinelPassword: {secret: "", key: ""}
  # A Secret with a private CA.
  ca: {secret: "", key: ca.crt}
  # A kubernetes.io/tls Secret, if Redis asks its clients for a certificate.
  clientTlsSecret: ""
  allowPlainText: false

s3:
  # Required.
  bucket: ""
  prefix: ""
  region: ""
  # By default, AWS's.
  endpoint: ""
  accessKeyId: {secret: "", key: s3-access-key-id}
  secretAccessKey: {secret: "", key: s3-secret-access-key}
  # Use the role of the workers' service account in place of those two.
  workloadIdentity: false
  # A Secret with a private CA.
  ca: {secret: "", key: ca.crt}
  allowPlainText: false

tls:
  # More host names and IP addresses for the certificate that the chart makes.
  names: []

clusterDomain: cluster.local

# agentenv.yaml: see docs/configuration.md.
settings:
  network:
    # The usual range is in 10.0.0.0/8, where a pod cannot see which parts the cluster uses.
    address_range: 198.18.0.0/16

worker:
  # Each release has a folder in it, on every node. It must be on ext4 or XFS.
  hostPath: /var/lib/aenv
  # For Python clients that cannot reach pods' addresses. It changes the hosts' links and rules.
  hostNetwork: false
  port: 7100
  # How long a pod that is to stop keeps trying to move its running sandboxes.
  drainSeconds: 600
  maxUnavailable: 1
  serviceAccountAnnotations: {}
  # Guests count as the pod's own, and the node admits them by its memory limit.
  resources:
    requests: {cpu: "2"}
    limits: {memory: 16Gi}
  nodeSelector:
    aenv-worker: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: amd.com/gpu, operator: Exists}
  # Every part takes the three above, and these:
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  env: []
  volumes: []
  volumeMounts: []

gateway:
  replicas: 2
  apiKey: {secret: "", key: api-key}
  # A kubernetes.io/tls Secret. By default the chart makes one.
  tlsSecret: ""
  port: 8000
  service: {type: ClusterIP, port: 443, annotations: {}}
  resources:
    requests: {cpu: 500m, memory: 256Mi}

runner:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 512Mi}

flower:
  enabled: true
  # The user is `aenv`.
  password: {secret: "", key: flower-password}
  tlsSecret: ""
  port: 5555
  service: {type: ClusterIP, port: 443, annotations: {}}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
