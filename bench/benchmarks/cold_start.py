"""A cold start from S3 beside pulling the whole image: `python -m benchmarks.cold_start`."""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from aenv_workers.store.buckets import Bucket
from aenv_workers.store.packs import CHUNK_BYTES, PACK_BYTES
from tests.rigs.cluster import running_cluster
from tests.rigs.oci import busybox_image, file, layer
from tests.rigs.registry import running_registry
from tests.rigs.s3 import metering, running_s3
from tests.rigs.targets import prepare_cache
from tests.rigs.waiting import eventually

MIB = 1 << 20
_LAYER_MIB, _FILE_MIB = 256, 4
_TOOL_SECONDS = 1800


def timed(work: Callable[[], object]) -> float:
    os.sync()  # so that no step pays for the one before
    started = time.monotonic()
    work()
    return time.monotonic() - started


def random_image(size_mb: int) -> Any:
    def random_layer(number: int) -> Any:
        names = (f"data/{number}-{n}" for n in range(_LAYER_MIB // _FILE_MIB))
        return layer(*(file(name, os.urandom(_FILE_MIB * MIB)) for name in names), compression="")

    return busybox_image(*map(random_layer, range(size_mb // _LAYER_MIB)))


def pull_whole(reference: str, folder: Path) -> None:
    """What a container host does before it can start anything."""
    run = partial(subprocess.run, check=True, capture_output=True, timeout=_TOOL_SECONDS)
    as_it_is = "--src-tls-verify=false", "--dest-oci-accept-uncompressed-layers"
    run(["skopeo", "copy", *as_it_is, f"docker://{reference}", f"oci:{folder}/layout:image"])
    rootless = ["--rootless"] if os.geteuid() else []
    run(["umoci", "unpack", *rootless, "--image", f"{folder}/layout:image", f"{folder}/bundle"])


def first_command(fleet: Any, reference: str, node: str) -> None:
    box = fleet.create(reference, node=node).get()
    if (result := box.exec(["md5sum", "/data/0-0"]).get()).exit_code:
        raise RuntimeError(f"the command failed: {result}")


def compare_object_sizes(bucket: Bucket) -> None:
    content = os.urandom(_LAYER_MIB * MIB)

    def transfer(act: Callable[[str, bytes], object], size: int) -> None:
        with ThreadPoolExecutor(4) as threads:
            starts = range(0, len(content), size)
            list(threads.map(lambda at: act(f"sizes/{size}-{at}", content[at : at + size]), starts))

    print("\n| Objects of | Upload, MiB/s | Download, MiB/s |\n|---|--:|--:|")
    for title, size in (("one chunk", CHUNK_BYTES), ("one pack", PACK_BYTES)):
        acts = bucket.put, lambda key, _: bucket.get(key)
        up, down = (_LAYER_MIB / timed(partial(transfer, act, size)) for act in acts)
        print(f"| {title} | {up:.0f} | {down:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-mb", type=int, default=2048, help="a multiple of 256")
    size_mb = parser.parse_args().size_mb
    prepare_cache()
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        s3 = undo.enter_context(running_s3(folder / "s3"))
        registry = undo.enter_context(running_registry(folder / "registry"))
        cluster = undo.enter_context(running_cluster(folder, s3))
        reference = registry.push("random:1", random_image(size_mb))

        whole = timed(partial(pull_whole, reference, folder))

        def row(title: str, seconds: float, fetched_mb: float) -> None:
            share = f"{fetched_mb:.1f} | {fetched_mb / size_mb:.1%}"
            print(f"| {title} | {seconds:.2f} | {seconds / whole:.3f} | {share} |", flush=True)

        print("| | Seconds | Ratio | MiB fetched | Of the image |\n|---|--:|--:|--:|--:|")
        row("Pull and unpack it whole", whole, size_mb)
        converter = cluster.add_node()
        row(
            "Convert and upload it, once",
            timed(lambda: cluster.fleet.pull(reference).get()),
            size_mb,
        )
        converter.destroy()
        for title in ("First start in the fleet: a boot", "First start on any other node"):
            with metering(s3) as meter:
                node = cluster.add_node(endpoint=meter.endpoint)
                seconds = timed(partial(first_command, cluster.fleet, reference, node.id))
                row(title, seconds, meter.downloaded / MIB)
                cluster.settle(node)
                eventually(lambda: len(list(cluster.bucket.list("working-sets"))) == 2)
                node.destroy()
        compare_object_sizes(cluster.bucket)


if __name__ == "__main__":
    main()
