"""The block server's reads, with fio in the place of a VMM."""

import asyncio
import os
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from aenv_bench.host.cpu import NodeCpu, keeping_to, seconds_of
from aenv_bench.host.fio import evict, run_fio
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig
from aenv_bench.series import Series
from aenv_workers.blockserver.calls import ExportRequest, FillRequest
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.blockserver.fetching import Fetcher, NotYet
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, MAX_READ, Extents
from aenv_workers.store.publishing import publish_layer
from aenv_workers.store.repository import Repository, StoredLayer
from aenv_workers.store.staging import Staging
from aenv_workers.system.fusermount import mount, unmount
from aenv_workers.system.native import compile_c
from aenv_workers.system.tools import find_program

_HOLDER = "bench"
_FIO_SECONDS = 1
_AT_ONCE = 32
_PREFETCHES = 200
_S3_SECONDS = 0.02
_LEAST_MB = 128  # which holds that many chunks with gaps between them


async def measure(rig: Rig) -> AsyncIterator[Row]:
    blocks, staging = BlockClient(rig.layout, 0), Staging(rig.layout.staging)
    size = max(rig.options.disk_mb, _LEAST_MB) << 20
    plain, staged = rig.folder / "plain", rig.layout.folder / _HOLDER
    with plain.open("wb") as one, staged.open("w+b") as other:
        for _ in range(size // MAX_READ):
            other.write(noise := os.urandom(MAX_READ))
            one.write(noise)
        other.flush()
        layer = staging.add_layer(staged, Extents.of_sparse_file(other.fileno()))
    try:
        yield await asyncio.to_thread(_behind_prefetches, rig, staging, layer)
        if not find_program("fio"):
            print("The other rows need fio: `apt-get install fio`")
            return
        await blocks.cache_layer(
            layer, is_memory=False
        )  # so each read is checked, as after an upload
        disk = await blocks.export_disk(ExportRequest(holder=_HOLDER, size=size, as_file=True))
        await blocks.fill(FillRequest(holder=_HOLDER, disk=(layer,)))
        os.sync()
        await rig.settle()
        for row in _compare(rig, disk, plain, staging.data_file(layer)):
            yield row
    finally:
        await blocks.release(_HOLDER)
        staging.remove_layer(layer)
        plain.unlink()


def _compare(rig: Rig, disk: Path, plain: Path, layer: Path) -> Iterator[Row]:
    rounds, server = range(3 * rig.options.rounds), NodeCpu(rig).pid_of("blocks")
    with _plain_fuse(rig, plain) as (minimal, its_server):
        for name, size in (("4 KiB", BLOCK), ("1 MiB", MAX_READ)):
            pairs = [
                (
                    _microseconds_a_read(server, disk, size),
                    _microseconds_a_read(its_server, minimal, size),
                )
                for _ in rounds
            ]
            ours, theirs = (Samples(values=list(side)) for side in zip(*pairs, strict=True))
            yield Row(
                name=f"Block server CPU for a resident {name} read",
                unit="µs",
                ours=ours,
                baseline=theirs,
                against="a minimal C server",
                at_most=1.5,
            )
    pairs = [(_cold_rate(disk, layer), _cold_rate(plain, plain)) for _ in rounds]
    ours, theirs = (Samples(values=list(side), are_rates=True) for side in zip(*pairs, strict=True))
    yield Row(
        name=f"4 KiB random reads, {_AT_ONCE} at once",
        unit="IOPS",
        ours=ours,
        baseline=theirs,
        against="a plain file",
        at_least=0.5,
    )


def _microseconds_a_read(server: int, file: Path, size: int) -> float:
    """On one CPU with its reader, or the cost of waking another would swamp that of the read."""
    with keeping_to(1, server, os.getpid()):
        before = seconds_of(server)
        reads = _fio(file, size, 1)["total_ios"]
        return 1e6 * (seconds_of(server) - before) / reads


def _cold_rate(file: Path, behind_it: Path) -> float:
    evict(behind_it)
    return _fio(file, BLOCK, _AT_ONCE)["iops"]


def _fio(file: Path, size: int, depth: int) -> dict[str, float]:
    """One pass at most, so no block is read twice."""
    return run_fio(file, "randread", size, depth, _FIO_SECONDS, "--invalidate=0")


@contextmanager
def _plain_fuse(rig: Rig, file: Path) -> Iterator[tuple[Path, int]]:
    compile_c(program := rig.folder / "plain_fuse", [Path(__file__).with_name("plain_fuse.c")])
    (point := rig.folder / "mount").mkdir()
    with (
        os.fdopen(mount(point)) as device,
        subprocess.Popen([program, file], stdin=device) as server,
    ):
        try:
            yield point / "file", server.pid
        finally:
            unmount(point)
            server.kill()


class _DistantBucket(FolderBucket):
    def get(self, key: str, span: range | None = None) -> bytes | None:
        time.sleep(_S3_SECONDS)
        return super().get(key, span)


def _behind_prefetches(rig: Rig, staging: Staging, layer: str) -> Row:
    """It asks for the last of them."""
    repository = Repository(_DistantBucket(rig.folder / "distant"))
    repository.bucket.prepare()
    publish_layer(layer, staging, repository, threading.Event())
    published, behind, alone = repository.layer(layer), Series(), Series()
    guesses = range(0, 2 * _PREFETCHES, 2)
    for _ in range(4 * rig.options.rounds):
        for series, queued in ((alone, range(0)), (behind, guesses)):
            with closing(Fetcher(repository, None, 1)) as fetcher:
                fetcher.prefetch(published, queued)
                with series.lap():
                    _read(fetcher, published, guesses[-1])
    name = f"A read from S3 behind {_PREFETCHES} queued prefetches"
    return Row(name=name, ours=behind.samples, baseline=alone.samples, against="alone", at_most=2)


def _read(fetcher: Fetcher, layer: StoredLayer, chunk: int) -> None:
    try:
        fetcher.content(layer, chunk, chunk)
    except NotYet as missing:
        missing.fetch.result(60)
