gateway:
  api_key: null
  domain: null
  image_metadata_key: image
  listen: 127.0.0.1
  port: 8000
  public_url: null
guest:
  apt_sources: null
images:
  allowed_registries: null
  auth_file: null
  insecure_registries: []
  max_unpacked_gb: 128.0
  mirrors: {}
  retry_seconds: 120.0
limits:
  cpu_percent: 100
  disk_iops: null
  disk_mb_per_second: null
  io_weight: 100
  network_mb_per_second: null
network:
  address_range: 10.213.0.0/16
  default_egress: closed
  enabled: true
  max_connections: 2048
  nameservers: []
  open_ranges: []
  pool_size: 16
node:
  advertise: null
  balloon_enabled: true
  data_port: 0
  default_resources:
    memory_mb: 256
    vcpu: 2
  fork_max_count: 16
  id: null
  labels:
    rack: a
  lease_seconds: 10.0
  listen: 127.0.0.1
  lost_after_seconds: 20.0
  max_microvms: 64
  memory_limit_mb: null
  memory_overcommit: 32.0
  memory_reserve_percent: 10.0
  release_after_seconds: 10.0
  snapshot_cache_size_gb: 5.0
  spare_vmms: 32
  vmm: auto
redis_url: null
stack:
  flower_enabled: true
  flower_port: 5555
  gateway_enabled: true
  nodes: 1
  redis_port: 6379
storage:
  export: auto
  outage_seconds: 45.0
  overlaybd:
    cache_size_gb: 7.0
    s3:
      access_key_id: null
      bucket: sandboxes
      endpoint: http://127.0.0.1:9000
      prefix: fleet-a
      region: null
      secret_access_key: null
  repository: null
  reserve_mb: 256
  ublk:
    direct_io: true
    io_uring_enabled: true
    queue_depth: 64
version: 1
