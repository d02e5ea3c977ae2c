# One node with 1 TB of memory, for `aenv worker --config node-1tb.yaml`.
# Give it AENV_REDIS_URL, and S3's credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
node:
  listen: 0.0.0.0
  data_port: 7070
  max_microvms: 256
  default_resources: {vcpu: 4, memory_mb: 8192}
  fork_max_count: 16
  balloon_enabled: true
  memory_overcommit: 4
  snapshot_cache_size_gb: 1000
storage:
  reserve_mb: 8192
  overlaybd:
    cache_size_gb: 2000
    s3: {endpoint: "https://s3.example.com", bucket: aenv, region: us-east-1}
network:
  pool_size: 64
limits:
  disk_mb_per_second: 500
  network_mb_per_second: 125
