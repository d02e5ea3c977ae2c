"""A collection of a million snapshots: `python -m benchmarks.collection`.

The bucket is simulated: it makes each object up as it is asked for it, and counts the requests.
Each snapshot has a layer of its own, and a tenth as many layers again are garbage.
"""

import argparse
import asyncio
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from aenv_broker.connection import connect
from aenv_workers.gc.collector import Collector, Scope
from aenv_workers.store.buckets import Bucket, Listed
from aenv_workers.store.formats import Manifest
from aenv_workers.store.repository import LAYERS, PACKS, SNAPSHOTS, Repository
from tests.rigs.manifests import manifest_of
from tests.rigs.redis_server import running_redis

_KEYS_A_PAGE = 1000


class MadeUpBucket:
    location, is_remote = "nowhere", True

    def __init__(self, snapshots: int) -> None:
        self.requests: Counter[str] = Counter()
        self.deleted: set[str] = set()
        self._snapshots, self._layers = snapshots, snapshots + snapshots // 10
        self._manifest: Manifest = manifest_of()
        self._written: dict[str, bytes] = {}

    def keys(self, folder: str, start: int = 0) -> Iterator[str]:
        count, name = {
            SNAPSHOTS: (self._snapshots, "snap-{:016x}"),
            LAYERS: (self._layers, "layer-{:016x}"),
            PACKS: (self._layers, "layer-{:016x}/pack"),
        }.get(folder, (0, ""))
        return (f"{folder}/{name.format(number)}" for number in range(start, count))

    def list(self, folder: str) -> Iterator[Listed]:
        for number, key in enumerate(self.keys(folder)):
            self.requests["list"] += number % _KEYS_A_PAGE == 0
            yield Listed(key, 1, f"{number:032x}", 0)

    def get(self, key: str, span: range | None = None) -> bytes | None:
        self.requests["get"] += 1
        folder, _, name = key.partition("/")
        if folder != SNAPSHOTS:
            return self._written.get(key)
        disk = "layer-template", name.replace("snap", "layer")
        return self._manifest.model_copy(update={"id": name, "disk": disk}).encode()

    def put(self, key: str, content: bytes) -> None:
        self.requests["put"] += 1
        self._written[key] = content

    def delete_all(self, keys: Sequence[str]) -> None:
        self.requests["delete"] += 1
        self.deleted.update(keys)

    def free_bytes(self) -> None:
        return None


async def _collect(redis_url: str, snapshots: int) -> float:
    bucket, began = MadeUpBucket(snapshots), time.monotonic()
    async with connect(redis_url) as redis:
        await Collector(Repository(cast(Bucket, bucket)), redis, lambda _: None).run(Scope())
    seconds, peak_mb = time.monotonic() - began, resource.getrusage(0).ru_maxrss >> 10
    if bucket.deleted != {*bucket.keys(LAYERS, snapshots), *bucket.keys(PACKS, snapshots)}:
        raise SystemExit("it did not delete exactly the garbage")
    print(f"{snapshots} snapshots: {seconds:.0f} s, {peak_mb} MiB, {dict(bucket.requests)}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snapshots", type=int, default=1_000_000)
    most = parser.parse_args().snapshots
    with tempfile.TemporaryDirectory() as folder, running_redis(Path(folder)) as url:
        short, long = (asyncio.run(_collect(url, count)) for count in (most // 10, most))
    print(f"ten times as many take {long / short:.1f}x as long")


if __name__ == "__main__":
    main()
