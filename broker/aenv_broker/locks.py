"""Locks that span the fleet. They save work; nothing may be wrong if one lapses."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from typing import Any

from redis.exceptions import LockError

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BrokerUnavailable

_POLL_SECONDS = 0.1
_RENEWALS_A_LEASE = 4


class FleetLocks:
    def __init__(self, redis: Any, lease_seconds: float) -> None:
        """A dead holder's lock is free after `lease_seconds`."""
        self._redis = redis
        self._lease_seconds = lease_seconds

    @asynccontextmanager
    async def hold(
        self, name: str, on_wait: Callable[[], None] = lambda: None
    ) -> AsyncIterator[None]:
        """The caller sets the deadline."""
        lock = self._redis.lock(
            _key_of(name), self._lease_seconds, _POLL_SECONDS, thread_local=False
        )
        if not await lock.acquire(blocking=False):
            on_wait()
            await lock.acquire()
        renewing = start_task(self._renew(lock))
        try:
            yield
        finally:
            renewing.cancel()
            with suppress(LockError, BrokerUnavailable):
                await lock.release()

    async def is_held(self, name: str) -> bool:
        return bool(await self._redis.exists(_key_of(name)))

    async def _renew(self, lock: Any) -> None:
        while True:
            await asyncio.sleep(self._lease_seconds / _RENEWALS_A_LEASE)
            with suppress(LockError, BrokerUnavailable):
                await lock.reacquire()


def _key_of(name: str) -> str:
    return f"aenv:lock:{sha256(name.encode(errors='surrogatepass')).hexdigest()}"
