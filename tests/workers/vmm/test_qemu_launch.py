"""QEMU under a launcher of its own, with no guest, on hosts that allow more or less."""

import asyncio
import os
import platform
import shutil
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from aenv_broker.home import cache_from_environment
from aenv_broker.models import Platform, Resources, new_id
from aenv_broker.settings import GuestSettings, Settings
from aenv_workers import doctor
from aenv_workers.blockserver.calls import MemoryMap
from aenv_workers.boot_files import ensure_boot_files
from aenv_workers.keeper.confinement import spawning
from aenv_workers.keeper.confinement.abilities import Abilities
from aenv_workers.keeper.launcher import Launcher
from aenv_workers.store.staging import Staging
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.sockets import serve_locally
from aenv_workers.vmm.process import VmmProcess, keeper_of
from aenv_workers.vmm.protocol import VmSpec
from aenv_workers.vmm.qemu.driver import Qemu

pytestmark = pytest.mark.usefixtures("root")


@asynccontextmanager
async def launching(folder):
    """Yields a function that starts a VM in place of the last, and returns its pid and state."""
    machine, layout = platform.machine(), NodeLayout(folder)
    emulated = Platform(vmm="qemu", version="", accelerator="tcg", architecture=machine, cpu="")
    qemu = Qemu(Path(shutil.which(f"qemu-system-{machine}")), emulated)
    files = ensure_boot_files(cache_from_environment(), GuestSettings())
    (staging := Staging(layout.staging)).prepare()
    (folder / "disk").touch()
    os.truncate(folder / "disk", 128 << 20)

    async def start(state=None, **options):
        await undo.aclose()
        process = VmmProcess(layout, keeper_of(layout), new_id("vm"))
        undo.push_async_callback(process.close)
        spec = VmSpec(Resources(memory_mb=128), True, folder / "disk", **options)
        if state:
            await (await qemu.prepare(process, spec)).load(state, MemoryMap())
            return process.pid, state
        vm = await qemu.boot(process, spec, files)
        await vm.pause()
        await asyncio.gather(vm.set_balloon(1 << 20), vm.balloon_size())
        return process.pid, (await vm.capture(staging)).device_state

    async with (
        serve_locally(Launcher(layout, []).service(), layout.launcher_socket(0)),
        AsyncExitStack() as undo,
    ):
        yield start


@pytest.fixture
def network():
    script = "ip tuntap add tap0 mode tap && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield Path(f"/proc/{holder.pid}/ns/net")


def test_a_nic_restores_plugged_in_or_not(tmp_path, network):
    async def scenario():
        async with launching(tmp_path) as start:
            for before, after in ((network, None), (None, network), (network, network)):
                _, state = await start(nic=True, network=before)
                pid, _ = await start(state, nic=True, network=after)
                theirs = Path(f"/proc/{pid}/ns/net")
                assert theirs.samefile(network) == bool(after)
                assert not theirs.samefile("/proc/self/ns/net")

    asyncio.run(scenario())


@pytest.mark.parametrize("user_namespaces", [False, True])
def test_it_runs_with_what_can_be_had_and_the_rest_is_named(tmp_path, monkeypatch, user_namespaces):
    abilities = Abilities(namespaces=user_namespaces, through_user_namespace=user_namespaces)
    for module in (doctor, spawning):
        monkeypatch.setattr(module, "host_abilities", lambda: abilities)
    monkeypatch.setattr(doctor, "usable_hierarchies", list)

    async def scenario():
        async with launching(tmp_path) as start:
            pid, _ = await start()
            assert Path(f"/proc/{pid}/root/etc/passwd").exists() != user_namespaces
            assert "NoNewPrivs:\t1" in Path(f"/proc/{pid}/status").read_text()

    asyncio.run(scenario())
    named = "\n".join(doctor.confinement_gaps(Settings(limits={"io_weight": 5})))
    assert ("no mount" in named) != user_namespaces
    for lack in ("no PID namespace", "node's uid", "cpu, memory, pids", "limits.io_weight"):
        assert lack in named
