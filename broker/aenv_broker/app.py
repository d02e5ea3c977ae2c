"""The Celery app, its per-node kombu queues, and the claims on operations.

Messages are delivered at most once. Redelivery by Celery can run a task twice, so the client
resends instead, and the node claims each operation's id before it acts.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, get_args

from celery import Celery
from celery.backends.redis import RedisBackend
from kombu import Exchange, Queue
from kombu.transport import redis as redis_transport
from kombu.transport.virtual import QoS

from aenv_broker.connection import SOCKET_TIMEOUT
from aenv_broker.endpoint import Endpoint, endpoint_of
from aenv_broker.shards import SHARDS

Lane = Literal["control", "exec"]

RESULT_PREFIX = "celery-task-meta-"
RESULT_SECONDS = 3600
PROGRESS = "PROGRESS"
"""The state of a long task that has said what it is doing."""
SENT_AT = "sent_at"
"""A task's header: when it was first sent, in Unix seconds."""
WITHDRAWN = "withdrawn"
"""The claim of a client that has given its operation up."""

_EXCHANGE = Exchange("aenv")
_SUM_OF_LENGTHS = """
local sum = 0
for _, queue in ipairs(KEYS) do sum = sum + redis.call('LLEN', queue) end
return sum
"""


def make_app(redis_url: str, *, with_backend: bool = True) -> Celery:
    """An app without a backend only sends, which spares it a subscription for each task."""
    # Otherwise a dropped connection requeues the messages in hand, and they run twice.
    QoS.restore_at_shutdown = False
    endpoint = endpoint_of(redis_url)
    # Only for kombu's names: the endpoint decides where connections go.
    url = f"redis://endpoint/{endpoint.address.database}"
    app = Celery("aenv", set_as_current=False)
    app.config_from_object(
        {
            "accept_content": ["json"],
            "broker_connection_max_retries": None,
            "broker_connection_retry_on_startup": True,
            "broker_read_url": url,
            "broker_transport": f"{__name__}:_Transport",
            "broker_transport_options": {
                # With it, kombu 5.7.0 kills the worker when Redis goes down.
                "ack_emulation": False,
                "endpoint": endpoint,
                "priority_steps": [0],  # or each queue would be four lists
                "socket_connect_timeout": SOCKET_TIMEOUT,
                "socket_timeout": SOCKET_TIMEOUT,
                # A sender fails at once; only the worker's consumer waits for Redis.
                **({} if with_backend else {"max_retries": 0}),
            },
            "broker_url": url,
            "broker_write_url": url,
            "redis_socket_connect_timeout": SOCKET_TIMEOUT,
            "redis_socket_timeout": SOCKET_TIMEOUT,
            "result_backend": f"{__name__}:_Backend" if with_backend else None,
            # A result that is ready during an outage waits for Redis to come back.
            "result_backend_always_retry": True,
            "result_backend_max_retries": 300,
            "result_backend_max_sleep_between_retries_ms": 1000,
            "result_backend_thread_safe": True,
            "result_backend_transport_options": {
                "retry_policy": {
                    "interval_max": 1,
                    "interval_start": 0,
                    "interval_step": 0.2,
                    "max_retries": 300,
                }
            },
            "result_expires": RESULT_SECONDS,
            "task_publish_retry_policy": {"interval_start": 0, "max_retries": 1},
            # No task of ours stays in Celery's hands. Without it, each outage logs a warning.
            "worker_cancel_long_running_tasks_on_connection_loss": True,
            "worker_hijack_root_logger": False,
            "worker_redirect_stdouts": False,
            "worker_send_task_events": True,
        }
    )
    return app


@cache
def node_queue(node: str, lane: Lane, shard: int = 0) -> Queue:
    name = f"aenv.{node}.{lane}" + (f".{shard}" if shard else "")
    return Queue(name, _EXCHANGE, routing_key=name)


def worker_name(node: str, index: int = 0) -> str:
    return f"aenv{f'.{index}' if index else ''}@{node}"


async def queue_depths(redis: Any, nodes: Iterable[str]) -> dict[tuple[str, Lane], int]:
    """The tasks that wait in each node's lanes."""
    queues = [(node, lane) for node in nodes for lane in get_args(Lane)]
    pipeline = redis.pipeline(transaction=False)
    for node, lane in queues:
        names = (node_queue(node, lane, shard).name for shard in range(SHARDS))
        pipeline.eval(_SUM_OF_LENGTHS, SHARDS, *names)
    return dict(zip(queues, await pipeline.execute(), strict=True))


def claim_key(operation: str) -> str:
    """Whoever first sets an operation's claim decides its fate.

    A node claims with its boot id and acts. A client that gives up claims with `WITHDRAWN`, so that
    a message still in the queue does nothing when the node comes back.
    """
    return f"aenv:claim:{operation}"


def claim_seconds(seconds_to_deadline: float) -> int:
    """A claim outlasts both its operation's deadline and its result."""
    return int(max(seconds_to_deadline, 0)) + RESULT_SECONDS


class _Channel(redis_transport.Channel):
    from_transport_options = (*redis_transport.Channel.from_transport_options, "endpoint")
    endpoint: Endpoint

    @property
    def connection_class(self) -> Any:  # type: ignore[override]
        return self.endpoint.connection_class


class _Transport(redis_transport.Transport):
    Channel = _Channel


class _Backend(RedisBackend):
    app: Any

    def _get_pool(self, **options: Any) -> Any:
        endpoint: Endpoint = self.app.conf.broker_transport_options["endpoint"]
        return self.ConnectionPool(**options, connection_class=endpoint.connection_class)
