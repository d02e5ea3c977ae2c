"""A stack of one node that has little of something, and a busybox image for it."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from aenv_client import Fleet
from tests.rigs.embedded import Embedded
from tests.rigs.oci import busybox_image, write_layout


@contextmanager
def node_with(folder, storage=None, home=None, **node):
    config = {
        "node": {"vmm": "qemu", **node},
        "storage": storage or {},
        "stack": {"flower_enabled": False, "gateway_enabled": False},
    }
    running = Embedded(home or folder / "home").running(**config)
    with running as stack, Fleet.connect(stack.redis_url) as fleet:
        image = fleet.pull(f"oci:{write_layout(folder / 'image', busybox_image())}").get()
        yield SimpleNamespace(stack=stack, fleet=fleet, image=image.name)


@contextmanager
def small_disk(folder, size_mb):
    (disk := folder / "disk").mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", folder / "disk.img", f"{size_mb}M"], check=True)
    subprocess.run(["mount", "-o", "loop", folder / "disk.img", disk], check=True)
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
        (folder / "disk.img").unlink()
