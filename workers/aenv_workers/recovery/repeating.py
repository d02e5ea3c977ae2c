"""The loops on which a node's standing depends, and which therefore no error may end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aenv_broker.errors import BrokerUnavailable, RepositoryUnavailable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


async def repeat(step: Callable[[], Awaitable[None]], interval: float) -> None:
    """Of a run of failures, only the first of each kind is logged."""
    failures: set[type[Exception]] = set()
    while True:
        try:
            await step()
        except Exception as error:
            if type(error) not in failures:
                unexpected = not isinstance(error, BrokerUnavailable | RepositoryUnavailable)
                log.warning("%s: %s", step.__qualname__, error, exc_info=unexpected)
            failures.add(type(error))
        else:
            failures.clear()
        await asyncio.sleep(_RETRY_SECONDS if failures else interval)
