"""Following a primary through its failovers.

redis-py asks the Sentinels only when it connects. A connection that waits for a task or a result
would go on waiting on a primary that has fallen silent, so we keep asking, and cut those.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from redis import ConnectionError as RedisConnectionError
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from aenv_broker.redis_address import RedisAddress, Server

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 1


class Sentinels:
    """Any thread may use it. Its own thread lasts for as long as a watched connection does."""

    def __init__(self, address: RedisAddress) -> None:
        self._name = address.primary_name
        self._sentinels: list[Any] = [
            Redis(
                *server,
                password=address.sentinel_password,
                ssl=address.tls is not None,
                **address.tls or {},
                decode_responses=True,
                socket_connect_timeout=_ANSWER_SECONDS,
                socket_timeout=_ANSWER_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            for server in address.servers
        ]
        self._lock = threading.Lock()
        self._watched: WeakKeyDictionary[object, tuple[Server, Callable[[], object]]]
        self._watched = WeakKeyDictionary()
        self._thread: threading.Thread | None = None
        self._primary: Server | None = None

    def primary(self) -> Server:
        """It may block."""
        return (self._is_following() and self._primary) or self._ask()

    def servers(self) -> set[Server]:
        """The primary and its replicas, as far as they are known. It blocks."""
        found: set[Server] = set()
        for sentinel in self._sentinels:
            with suppress(RedisError):
                states = sentinel.sentinel_master(self._name), *sentinel.sentinel_slaves(self._name)
                found.update((state["ip"], state["port"]) for state in states)
        return found

    def watch(self, connection: object, server: Server, cut: Callable[[], object]) -> None:
        """`cut` is called, from another thread, once `server` is no longer the primary."""
        with self._lock:
            self._watched[connection] = server, cut
            if not self._is_following():
                self._thread = threading.Thread(target=self._follow, name="sentinels", daemon=True)
                self._thread.start()

    def _is_following(self) -> bool:
        return bool(self._thread and self._thread.is_alive())  # it is not after a fork

    def _follow(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(RedisError):  # without Sentinels the primary cannot change
                self._ask()
            with self._lock:
                self._cut_strays()
                if not self._watched:
                    self._thread = None
                    return

    def _cut_strays(self) -> None:
        for connection, (server, cut) in list(self._watched.items()):
            if server != self._primary:
                del self._watched[connection]
                with suppress(OSError, RuntimeError):  # its socket, or its loop, is closed
                    cut()

    def _ask(self) -> Server:
        """All of them, as one that is cut off from the others names the primary of the past."""
        answers, fault = [], None
        for sentinel in self._sentinels:
            try:
                epoch = int(sentinel.sentinel_master(self._name)["config-epoch"])
                host, port = sentinel.sentinel_get_master_addr_by_name(self._name)
                answers.append((epoch, (host, int(port))))
            except RedisError as error:
                fault = str(error)
        if not answers:
            raise RedisConnectionError(f"no Sentinel names the primary {self._name}: {fault}")
        _, primary = max(answers)
        if self._primary not in (None, primary):
            log.warning("Redis has failed over to %s:%d", *primary)
        self._primary = primary
        return primary
