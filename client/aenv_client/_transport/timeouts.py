"""How long a client bears with Redis, and with a node, before it says that either is down."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aenv_broker.errors import BrokerUnavailable
from aenv_broker.retry import retrying

T = TypeVar("T")

NEW_CALL_SECONDS = 3
"""How long a new call tries to reach Redis: enough for a restart, and still a prompt error."""
OUTAGE_SECONDS = 20
"""How long an open operation waits for Redis to come back."""
ABSENCE_SECONDS = 3
"""For which a node may have no lease, as when Redis has lost it."""
REJOIN_SECONDS = 7
"""For which nodes may have no lease after an outage, as their own calls may have hung."""
CLOSING_SECONDS = 20
"""How long closing waits for the operations that this process has yet to carry out."""
RETRY_SECONDS = 0.1


async def despite_restart(ask: Callable[[], Awaitable[T]]) -> T:
    """For a question to Redis that is safe to repeat."""
    deadline = time.monotonic() + NEW_CALL_SECONDS
    return await retrying(ask, BrokerUnavailable, RETRY_SECONDS, deadline=deadline)
