"""Times one driver's operations beside the bare VMM's, taking turns, and prints JSON."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.home import cache_from_environment
from aenv_broker.settings import load_settings
from aenv_client import Fleet, Resources, Sandbox
from aenv_workers.images.base import ensure_base_image
from aenv_workers.images.boot_files import ensure_boot_files
from aenv_workers.templates.settling import WARM_UP
from aenv_workers.vmm.firecracker.release import fetched_releases
from benchmarks.bare import BareFirecracker, BareQemu, BareVm, Guest

RESOURCES = Resources(vcpu=1, memory_mb=512)
FORKS = 16
_EXECS = 10
_ROUND_SECONDS = 1200


class Stopwatch:
    def __init__(self) -> None:
        self.samples: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, row: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.samples[row].append(time.perf_counter() - started)


async def answer(box: Sandbox) -> None:
    if (result := await box.exec(["true"])).exit_code:
        raise RuntimeError(f"true failed: {result}")


async def fleet_round(fleet: Fleet, timed: Stopwatch) -> None:
    with timed("create"):
        box = await fleet.create(vcpu=RESOURCES.vcpu, memory_mb=RESOURCES.memory_mb)
        await answer(box)
    for _ in range(_EXECS):
        with timed("exec"):
            await answer(box)
    with timed("snapshot"):
        snapshot = await box.snapshot()
    await snapshot.uploaded()  # so that the upload does not slow what is timed next
    with timed(f"fork {FORKS}"):
        children = await box.fork(FORKS)
        await asyncio.gather(*map(answer, children))
    await asyncio.gather(*(child.kill() for child in children))
    with timed("pause"):
        await box.pause()
    with timed("resume, still frozen"):
        await box.resume()
        await answer(box)
    await box.pause(durability="repository")
    with timed("resume, after release"):
        await box.resume()
        await answer(box)
    await box.kill()


async def bare_round(booted: BareVm, timed: Stopwatch) -> None:
    async def restored(snapshot: Path) -> BareVm:
        vm = type(booted)(booted.guest)
        await vm.restore(snapshot)
        await vm.run(["true"])
        return vm

    for _ in range(_EXECS):
        with timed("exec"):
            await booted.run(["true"])
    with timed("snapshot"):
        first = await booted.snapshot()
    for row in ("create", "resume, after release"):  # to a bare VMM both are a restore
        with timed(row):
            vm = await restored(first)
        await vm.close()
    shutil.rmtree(first)
    with timed(f"fork {FORKS}"):
        second = await booted.snapshot()
        children = await asyncio.gather(*(restored(second) for _ in range(FORKS)))
    await asyncio.gather(*(child.close() for child in children))
    shutil.rmtree(second)
    await booted.run(["true"])
    with timed("pause"):
        await booted.pause()
    with timed("resume, still frozen"):
        await booted.resume()
        await booted.run(["true"])


def make_bare_vm(fleet: Fleet, scratch: Path) -> BareVm:
    cache, settings = cache_from_environment(), load_settings().guest
    platform = fleet.nodes().get()[0].platform
    disk = scratch / "disk"
    image = ensure_base_image(cache, settings.apt_sources)
    subprocess.run(["cp", "--sparse=always", image, disk], check=True, timeout=600)
    name = (
        "firecracker" if platform.vmm == "firecracker" else f"qemu-system-{platform.architecture}"
    )
    program = Path(shutil.which(name) or fetched_releases(cache)[0] / name)
    guest = Guest(platform, program, ensure_boot_files(cache, settings), RESOURCES, disk, scratch)
    return BareFirecracker(guest) if platform.vmm == "firecracker" else BareQemu(guest)


async def measure(fleet: Fleet, booted: BareVm, rounds: int) -> dict[str, object]:
    try:
        await booted.boot()
        await booted.run(WARM_UP)
        ours, bare = Stopwatch(), Stopwatch()
        for number in range(rounds + 1):  # the first only boots the template and warms the caches
            async with asyncio.timeout(_ROUND_SECONDS):
                await fleet_round(fleet, ours if number else Stopwatch())
                await bare_round(booted, bare if number else Stopwatch())
    finally:
        await booted.close()
    return {"platform": str(booted.guest.platform), "aenv": ours.samples, "bare": bare.samples}


def main(vmm: str, rounds: str) -> None:
    os.environ["AENV_NODE_VMM"] = vmm
    with Fleet.local() as fleet, tempfile.TemporaryDirectory() as scratch:
        booted = make_bare_vm(fleet, Path(scratch))
        print(json.dumps(asyncio.run(measure(fleet, booted, int(rounds)))))


if __name__ == "__main__":
    main(*sys.argv[1:])
