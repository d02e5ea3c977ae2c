"""A repository in which `base` is already uploaded and booted, to copy into each new home.

Doing that again for every stack would take longer than most tests do.
"""

import os
import shutil
from pathlib import Path

from aenv_client import Fleet
from aenv_workers.system.build_cache import build_once
from tests.rigs.embedded import Embedded
from tests.rigs.waiting import eventually

FOLDER_VARIABLE = "HEAD_START_FOLDER"
"""Set for a run of the tests. A benchmark has none, and starts from nothing."""


def give_to_home(home):
    if folder := os.environ.get(FOLDER_VARIABLE):
        repository = build_once(Path(folder), _boot_base)
        home.mkdir(0o700, parents=True, exist_ok=True)
        for kind in ("packs", "layers", "guest-files", "snapshots"):
            shutil.copytree(repository / kind, home / "repository" / kind)
    return home


def _boot_base(repository):
    stack = Embedded(repository.with_name("home"))
    config = {
        "node": {"vmm": "qemu", "default_resources": {"memory_mb": 256}},
        "storage": {"repository": str(repository)},
        "stack": {"flower_enabled": False},
    }
    with stack.running(**config), Fleet.connect(stack.redis_url) as fleet:
        fleet.create().get()
        eventually(lambda: any(repository.glob("snapshots/*")), 300)


def stack_with_gateway(folder):
    """A context manager. The stack has `api_url`, `api_key` and `redis_url`."""
    return Embedded(give_to_home(folder / "home")).running(
        gateway={"port": 0, "base_template": "base"},  # as the usual one takes minutes to make
        runner={},
        node={"vmm": "qemu", "default_resources": {"memory_mb": 256}},
        stack={"redis_port": 0, "flower_enabled": False},
    )
