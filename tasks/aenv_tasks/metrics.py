"""How a node's metrics are read from its data port."""

from aenv_broker.rpc import Method, WithData
from aenv_tasks.requests import NoArguments

READ_METRICS = Method("read_metrics", NoArguments, WithData)
"""Replies in Prometheus's text format. Each series has the label `node`."""

LATENCY_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)
