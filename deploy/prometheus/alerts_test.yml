# promtool test rules deploy/prometheus/alerts_test.yml
# Each check lists all the alerts that fire at that time, so it also shows that the rest are quiet.
# There is one sample a minute, and `1x9` is ten samples of 1.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet
    interval: 1m
    input_series:
      - &scraped {series: 'up{job="aenv"}', values: 1x300}
      - {series: 'aenv_redis_up{job="aenv"}', values: 1x300}
      - {series: 'aenv_gc_age_seconds{job="aenv"}', values: 600x300}
      - {series: 'aenv_timed_out_bytes{job="aenv"}', values: 1e9x300}
      - {series: 'aenv_node_up{job="aenv", node="a"}', values: 1x300}
      - {series: 'aenv_block_server_up{job="aenv", node="a"}', values: 1x300}
      - {series: 'aenv_repository_up{job="aenv", node="a"}', values: 1x300}
      - {series: 'aenv_host_disk_bytes{job="aenv", node="a"}', values: 1000x300}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="a"}', values: 300x300}
      - {series: 'aenv_uploads_pending{job="aenv", node="a"}', values: 3x300}
      - {series: 'aenv_sandboxes_waiting{job="aenv", node="a"}', values: 0x300}
      - {series: 'aenv_queue_depth{job="aenv", node="a", lane="exec"}', values: 5x300}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="ok"}', values: 0+100x300}
    promql_expr_test:
      - expr: &firing count without (alertstate, job) (ALERTS{alertstate="firing"})
        eval_time: 5h
        exp_samples: []

  - name: the gateway restarts, and later dies
    interval: 1m
    input_series:
      - {series: 'up{job="aenv"}', values: 1 0 0 1x6 0x10}
      - {series: 'up{job="other"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="AenvGatewayDown", severity="critical"}', value: 1}

  - name: one of several gateways dies
    interval: 1m
    input_series:
      - {series: 'up{job="aenv"}', values: 1x9}
      - {series: 'up{job="aenv-gateway", instance="g1"}', values: 1x9}
      - {series: 'up{job="aenv-gateway", instance="g2"}', values: 0x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvGatewayDown", severity="critical", instance="g2"}', value: 1}

  - name: nothing scrapes the fleet
    interval: 1m
    input_series: []
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvGatewayDown", severity="critical"}', value: 1}

  - name: Redis is down, which hides the nodes but does not accuse them
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_redis_up{job="aenv"}', values: 1x4 0x14 1x9}
      - {series: 'aenv_node_up{job="aenv", node="a"}', values: 1x4 stale _x14 1x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="AenvRedisDown", severity="critical"}', value: 1}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: no node has ever joined
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_redis_up{job="aenv"}', values: 1x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvNoNodes", severity="critical"}', value: 1}

  - name: one node falls silent, and then the other
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_redis_up{job="aenv"}', values: 1x20}
      - {series: 'aenv_node_up{job="aenv", node="a"}', values: 0x20}
      - {series: 'aenv_node_up{job="aenv", node="b"}', values: 1x9 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvNodeSilent", severity="warning", node="a"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="AenvNodeSilent", severity="warning", node="a"}', value: 1}
          - {labels: '{alertname="AenvNodeSilent", severity="warning", node="b"}', value: 1}
          - {labels: '{alertname="AenvNoNodes", severity="critical"}', value: 1}

  - name: a node's lease lapses for good
    interval: 1m
    input_series:
      - {series: 'up{job="aenv"}', values: 1x1450}
      - {series: 'aenv_redis_up{job="aenv"}', values: 1x1450}
      - {series: 'aenv_node_up{job="aenv", node="a"}', values: 1x4 stale}
      - {series: 'aenv_node_up{job="aenv", node="b"}', values: 1x1450}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="AenvNodeGone", severity="warning", node="a"}', value: 1}
      - expr: *firing
        eval_time: 23h
        exp_samples:
          - {labels: '{alertname="AenvNodeGone", severity="warning", node="a"}', value: 1}
      - {expr: *firing, eval_time: 24h10m, exp_samples: []}

  - name: a block server hangs
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_block_server_up{job="aenv", node="a"}', values: 0x5 1}
      - {series: 'aenv_block_server_up{job="aenv", node="b"}', values: 0 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvBlockServerDown", severity="critical", node="a"}', value: 1}
      - {expr: *firing, eval_time: 6m, exp_samples: []}

  - name: the repository is away
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_repository_up{job="aenv", node="a"}', values: 0x3 1}
      - {series: 'aenv_repository_up{job="aenv", node="b"}', values: 0 1x3}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="AenvRepositoryDown", severity="critical", node="a"}', value: 1}
      - {expr: *firing, eval_time: 4m, exp_samples: []}

  - name: a disk is nearly full
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_host_disk_bytes{job="aenv", node="a"}', values: 1000x9}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="a"}', values: 90x9}
      - {series: 'aenv_host_disk_bytes{job="aenv", node="b"}', values: 1000x9}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="b"}', values: 110x9}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="AenvDiskNearlyFull", severity="critical", node="a"}', value: 1}

  - name: a disk fills, while another fills slowly and a third has most of its room
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_host_disk_bytes{job="aenv", node="a"}', values: 1000x60}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="a"}', values: 390-1x60}
      - {series: 'aenv_host_disk_bytes{job="aenv", node="b"}', values: 1000x60}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="b"}', values: 390-0.2x60}
      - {series: 'aenv_host_disk_bytes{job="aenv", node="c"}', values: 1000x60}
      - {series: 'aenv_host_disk_available_bytes{job="aenv", node="c"}', values: 900-5x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="AenvDiskFillingUp", severity="warning", node="a"}', value: 1}

  - name: collections stop, and then one succeeds
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_gc_age_seconds{job="aenv"}', values: 0+60x200 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 3h15m, exp_samples: []}
      - expr: *firing
        eval_time: 3h16m
        exp_samples:
          - {labels: '{alertname="AenvGarbageNotCollected", severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 3h21m, exp_samples: []}

  - name: uploads pile up, or only come in a burst
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_uploads_pending{job="aenv", node="a"}', values: 21x30 0}
      - {series: 'aenv_uploads_pending{job="aenv", node="b"}', values: 200-10x20 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="AenvUploadsPilingUp", severity="warning", node="a"}', value: 1}
      - {expr: *firing, eval_time: 31m, exp_samples: []}

  - name: timed-out sandboxes gather, and are pruned
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_timed_out_bytes{job="aenv"}', values: 100e9x69 110e9x60 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 2h9m, exp_samples: []}
      - expr: *firing
        eval_time: 2h10m
        exp_samples:
          - {labels: '{alertname="AenvTimedOutSandboxesHoldStorage", severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 2h11m, exp_samples: []}

  - name: sandboxes wait for long, or only now and then
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_sandboxes_waiting{job="aenv", node="a"}', values: 1x10 0}
      - {series: 'aenv_sandboxes_waiting{job="aenv", node="b"}', values: 9x4 0 9x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="AenvSandboxesWaiting", severity="warning", node="a"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: a queue backs up, or is only busy
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_queue_depth{job="aenv", node="a", lane="exec"}', values: 101x10 0}
      - {series: 'aenv_queue_depth{job="aenv", node="b", lane="exec"}', values: 100x11}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="AenvQueueBackingUp", severity="warning", node="a", lane="exec"}', value: 1}
      - {expr: *firing, eval_time: 11m, exp_samples: []}

  - name: the infrastructure fails 3% of one node's operations, and 1% of another's
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="ok"}', values: 0+97x60}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="vmm_error", blame="infrastructure"}', values: 0+3x30 90x29}
      - {series: 'aenv_operations_total{job="aenv", node="b", outcome="ok"}', values: 0+99x60}
      - {series: 'aenv_operations_total{job="aenv", node="b", outcome="vmm_error", blame="infrastructure"}', values: 0+1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="AenvInfrastructureErrors", severity="warning", node="a"}', value: 1}
      - {expr: *firing, eval_time: 1h, exp_samples: []}

  - name: errors that are others' fault, routine, or few on an idle node
    interval: 1m
    input_series:
      - *scraped
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="guest_crashed", blame="guest"}', values: 0+50x40}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="not_found", blame="caller"}', values: 0+50x40}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="no_capacity", blame="infrastructure"}', values: 0+50x40}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="job_ended", blame="infrastructure"}', values: 0+50x40}
      - {series: 'aenv_operations_total{job="aenv", node="a", outcome="sandbox_moved", blame="infrastructure"}', values: 0+50x40}
      - {series: 'aenv_operations_total{job="aenv", node="b", outcome="vmm_error", blame="infrastructure"}', values: 0+0.2x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: what a person reads
    interval: 1m
    input_series:
      - {series: 'aenv_timed_out_bytes{job="aenv"}', values: 161061273600x60}
    alert_rule_test:
      - alertname: AenvTimedOutSandboxesHoldStorage
        eval_time: 1h
        exp_alerts:
          - exp_labels: {job: aenv, severity: warning}
            exp_annotations:
              summary: Timed-out sandboxes hold 150GiB, before compression
              description: >-
                Their timeouts paused them, and nobody has resumed or killed them. Run
                `aenv store prune --older-than 7d`. With `--dry-run`, it only lists them.
