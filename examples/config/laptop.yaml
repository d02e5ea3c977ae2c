# A laptop with 16 GiB or more, for `aenv up --config laptop.yaml`.
node:
  max_microvms: 8
  default_resources: {vcpu: 2, memory_mb: 4096}
  fork_max_count: 7 # with their parent, a full node
  balloon_enabled: true
  memory_overcommit: 4
  memory_reserve_percent: 25 # for the desktop
network:
  pool_size: 4
