"""The block server's files, as a VMM sees them through a real mount."""

import asyncio
import errno
import os
import subprocess
import sys
import threading

import pytest

from aenv_workers.storage import block_calls as calls
from aenv_workers.storage.block_server import BlockServer
from aenv_workers.storage.extents import BLOCK
from aenv_workers.storage.mounting import mount, unmount

SIZE = 4 * BLOCK


@pytest.fixture
def export(staging, repository, tmp_path):
    (point := tmp_path / "exports").mkdir()
    server = BlockServer(device := mount(point), staging, repository, tmp_path)
    serving = threading.Thread(target=server.folder.serve, daemon=True)
    serving.start()

    def export(kind, holder, *layers):
        request = calls.ExportRequest(holder=holder, layers=layers, size=SIZE)
        return point / asyncio.run(getattr(server, f"export_{kind}")(request)).name

    export.server = server
    yield export
    unmount(point)
    serving.join(10)
    os.close(device)


def test_sealing_swaps_the_top_beneath_an_open_file(export, add_layer):
    with export("disk", "parent", add_layer(b"a" * BLOCK)).open("r+b", 0) as disk:
        os.pwrite(disk.fileno(), b"before", 1)
        sealed = asyncio.run(export.server.seal(calls.Holder(holder="parent"))).layers
        os.pwrite(disk.fileno(), b"after!", 1)
        assert disk.read(8) == b"aafter!a"
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            os.pwrite(disk.fileno(), b"xx", SIZE - 1)
    child = export("disk", "child", *sealed).read_bytes()
    assert child == b"abefore".ljust(BLOCK, b"a").ljust(SIZE, b"\0")


def test_memory_is_one_file_that_no_sharer_can_change(export, add_layer):
    layer = add_layer(b"m" * SIZE)
    memory = export("memory", "first", layer)
    assert export("memory", "second", layer) == memory
    with memory.open("r+b", 0) as file:
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
            file.write(b"x")
        with pytest.raises(PermissionError):
            file.truncate(0)
    subprocess.run(["fallocate", "--punch-hole", "--length", str(SIZE), memory], check=True)
    # In another process, as a page fault here would hold the lock that the server's thread needs.
    scribble = (
        "import mmap; m = mmap.mmap(0, 0, mmap.MAP_PRIVATE); m[0] = 0; print(m[:].count(b'm'))"
    )
    with memory.open("rb") as file:
        assert (
            int(subprocess.check_output([sys.executable, "-c", scribble], stdin=file)) == SIZE - 1
        )
    assert memory.read_bytes() == b"m" * SIZE


def test_a_released_disk_is_gone_and_its_name_is_never_reused(export, add_layer):
    old = export("disk", "holder", add_layer(b"old".ljust(BLOCK)))
    assert old.read_bytes()[:3] == b"old"
    asyncio.run(export.server.release(calls.Holder(holder="holder")))
    new = export("disk", "holder", add_layer(b"new".ljust(BLOCK)))
    assert not old.exists()
    assert new.read_bytes()[:3] == b"new"
