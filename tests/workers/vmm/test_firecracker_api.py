"""The driver's requests, as a socket receives them, against each release's API definition."""

import asyncio
import json
import re
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from aenv_broker.models import Platform, Resources
from aenv_broker.settings import CpuTemplateName, LimitSettings
from aenv_workers.vmm import probes
from aenv_workers.vmm.firecracker import driver
from aenv_workers.vmm.firecracker.cpu_template import CpuTemplate
from aenv_workers.vmm.firecracker.release import NEWEST_CHECKED, RECOMMENDED, Version
from aenv_workers.vmm.protocol import VmSpec
from tests.rigs.firecracker_api import BODY, faults, fields_of, read_table

FACTS = read_table()
ACCEPTED = sorted(
    {
        f"1.{minor}"
        for minor in range(NEWEST_CHECKED[1] + 1)
        for patch in range(10)
        if not Version(1, minor, patch).refusal(is_named=True)
    }
)
FILES = SimpleNamespace(kernel=Path("/kernel"), initramfs=Path("/initramfs"))
LARGEST = VmSpec(
    Resources(vcpu=32, memory_mb=1 << 20),
    balloon=True,
    disk=Path("/disk"),
    nic=True,
    network=Path("/network"),
    limits=LimitSettings(disk_mb_per_second=0.3, disk_iops=100),
)
SMALLEST = VmSpec(Resources(vcpu=1, memory_mb=128), balloon=False, disk=Path("/disk"))
NO_AES = {"register": "ecx", "bitmap": "0b" + "x" * 6 + "0" + "x" * 25}
CUSTOM = CpuTemplate(
    "digest",
    {"cpuid_modifiers": [{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [NO_AES]}]},
)


class Recorder:
    """In the place of a VMM's process. It agrees to every request, and keeps it."""

    name, pid = "vm", 0
    layout = SimpleNamespace(is_device=lambda _: False)

    def __init__(self, folder, release):
        self.folder, self.requests = folder, []
        self.root = folder / "firecracker/vm/root"
        self.replies = {
            "/version": {"firecracker_version": f"{release}.2"},
            "/balloon/statistics": {"actual_mib": 1},
        }

    def attempting(self, _):
        return nullcontext()

    async def launch(self, *_):
        pass

    async def answer(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        body = await reader.readexactly(int(re.search(r"Content-Length: (\d+)", head)[1]))
        method, path, _ = head.split(maxsplit=2)
        self.requests.append((method, path, json.loads(body) if body else None))
        (self.root / "saved-devices").touch()
        reply = json.dumps(self.replies.get(path, {}))
        writer.write(f"HTTP/1.1 200 \r\nContent-Length: {len(reply)}\r\n\r\n{reply}".encode())
        writer.close()


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Does all that a node does with a VM, and returns the recorder."""
    monkeypatch.setattr(driver, "map_on_load", lambda *arguments: arguments[-1]())

    async def scenario(release, spec, template, adopter):
        def firecracker(release):
            facts = {"accelerator": "kvm", "architecture": "", "cpu": ""}
            platform = Platform(vmm="firecracker", version=f"{release}.2", **facts)
            binaries = driver.Binaries(Path("firecracker"), Path("jailer"))
            return driver.Firecracker(binaries, platform, template)

        (process := Recorder(tmp_path, release)).root.mkdir(parents=True)
        monkeypatch.chdir(process.root)  # a socket's address is short
        async with await asyncio.start_unix_server(process.answer, "api.sock"):
            await firecracker(release).boot(process, spec, FILES)
            await (await firecracker(release).prepare(process, spec)).load(b"", None)
            vm = await firecracker(adopter or release).adopt(process, spec)
            await vm.pause()
            await vm.capture(None)
            await vm.resume()
            await vm.set_balloon(1 << 20)
            assert await vm.balloon_size() == 1 << 20
        return process

    def run(release, spec=LARGEST, template=None, adopter=None):
        return asyncio.run(asyncio.wait_for(scenario(release, spec, template, adopter), 60))

    return run


def faults_of(release, requests):
    found = []
    for method, path, body in requests:
        if not (fields := fields_of(FACTS[release], method, path)):
            found.append(f"{method} {path} is unknown")
        elif body or BODY in fields:
            found += [f"{method} {path}: {fault}" for fault in faults(fields, body)]
    return found


def test_the_recommended_release_is_one_that_is_checked():
    assert f"{RECOMMENDED.major}.{RECOMMENDED.minor}" in ACCEPTED
    assert sorted(FACTS) == ACCEPTED


@pytest.mark.parametrize("release", ACCEPTED)
@pytest.mark.parametrize("spec", [SMALLEST, LARGEST], ids=["smallest", "largest"])
def test_every_request_and_what_is_read_of_its_reply_is_in_the_definition(drive, release, spec):
    recorder = drive(release, spec)
    assert faults_of(release, recorder.requests) == []
    for path, reply in recorder.replies.items():
        fields = fields_of(FACTS[release], "GET", path)
        assert all(fields[f"reply.{name}"].required for name in reply)


def test_no_path_in_the_driver_goes_unchecked(drive):
    written = set(re.findall(r'"(/[a-z][\w/-]+)"', Path(driver.__file__).read_text()))
    assert {path for _, path, _ in drive("1.17", template=CUSTOM).requests} == written


@pytest.mark.parametrize("release", ACCEPTED)
def test_cpu_templates_are_in_the_definition(drive, release, monkeypatch):
    def note(command):
        configuration = json.loads(command[-1].read_text())
        for name in ("boot-source", "machine-config"):
            requests.append(("PUT", f"/{name}", configuration[name]))

    requests = drive(release, template=CUSTOM).requests
    monkeypatch.setattr(probes, "_boot", note)
    for name in CpuTemplateName.__args__:
        probes.boot_firecracker(Path("firecracker"), FILES, CpuTemplate(name))
        puts = driver.configuration(SMALLEST, Version.parse(f"{release}.2"), CpuTemplate(name))
        assert puts["/machine-config"]["cpu_template"] == requests[-1][2]["cpu_template"] == name
    # These definitions call each list of modifiers an object, though their programs want lists.
    wrong = ["PUT /cpu-config: body.cpuid_modifiers is no object"]
    assert faults_of(release, requests) == (wrong if release in ("1.12", "1.13") else [])


def test_a_vm_that_was_started_before_an_upgrade_is_spoken_to_in_its_own_api(drive):
    assert faults_of("1.15", drive("1.15", adopter="1.17").requests) == []


def test_the_check_finds_what_a_release_would_refuse(drive):
    wrong = [
        ("POST", "/vm", None),
        ("PATCH", "/vm", {"state": "Frozen"}),
        ("PUT", "/machine-config", {"vcpu_count": 33, "smt": 0}),
    ]
    assert faults_of("1.16", [*drive("1.17").requests, *wrong]) == [
        "PUT /snapshot/create: body.sync_snapshot_files is unknown",
        "POST /vm is unknown",
        "PATCH /vm: body.state is not one of Paused Resumed",
        "PUT /machine-config: body.vcpu_count is out of range",
        "PUT /machine-config: body.smt is no boolean",
        "PUT /machine-config: body.mem_size_mib is missing",
    ]
