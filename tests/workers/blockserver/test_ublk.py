"""What is special to ublk. Without it, tests/e2e/stack/test_ublk_disks.py runs these."""

import multiprocessing
import os
import platform
import signal
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from aenv_broker.errors import DiskFull, StorageError
from aenv_broker.models import Platform, Resources
from aenv_workers.blockserver.ublk import control, disks
from aenv_workers.store.extents import BLOCK
from aenv_workers.system.fusermount import unmount
from aenv_workers.vmm.protocol import VmSpec
from aenv_workers.vmm.qemu import command_line
from tests.rigs.block_server import SECONDS, block_server, opened, read_uncached, write_uncached
from tests.rigs.embedded import frozen
from tests.rigs.waiting import eventually

__test__ = disks.why_unavailable() is None

MIB = 1 << 20


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


@pytest.fixture
def serve(threads, tmp_path):  # the servers stop before the threads, which may be waiting for them
    with ExitStack() as running:
        yield lambda **ublk: running.enter_context(
            block_server(tmp_path / "node", export="ublk", ublk=ublk)
        )


def number_of(path):
    return int(path.name.removeprefix("ublkb"))


def attribute(path, name):
    return Path("/sys/block", path.name, name).read_text().split()


def in_flight(path):
    return sum(map(int, attribute(path, "inflight")))


def test_the_host_does_not_look_for_partitions_in_what_a_guest_wrote(serve):
    blocks, entry = serve(), struct.pack("<4xB3xII", 0x83, 8, 8)
    table = (bytes(446) + entry).ljust(510, b"\0") + b"\x55\xaa"
    path = blocks.disk("disk", MIB, blocks.layer(table.ljust(BLOCK)))
    assert not list(Path("/sys/block", path.name).glob("*/partition"))


def test_queue_depth_limits_the_requests_in_flight(serve, threads):
    blocks, content = serve(queue_depth=2), os.urandom(16 * BLOCK)
    path = blocks.disk("disk", MIB, blocks.distant_layer(content))
    assert attribute(path, "mq/0/nr_tags") == ["2"]
    offsets = range(0, len(content), 2 * BLOCK)
    reads = [threads.submit(read_uncached, path, BLOCK, offset) for offset in offsets]
    eventually(lambda: in_flight(path) == 2)
    blocks.bucket.gate.set()
    assert [read.result(SECONDS) for read in reads] == [content[at : at + BLOCK] for at in offsets]


def test_the_deepest_queue_works(serve):
    blocks = serve(queue_depth=4096)
    paths = [blocks.disk(f"disk-{number}", MIB) for number in range(2)]
    write_uncached(paths[0], b"d" * MIB, 0)
    assert [read_uncached(path, MIB, 0) for path in paths] == [b"d" * MIB, bytes(MIB)]


@pytest.mark.parametrize("direct_io", [True, False])
def test_direct_io_decides_how_the_top_is_opened(serve, direct_io):
    blocks = serve(direct_io=direct_io)
    write_uncached(blocks.disk("disk", MIB), bytes(BLOCK), 0)
    flags = [
        int(Path("/proc/self/fdinfo", fd.name).read_text().split()[3], 8)
        for fd in Path("/proc/self/fd").iterdir()
        if fd.resolve() == blocks.layout.tops / "disk"
    ]
    assert {bool(each & os.O_DIRECT) for each in flags} == {False, direct_io}


def test_qemu_shows_its_guest_the_same_device_over_either_export(serve, tmp_path):
    blocks, machine = serve(), platform.machine()
    binary, device = Path(f"qemu-system-{machine}"), blocks.disk("disk", MIB)
    emulated = Platform(vmm="qemu", version="", accelerator="tcg", architecture=machine, cpu="")
    (file := tmp_path / "file").write_bytes(bytes(MIB))

    def look(disk, **options):
        spec = VmSpec(Resources(vcpu=1, memory_mb=128), False, disk, **options)
        devices = command_line.device_arguments(spec, io_uring=command_line.has_io_uring(binary))
        for name, fd in command_line.SOCKETS.items():
            devices = [word.replace(f"fd={fd},", f"path={name},") for word in devices]
        command = [binary, *command_line.machine_arguments(emulated), *devices]
        script = 'qemu-io disk "write -P 113 512 512"\ninfo block\ninfo qtree\nquit\n'
        said = subprocess.check_output(
            [*command, "-S", "-monitor", "stdio"], input=script, text=True, cwd=tmp_path, timeout=90
        )
        return "writeback, direct" in said, said[said.index("bus: main-system-bus") :]

    _, devices = look(file)
    assert look(device) == (True, devices)
    assert read_uncached(device, 1024, 0) == bytes(512) + b"q" * 512
    assert look(device, direct_io=False) == (False, devices)


def test_many_devices_share_one_thread_and_keep_their_own_bytes(serve, threads):
    blocks, holders = serve(), [f"disk-{number}" for number in range(24)]

    def use(holder):
        path = blocks.disk(holder, MIB)
        write_uncached(path, holder.encode().ljust(BLOCK), 0)
        return path

    paths = list(threads.map(use, holders))
    assert [read_uncached(path, BLOCK, 0).decode().strip() for path in paths] == holders
    assert [thread.name for thread in threading.enumerate()].count("ublk") == 1
    list(threads.map(blocks.release, holders))
    assert set(map(number_of, paths)).isdisjoint(control.numbers())
    assert not list(blocks.layout.devices.iterdir())


