"""What a repository needs from the place that holds it."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol


class Listed(NamedTuple):
    key: str
    size: int
    stamp: str
    """Changes whenever the object is replaced."""


class Bucket(Protocol):
    """Any thread may call it. Each call blocks, and sees all that ended before it began."""

    location: str
    is_remote: bool

    def prepare(self) -> None:
        """Create it if need be."""

    def get(self, key: str, span: range | None = None) -> bytes | None:
        """None if there is no such object. A span beyond its end comes back short."""

    def put(self, key: str, content: bytes) -> None:
        """Whole or not at all, and durable on return."""

    def delete(self, key: str) -> None:
        """It need not exist."""

    def list(self, folder: str) -> Iterator[Listed]:
        """The objects whose keys start with `folder/`."""
