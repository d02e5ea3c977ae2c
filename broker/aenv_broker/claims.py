"""Whoever first sets an operation's claim decides its fate.

A node claims with its boot id and acts. A client that gives up claims with `WITHDRAWN`, so that a
message still in the queue does nothing when the node comes back.
"""

from aenv_broker.app import RESULT_SECONDS

WITHDRAWN = "withdrawn"


def claim_key(operation: str) -> str:
    return f"aenv:claim:{operation}"


def claim_seconds(seconds_to_deadline: float) -> int:
    """A claim outlasts both its operation's deadline and its result."""
    return int(max(seconds_to_deadline, 0)) + RESULT_SECONDS
