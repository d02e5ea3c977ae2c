"""A manifest for tests that have no guest to capture."""

import platform
from datetime import UTC, datetime

from aenv_broker.models import Platform, Resources, new_id
from aenv_workers.store.formats import CommandDefaults, Manifest
from aenv_workers.store.repository import TAKEN

EMULATED = Platform(
    vmm="qemu", version="", accelerator="tcg", architecture=platform.machine(), cpu=""
)


def manifest_of(*disk):
    """Of a small machine that has those layers as its disk, and no memory."""
    return Manifest(
        id=new_id(TAKEN),
        created_at=datetime.now(UTC),
        platform=EMULATED,
        resources=Resources(memory_mb=128),
        balloon=False,
        defaults=CommandDefaults(shell=(), env={}, user="root"),
        disk_bytes=128 << 20,
        disk=disk,
        memory=(),
        device_state=b"",
        added_bytes=0,
    )