def test_the_dirty_pages_of_a_removed_disk_are_dropped(serve):
    blocks = serve()
    with opened(path := blocks.disk("disk", MIB)) as disk:
        disk.write(b"d" * MIB)
    assert attribute(path, "stat")[4] == "0", "closing it waited for writes"
    # Any write that reached the disk from here on would leave a top in this folder.
    before = blocks.layout.tops.stat().st_mtime_ns
    blocks.release("disk")
    assert blocks.layout.tops.stat().st_mtime_ns == before


def test_a_write_that_is_lost_ends_the_disk_and_fails_every_seal(serve):
    blocks = serve()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "-", blocks.layout.tops], check=True)
    try:
        with opened(path := blocks.disk("disk", MIB)) as disk:
            assert disk.write(b"d" * MIB) == MIB
        for _ in range(2):  # the kernel reports it only once
            with pytest.raises(DiskFull):
                blocks.seal("disk")
        assert blocks.faults()["disk"].code == DiskFull.code
        with pytest.raises(OSError, match="Input/output"):
            read_uncached(path, BLOCK, MIB - BLOCK)
    finally:
        subprocess.run(["umount", "--lazy", blocks.layout.tops], check=True)


def test_when_devices_run_out_and_one_is_used_again(serve, monkeypatch):
    free = next(number for number in disks._NUMBERS if number not in control.numbers())
    monkeypatch.setattr(disks, "_NUMBERS", range(free, free + 1))
    blocks = serve()
    old = blocks.disk("old", BLOCK, blocks.layer(b"o" * BLOCK))
    with pytest.raises(StorageError, match="run out"):
        blocks.disk("extra", BLOCK)
    assert old.read_bytes() == b"o" * BLOCK
    blocks.release("old")
    assert blocks.disk("new", BLOCK, blocks.layer(b"n" * BLOCK)) == old
    assert old.read_bytes() == b"n" * BLOCK


def test_a_creation_that_hangs_times_out_backs_off_and_leaves_nothing(serve, monkeypatch):
    blocks = serve()
    blocks.disk("first", MIB)
    before = set(control.numbers())
    with frozen(blocks.custodian), monkeypatch.context() as patch:
        patch.setattr(disks, "_ADD_SECONDS", 0.2)
        patch.setattr(disks, "_BACK_OFF_SECONDS", 2)
        with pytest.raises(StorageError, match="device: timed out"):
            blocks.disk("late", MIB)
        with pytest.raises(StorageError, match="a recent attempt"):
            blocks.disk("refused", MIB)

    def attempt():
        with suppress(StorageError):
            return blocks.disk("next", MIB)

    path = eventually(attempt)
    assert path.read_bytes() == bytes(MIB)
    eventually(lambda: set(control.numbers()) - before == {number_of(path)})


def test_disks_outlive_their_custodian(serve):
    blocks = serve()
    with opened(path := blocks.disk("disk", BLOCK)) as disk:
        disk.write(b"d" * BLOCK)
        os.kill(blocks.custodian, signal.SIGKILL)
        assert blocks.disk("child", BLOCK, *blocks.seal("disk")).read_bytes() == b"d" * BLOCK
    blocks.release("disk")
    assert number_of(path) not in control.numbers()


def _serve_until_killed(folder, line):
    with block_server(folder, export="ublk") as blocks:
        path = blocks.disk("disk", 64 * MIB, blocks.distant_layer(os.urandom(BLOCK)))
        line.send((path, blocks.custodian))
        line.recv()
        blocks.seal("disk")
        line.recv()


@pytest.mark.parametrize("custodian_too", [False, True])
def test_a_server_killed_in_a_flush_dies_and_only_its_devices_go(serve, tmp_path, custodian_too):
    line, theirs = multiprocessing.Pipe()
    folder, context = tmp_path / "victim", multiprocessing.get_context("fork")
    server = context.Process(target=_serve_until_killed, args=(folder, theirs))
    with ExitStack() as undo:
        server.start()
        undo.callback(unmount, folder / "exports")
        undo.callback(server.kill)
        assert line.poll(SECONDS)
        path, custodian = line.recv()
        neighbour = serve().disk("neighbour", MIB)

        reading = ["dd", f"if={path}", "count=1", "iflag=direct"]
        reader = subprocess.Popen(reading, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(lambda: in_flight(path))
        os.pwrite(undo.enter_context(opened(path)).fileno(), bytes(32 * MIB), MIB)
        line.send("seal")
        eventually(lambda: int(attribute(path, "stat")[4]), interval=0.001)  # writes have begun
        if custodian_too:
            os.kill(server.pid, signal.SIGSTOP)  # or it would start another
            os.kill(custodian, signal.SIGKILL)
        server.kill()
        eventually(lambda: server.exitcode == -signal.SIGKILL)
        assert reader.wait(SECONDS)

        if custodian_too:
            assert number_of(path) in control.numbers()
            disks.sweep(folder / "devices")
        eventually(lambda: number_of(path) not in control.numbers())
    assert not list((folder / "devices").iterdir())
    assert neighbour.read_bytes() == bytes(MIB)
