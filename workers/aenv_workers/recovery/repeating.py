"""The loops on which a node's standing depends, and which therefore no error may end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aenv_broker.errors import BrokerUnavailable

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


async def repeat(step: Callable[[], Awaitable[None]], interval: float) -> None:
    """Only the first of a run of failures is logged."""
    failing = False
    while True:
        try:
            await step()
        except Exception as error:
            if not failing:
                unexpected = not isinstance(error, BrokerUnavailable)
                log.warning("%s: %s", step.__qualname__, error, exc_info=unexpected)
            failing = True
        else:
            failing = False
        await asyncio.sleep(_RETRY_SECONDS if failing else interval)
