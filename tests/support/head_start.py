"""A repository in which `base` is already uploaded and booted, to copy into each new one.

Doing that again for every stack would take longer than most tests do.
"""

import os
import shutil
from pathlib import Path

from aenv_client import Fleet
from aenv_workers.images.cache import build_once
from tests.support.embedded import Embedded
from tests.support.waiting import eventually

FOLDER_VARIABLE = "HEAD_START_FOLDER"
"""Set for a run of the tests. A benchmark has none, and starts from nothing."""


def stored_objects():
    """By key, in an order in which none names a later one."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return {}
    repository = build_once(Path(folder), _boot_base)
    kinds = (repository / kind for kind in ("packs", "layers", "snapshots"))
    files = (file for kind in kinds for file in kind.rglob("*") if file.is_file())
    return {str(file.relative_to(repository)): file for file in files}


def give_to_home(home):
    for key, file in stored_objects().items():
        (copy := home / "repository" / key).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return home


def give_to_bucket(bucket):
    for key, file in stored_objects().items():
        bucket.put(key, file.read_bytes())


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
