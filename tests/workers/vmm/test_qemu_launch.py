"""QEMU under a launcher of its own, with no guest, on hosts that allow more or less."""

import asyncio
import os
import shutil
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from aenv_broker.egress import Egress
from aenv_broker.errors import SandboxFailed
from aenv_broker.home import cache_from_environment
from aenv_broker.models import Resources, new_id
from aenv_broker.settings import GuestSettings, Settings
from aenv_workers import doctor
from aenv_workers.blockserver.calls import MemoryMap
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.boot_files import ensure_boot_files
from aenv_workers.keeper.confinement import spawning
from aenv_workers.keeper.confinement.abilities import Abilities
from aenv_workers.keeper.launcher import Launcher
from aenv_workers.machine.berth import Berths, Kind
from aenv_workers.machine.delays import DelayMeter
from aenv_workers.machine.machine import Handover, Machine
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeConfiguration, NodeLayout
from aenv_workers.system.processes import Child, own_command
from aenv_workers.system.sockets import serve_locally
from aenv_workers.vmm.process import VmmProcess, keeper_of
from aenv_workers.vmm.protocol import VmSpec
from aenv_workers.vmm.qemu.driver import Qemu, QemuVm
from tests.rigs.manifests import EMULATED, manifest_of

pytestmark = pytest.mark.usefixtures("root")


def emulated_qemu():
    return Qemu(Path(shutil.which(f"qemu-system-{EMULATED.architecture}")), EMULATED)


@asynccontextmanager
async def launching(folder):
    """Yields a function that starts a VM in place of the last, and returns its pid and state."""
    qemu, layout = emulated_qemu(), NodeLayout(folder)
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


@asynccontextmanager
async def paused_machine(live):
    """With a block server of its own. Its kernel has only begun to boot."""
    unused = "redis://:test@redis.invalid/0"  # a node must name one, but these parts never call it
    settings = Settings(redis_url=unused, storage={"reserve_mb": 0})
    configuration, qemu, state = NodeConfiguration.of(settings), emulated_qemu(), manifest_of()
    layout, background = configuration.layout, Background()
    (staging := Staging(layout.staging)).prepare()
    blocks = BlockClient(layout, 0)
    store = SnapshotStore("node", configuration.share, staging, None, blocks, background, 0)
    berths = Berths(settings, layout, keeper_of(layout), qemu, blocks, networks=None)
    async with AsyncExitStack() as undo:
        environment = os.environ | {"AENV_SETTINGS": settings.model_dump_json()}
        undo.push_async_callback(Child(own_command("blocks"), env=environment).stop, 30)
        launcher = serve_locally(Launcher(layout, []).service(), layout.launcher_socket(0))
        await undo.enter_async_context(launcher)
        berth = await berths.make(Kind.of(state), Egress(default="closed"))
        parts = configuration, blocks, store, DelayMeter(blocks), live, background
        undo.push_async_callback((machine := Machine(*parts, berth, "owner", state)).close)
        await machine.boot(qemu, ensure_boot_files(configuration.cache, GuestSettings()))
        await machine.pause()
        yield machine


def test_a_capture_that_is_cancelled_half_way_fails_its_machine(tmp_path, monkeypatch):
    """The VMM has given up its changed pages by then, so the next capture would lack them."""
    capture, taken = QemuVm.capture, asyncio.Event()

    async def capture_and_stall(vm, staging):
        await capture(vm, staging)
        taken.set()
        await asyncio.Future()

    monkeypatch.setattr(QemuVm, "capture", capture_and_stall)
    monkeypatch.setenv("AENV_HOME", str(tmp_path))

    async def scenario():
        async with paused_machine(live := set()) as machine, asyncio.timeout(60):
            machine.when_lost((lost := asyncio.Future()).set_result)
            capturing = asyncio.create_task(machine.capture(new_id("snap")))
            await taken.wait()
            assert live == {machine}
            capturing.cancel()
            await asyncio.wait([capturing])
            assert (capturing.cancelled(), live) == (True, set())
            with pytest.raises(FileNotFoundError):  # so no later worker adopts it
                Handover.read(machine.process)
            with pytest.raises(SandboxFailed, match="cut short"):
                raise await lost
            await machine.process.exited

    asyncio.run(scenario())
