"""The Celery app, its kombu queues, and the claims on operations.

A node's messages are delivered at most once. Redelivery by Celery can run a task twice, so the
client resends instead, and the node claims each operation's id before it acts.
"""

import time
from collections.abc import Iterable
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, Literal, get_args

from celery import Celery
from celery.app.amqp import AMQP
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from kombu import Exchange, Queue
from kombu.pools import ProducerPool
from kombu.transport import redis as redis_transport
from kombu.utils.json import dumps

from aenv_broker.connection import SOCKET_TIMEOUT
from aenv_broker.endpoint import Endpoint, endpoint_of
from aenv_broker.shards import SHARDS

Lane = Literal["control", "exec"]

TASKS_QUEUE = "aenv.tasks"
"""The queue of `Fleet.tasks`, which all runners share."""
RESULT_PREFIX = "celery-task-meta-"
RESULT_SECONDS = 3600
PROGRESS = "PROGRESS"
"""The state of a long task that has said what it is doing."""
SENT_AT = "sent_at"
"""A task's header: when it was first sent, in Unix seconds."""
ORIGIN, ORIGINS = "aenv_origin", ("episode", "batch")
"""A task's header, which says what it is for, and the keys of that."""
ALONG_WITH = "along_with"
"""A header that is not sent: a command for Redis to carry out together with queueing the task."""
WITHDRAWN = "withdrawn"
"""The claim of a client that has given its operation up."""

_EXCHANGE = Exchange("aenv")
_SUM_OF_LENGTHS = """
local sum = 0
for _, queue in ipairs(KEYS) do sum = sum + redis.call('LLEN', queue) end
return sum
"""
_SETTINGS = {
    "accept_content": ["json"],
    "broker_connection_max_retries": None,
    "broker_connection_retry_on_startup": True,
    "broker_transport": f"{__name__}:_Transport",
    "redis_socket_connect_timeout": SOCKET_TIMEOUT,
    "redis_socket_timeout": SOCKET_TIMEOUT,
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
_TRANSPORT_OPTIONS = {
    "ack_emulation": False,  # with it, kombu 5.7.0 kills the worker when Redis goes down
    "priority_steps": [0],  # or each queue would be four lists
    "socket_connect_timeout": SOCKET_TIMEOUT,
    "socket_timeout": SOCKET_TIMEOUT,
}


class Backend(RedisBackend):
    app: Any

    def _get_pool(self, **options: Any) -> Any:
        return self.ConnectionPool(**options, connection_class=self.app.endpoint.connection_class)


class UnsubscribedBackend(Backend):
    """For an app that does not wait for results through Celery. It tries each call once."""

    supports_native_join = False
    retry_policy: Any = MappingProxyType({"max_retries": 0})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.always_retry = False

    def on_task_call(self, *_: Any, **__: Any) -> None:
        pass

    add_pending_result = remove_pending_result = on_task_call


class App(Celery):
    """It may live beside a user's own app, so it takes no `CELERY_*` variable, and no global pool.

    Without a backend it only sends, which spares it a subscription for each task. With
    `max_retries=0` a send fails at once, where a worker's consumer waits for Redis.
    """

    conf: Any

    def __init__(
        self, redis_url: str, backend: type[Backend] | None = Backend, **transport_options: Any
    ) -> None:
        loader = "celery.loaders.app:AppLoader"
        super().__init__("aenv", loader, amqp=_Amqp, set_as_current=False, fixups=[])
        self.endpoint = endpoint_of(redis_url)
        self._backend_class = backend or DisabledBackend
        # Only for kombu's names: the endpoint decides where connections go.
        self._url = f"redis://endpoint/{self.endpoint.address.database}"
        options = _TRANSPORT_OPTIONS | transport_options | {"endpoint": self.endpoint}
        own = {"broker_url": self._url, "broker_transport_options": options}
        self.config_from_object(_SETTINGS | own)

    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self._url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self._url, **options)

    @cached_property
    def pool(self) -> Any:
        return self.connection_for_write().Pool(self.conf.broker_pool_limit)

    def close(self) -> None:
        if pool := vars(self).pop("pool", None):
            pool.force_close_all()
        super().close()

    def _get_backend(self) -> Any:
        return self._backend_class(app=self)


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


async def is_overdue(redis: Any, operation: str, deadline: float, grace: float) -> bool:
    """A node that keeps a sandbox waiting puts the deadline off, by extending the claim."""
    if time.time() <= deadline + grace:
        return False
    return bool(await redis.ttl(claim_key(operation)) + grace < claim_seconds(0))


class _Amqp(AMQP):
    app: Any

    @cached_property
    def producer_pool(self) -> Any:
        return ProducerPool(self.app.pool, limit=self.app.pool.limit)


class _Channel(redis_transport.Channel):
    from_transport_options = (*redis_transport.Channel.from_transport_options, "endpoint", "divert")
    do_restore = False  # or a dropped connection requeues the messages in hand, and they run twice
    endpoint: Endpoint
    divert: Any = None
    """If set, it is given each message and its queue, and nothing is queued."""

    @property
    def connection_class(self) -> Any:  # type: ignore[override]
        return self.endpoint.connection_class

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        command = message["headers"].pop(ALONG_WITH, None)
        if self.divert:
            self.divert(queue, dumps(message))
            return
        with self.conn_or_acquire() as client, client.pipeline(transaction=False) as pipeline:
            if command:
                pipeline.execute_command(*command)
            pipeline.lpush(queue, dumps(message)).execute()


class _Transport(redis_transport.Transport):
    Channel = _Channel
