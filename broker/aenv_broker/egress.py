"""Where a guest may connect to."""

from typing import Literal

from aenv_broker.schema import Request


class Egress(Request):
    """Entries are addresses, CIDR ranges, names, or `*.name`. `allow` wins over `deny`."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    default: Literal["open", "closed"] | None = None
    """For all else. Unless it is given, an allow list alone closes it."""


EgressLike = Egress | Literal["open", "closed"]


def as_egress(given: EgressLike) -> Egress:
    """Raises `InvalidRequest`."""
    return given if isinstance(given, Egress) else Egress.checked(default=given)
