# Alerts for a fleet that runs for weeks with nobody watching: see docs/monitoring.md.
# They expect the fleet to be scraped once, as the job `aenv`.
# `critical` means that work has stopped or is about to be lost. A `warning` can wait for the morning.
groups:
  - name: aenv-availability
    rules:
      - alert: AenvGatewayDown
        expr: up{job=~"aenv|aenv-gateway"} == 0 or absent(up{job="aenv"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the gateway {{ $labels.instance }}
          description: >-
            While the fleet is not scraped, no other alert can fire. Read the scrape's error on
            Prometheus's page of targets. For a 401, give Prometheus a valid API key. Otherwise read
            the gateway's log and start it again. If there is no target, name the job `aenv`.

      - alert: AenvRedisDown
        expr: aenv_redis_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway cannot reach Redis
          description: >-
            Sandboxes keep running, but take no new commands. Start Redis, or mend its disk, its
            memory or the way to it. The nodes reconnect by themselves.

      - alert: AenvNoNodes
        expr: aenv_redis_up == 1 unless on (job, instance) aenv_node_up == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node is up
          description: >-
            Redis answers, but no node does. On each node's host, read the log, run `aenv doctor`,
            and start the node again.

      - alert: AenvNodeSilent
        expr: aenv_node_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} holds its lease, but does not answer the gateway"
          description: >-
            Its other alerts cannot fire. Check that the gateway can reach its `node.advertise` and
            `node.data_port`, and look for overload with `aenv top`. If neither is the cause, run
            `aenv node drain {{ $labels.node }}`, restart it, and undrain it.

      # A node whose lease has lapsed has no series, so only its past shows that it is missing.
      - alert: AenvNodeGone
        expr: >-
          (max_over_time(aenv_node_up[1d]) unless on (job, node) aenv_node_up)
          and on (job) aenv_redis_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has left the fleet"
          description: >-
            On its host, read the log, run `aenv doctor`, and start the node again. If you retired
            it, silence this alert, which ends a day after the node was last seen.

      - alert: AenvBlockServerDown
        expr: aenv_block_server_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The block server of {{ $labels.node }} does not answer
          description: >-
            It serves the guests' disks and memory. One that dies is restarted, so this one hangs or
            keeps dying. Read the lines of the node's log whose `part` is `blocks`, check the host's
            disk, and restart the node.

      - alert: AenvRepositoryDown
        expr: aenv_repository_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot reach the repository"
          description: >-
            Uploads wait, and so do guests that need data, for up to `storage.outage_seconds`.
            Restore the S3 server or the repository's filesystem, and check the node's keys for it.

  - name: aenv-storage
    rules:
      - alert: AenvDiskNearlyFull
        expr: aenv_host_disk_available_bytes / aenv_host_disk_bytes < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has {{ $value | humanizePercentage }} of its disk left"
          description: >-
            See what takes the space with `aenv store du`. Delete snapshots that you no longer need,
            then run `aenv store prune --older-than 7d` and `aenv store gc --caches`. If the caches
            take it, lower `storage.overlaybd.cache_size_gb` and `node.snapshot_cache_size_gb`.

      # The second condition lets a new node fill its caches in peace.
      - alert: AenvDiskFillingUp
        expr: >-
          predict_linear(aenv_host_disk_available_bytes[3h], 12 * 3600) < 0
          and aenv_host_disk_available_bytes / aenv_host_disk_bytes < 0.4
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: At this rate, the disk of {{ $labels.node }} is full within 12 hours
          description: >-
            See what grows with `aenv store du`. Delete snapshots that you no longer need, run
            `aenv store prune --older-than 7d`, or enlarge the disk.

      - alert: AenvGarbageNotCollected
        expr: aenv_gc_age_seconds > 3 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No garbage has been collected for {{ $value | humanizeDuration }}
          description: >-
            The repository only grows meanwhile. Run `aenv store gc`, which collects or says why it
            cannot. The nodes log their own attempts as "cannot collect garbage".

      - alert: AenvUploadsPilingUp
        expr: aenv_uploads_pending > 20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has {{ $value }} snapshots to upload"
          description: >-
            They exist only on that node's disk. Check the repository's room and the bandwidth to it,
            or take fewer snapshots.

      - alert: AenvTimedOutSandboxesHoldStorage
        expr: aenv_timed_out_bytes > 100 * 2^30
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Timed-out sandboxes hold {{ $value | humanize1024 }}B, before compression
          description: >-
            Their timeouts paused them, and nobody has resumed or killed them. Run
            `aenv store prune --older-than 7d`. With `--dry-run`, it only lists them.

  - name: aenv-work
    rules:
      - alert: AenvSandboxesWaiting
        expr: aenv_sandboxes_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sandboxes on {{ $labels.node }} keep waiting for memory, disk or the repository
          description: >-
            If the repository or the disk has an alert too, mend that. Otherwise see who uses the
            memory with `aenv top`, and run fewer sandboxes at once, lower `node.memory_overcommit`,
            or add a node.

      - alert: AenvQueueBackingUp
        expr: aenv_queue_depth > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tasks wait in the {{ $labels.lane }} queues of {{ $labels.node }}"
          description: >-
            Look at the node with `aenv top`. If it is busy, run fewer episodes at once or add a node.
            If it is idle, read its log and restart it.

      # A healthy fleet also refuses work when it is full, ends jobs and moves sandboxes.
      - alert: AenvInfrastructureErrors
        expr: >-
          (
            sum by (job, node) (increase(aenv_operations_total{blame="infrastructure", outcome!~"no_capacity|job_ended|sandbox_moved"}[15m]))
            >= 5
          ) / sum by (job, node) (increase(aenv_operations_total[15m])) > 0.02
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The infrastructure fails {{ $value | humanizePercentage }} of the operations on
            {{ $labels.node }}
          description: >-
            The lines of its log whose `blame` is `infrastructure` give the causes. If other nodes
            are well, run `aenv node drain {{ $labels.node }}` while you mend it.
