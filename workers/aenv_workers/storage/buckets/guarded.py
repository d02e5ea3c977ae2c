"""A bucket that may be used only for as long as some condition holds."""

from collections.abc import Callable, Iterator

from aenv_workers.storage.buckets.protocol import Bucket, Listed


class GuardedBucket:
    def __init__(self, bucket: Bucket, guard: Callable[[], None]) -> None:
        """`guard` is called before each request, and raises to prevent it."""
        self.location, self.is_remote = bucket.location, bucket.is_remote
        self._bucket = bucket
        self._guard = guard

    def prepare(self) -> None:
        self._guard()
        self._bucket.prepare()

    def get(self, key: str, span: range | None = None) -> bytes | None:
        self._guard()
        return self._bucket.get(key, span)

    def put(self, key: str, content: bytes) -> None:
        self._guard()
        self._bucket.put(key, content)

    def delete(self, key: str) -> None:
        self._guard()
        self._bucket.delete(key)

    def list(self, folder: str) -> Iterator[Listed]:
        self._guard()
        return self._bucket.list(folder)
