"""Where a repository keeps its objects: in a folder, or in S3."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

DELETIONS_A_BATCH = 1000  # S3's limit


class Listed(NamedTuple):
    key: str
    size: int
    stamp: str
    """Changes whenever the object is replaced."""
    modified: float
    """In Unix seconds."""


class Bucket(Protocol):
    """Any thread may call it. Each call blocks, and sees all that ended before it began."""

    location: str
    is_remote: bool

    @property
    def can_replace(self) -> bool:
        """True until a `replace` has shown otherwise."""

    def prepare(self) -> None:
        """Make sure that it can be used."""

    def get(self, key: str, span: range | None = None) -> bytes | None:
        """None if there is no such object. A span beyond its end comes back short."""

    def put(self, key: str, content: bytes) -> None:
        """Whole or not at all, and durable on return."""

    def add(self, key: str, content: bytes) -> bool:
        """As `put`, unless there is such an object. Returns whether there was none."""

    def delete(self, key: str) -> None:
        """It need not exist."""

    def replace(self, key: str, content: bytes) -> None:
        """As `put`, if there is such an object, and if the bucket can be sure of that.

        In S3 it may undo a `delete` that it races, but it never replaces an empty object.
        """

    def delete_all(self, keys: Sequence[str]) -> None:
        """In no order. Each call should have at most `DELETIONS_A_BATCH`."""

    def free_bytes(self) -> int | None:
        """None if it does not say."""

    def list(self, folder: str) -> Iterator[Listed]:
        """The objects whose keys start with `folder/`."""


class GuardedBucket:
    """A bucket that may be used only for as long as some condition holds."""

    def __init__(self, bucket: Bucket, guard: Callable[[], None]) -> None:
        """`guard` is called before each request, and raises to prevent it."""
        self.location, self.is_remote = bucket.location, bucket.is_remote
        self._bucket = bucket
        self._guard = guard

    @property
    def can_replace(self) -> bool:
        return self._bucket.can_replace

    def prepare(self) -> None:
        self._guard()
        self._bucket.prepare()

    def get(self, key: str, span: range | None = None) -> bytes | None:
        self._guard()
        return self._bucket.get(key, span)

    def put(self, key: str, content: bytes) -> None:
        self._guard()
        self._bucket.put(key, content)

    def add(self, key: str, content: bytes) -> bool:
        self._guard()
        return self._bucket.add(key, content)

    def delete(self, key: str) -> None:
        self._guard()
        self._bucket.delete(key)

    def replace(self, key: str, content: bytes) -> None:
        self._guard()
        self._bucket.replace(key, content)

    def delete_all(self, keys: Sequence[str]) -> None:
        self._guard()
        self._bucket.delete_all(keys)

    def free_bytes(self) -> int | None:
        return self._bucket.free_bytes()

    def list(self, folder: str) -> Iterator[Listed]:
        self._guard()
        return self._bucket.list(folder)
