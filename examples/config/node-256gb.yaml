# One node with 256 GB of memory, for `aenv worker --config node-256gb.yaml`.
# Give it AENV_REDIS_URL, and S3's credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
node:
  listen: 0.0.0.0
  data_port: 7070
  max_microvms: 64
  default_resources: {vcpu: 4, memory_mb: 8192}
  fork_max_count: 16
  balloon_enabled: true
  memory_overcommit: 4
  snapshot_cache_size_gb: 200
storage:
  reserve_mb: 8192
  overlaybd:
    cache_size_gb: 400
    s3: {endpoint: "https://s3.example.com", bucket: aenv, region: us-east-1}
network:
  pool_size: 32
limits:
  disk_mb_per_second: 500
  network_mb_per_second: 125
