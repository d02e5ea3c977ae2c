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
def small_disk(folder, size_mb, *, ext4=False):
    """A tmpfs can be filled to its last byte, but its files count as memory."""
    (disk := folder / "disk").mkdir()
    source = ["-t", "tmpfs", "-o", f"size={size_mb}M", "small"]
    if ext4:
        subprocess.run(["mkfs.ext4", "-q", "-m0", folder / "disk.img", f"{size_mb}M"], check=True)
        source = ["-o", "loop", folder / "disk.img"]
    subprocess.run(["mount", *source, disk], check=True)
    try:
        yield disk
    finally:
        subprocess.run(["umount", *["--lazy"] * ext4, disk], check=True)
