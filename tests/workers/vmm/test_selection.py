"""Which driver a host gets. Its CPU flags, its /dev/kvm and its VMMs are stand-ins."""

import errno
import os
import platform
import sys
import tempfile
from types import SimpleNamespace

import pytest

from aenv_broker.errors import ConfigError, SetupError
from aenv_broker.settings import GuestSettings, NodeSettings
from aenv_workers.boot_files import BootFiles, ensure_boot_files
from aenv_workers.system import procfs
from aenv_workers.system.build_cache import entry_name
from aenv_workers.vmm import probes
from aenv_workers.vmm.selection import Selector

QEMU = f"qemu-system-{platform.machine()}"
VERSIONS = {
    QEMU: "QEMU emulator version 7.2.0",
    "firecracker": "Firecracker v{}",
    "jailer": "Jailer v{}",
}
BOOTS = "echo envd runs only as init"
HANGS = "exec /bin/sleep 60"

on_every_path = pytest.mark.parametrize(
    ("wanted", "vmm"), [("auto", "firecracker"), ("auto", QEMU), ("qemu", QEMU)]
)


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.flags = "fpu vmx"
        self.kvm = folder / "kvm"
        self.kvm.touch()
        self.boot_files = lambda: BootFiles(folder / "kernel", folder / "initramfs")
        self.install(QEMU, BOOTS)

    def install(self, vmm, boot, release="1.17.0", where="."):
        (self.folder / where).mkdir(exist_ok=True)
        for name in (vmm, "jailer"):
            program = self.folder / where / name
            version = f'[ "$1" = --version ] && echo {VERSIONS[name].format(release)} && exit'
            snapshots = '[ "$1" = --snapshot-version ] && echo v12.0.0 && exit'
            program.write_text(f"#!/bin/sh\n{version}\n{snapshots}\n{boot}\n")
            program.chmod(0o755)

    def choose(self, wanted="auto", **options):
        self.choice = Selector(self.folder, self.folder, self.boot_files, **options).choose(wanted)
        return self.choice.vmm.platform.vmm, self.choice.vmm.platform.accelerator


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/python"))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(procfs, "read_cpu_field", lambda _: host.flags)
    monkeypatch.setattr(probes, "_KVM", host.kvm)
    return host


@on_every_path
def test_kvm_is_used_where_a_guest_boots_even_at_the_second_try(host, wanted, vmm):
    tried = host.folder / "tried"
    host.install(vmm, f"[ -e {tried} ] || {{ : > {tried}; exit 1; }}; {BOOTS}")
    assert host.choose(wanted) == (vmm.partition("-")[0], "kvm")


@on_every_path
def test_a_kernel_that_cannot_be_downloaded_is_an_error_and_is_not_remembered(host, wanted, vmm):
    host.install(vmm, BOOTS)
    working = host.boot_files
    host.boot_files = lambda: ensure_boot_files(host.folder / "cache", GuestSettings())
    with pytest.raises(SetupError, match="apt"):  # which is not on the PATH
        host.choose(wanted)
    host.boot_files = working
    assert host.choose(wanted) == (vmm.partition("-")[0], "kvm")


@on_every_path
@pytest.mark.parametrize(
    ("boot", "cause"),
    [
        (HANGS, "did not finish"),
        ("echo failed to initialize kvm: Cannot allocate memory >&2; exit 1", "allocate memory"),
        ("kill -KILL $$", "status -9"),
        ("echo Initramfs unpacking failed", "unpacking failed"),
    ],
    ids=["a busy host", "no memory", "killed", "a damaged initramfs"],
)
def test_a_probe_that_fails_is_an_error(host, monkeypatch, wanted, vmm, boot, cause):
    if boot == HANGS:
        monkeypatch.setattr(probes, "_BOOT_SECONDS", 0.2)
    host.install(vmm, boot)
    with pytest.raises(SetupError, match=cause):
        host.choose(wanted)


@on_every_path
def test_a_full_disk_is_an_error(host, monkeypatch, wanted, vmm):
    def fill_the_disk():
        monkeypatch.setattr(tempfile, "TemporaryFile", refusing(errno.ENOSPC))
        return working()

    host.install(vmm, BOOTS)
    working, host.boot_files = host.boot_files, fill_the_disk
    with pytest.raises(SetupError, match="No space left"):
        host.choose(wanted)


@on_every_path
def test_a_bug_is_not_a_verdict(host, wanted, vmm):
    host.install(vmm, BOOTS)
    host.boot_files = lambda: {}["kernel"]
    with pytest.raises(KeyError):
        host.choose(wanted)


@pytest.mark.parametrize(
    ("number", "cause"), [(errno.EACCES, "group"), (errno.EMFILE, "open files")]
)
def test_a_kvm_that_will_not_open_is_an_error_unless_emulation_is_asked_for(
    host, monkeypatch, number, cause
):
    monkeypatch.setattr(probes, "_KVM", SimpleNamespace(open=refusing(number)))
    with pytest.raises(SetupError, match=cause):
        host.choose()
    assert host.choose(emulate=True) == ("qemu", "tcg")
    with pytest.raises(SetupError, match="cannot emulate"):
        host.choose("firecracker", emulate=True)


@pytest.mark.parametrize("wanted", ["auto", "qemu"])
def test_a_host_without_kvm_emulates_and_says_why(host, wanted):
    host.boot_files = pytest.fail
    host.kvm.unlink()
    assert host.choose(wanted) == ("qemu", "tcg")
    assert "load the kvm module" in host.choice.reason
    if platform.machine() == "x86_64":
        host.kvm.touch()
        host.flags = "fpu"
        assert host.choose(wanted) == ("qemu", "tcg")
        assert "neither VT-x nor AMD-V" in host.choice.reason


def test_a_kvm_that_says_that_it_cannot_run_the_kernel_is_none(host):
    registers = "; echo RAX=0 >&2" * 40
    host.install("firecracker", "echo Received KVM_EXIT_INTERNAL_ERROR signal; exit 1")
    host.install(QEMU, f"echo KVM internal error. Suberror: 1 >&2{registers}; exit 1")
    assert host.choose() == ("qemu", "tcg")
    assert "KVM internal error" in host.choice.reason


def test_a_flawed_release_is_used_only_when_it_is_named_and_its_flaw_is_told(host):
    host.install("firecracker", BOOTS, "1.12.1")
    assert host.choose() == ("qemu", "kvm")
    assert "packets" in host.choice.reason
    assert host.choose("firecracker") == ("firecracker", "kvm")
    assert "packets" in host.choice.caveat
    host.install("firecracker", BOOTS, "1.16.1")
    with pytest.raises(SetupError, match="vsock"):
        host.choose("firecracker")


def test_what_set_up_installed_is_found_off_the_path_and_displaces_nothing(host, monkeypatch):
    def release():
        assert host.choose() == ("firecracker", "kvm")
        return host.choice.vmm.platform.version

    host.install("firecracker", BOOTS, "1.17.0", "venv")
    assert (release(), host.choice.caveat) == ("1.17.0", None)
    host.install("firecracker", BOOTS, "1.16.1")
    assert release() == "1.17.0"
    monkeypatch.setenv("PATH", f"{host.folder}/venv:{host.folder}")
    host.install("firecracker", BOOTS, "1.15.1", entry_name("firecracker", 1, "1.15.1"))
    assert release() == "1.15.1"
    host.install("firecracker", BOOTS, "1.14.4")
    assert release() == "1.14.4"


def test_a_platform_has_the_snapshot_format_and_under_kvm_the_kernels_series(host, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-45-generic")
    host.install("firecracker", BOOTS)
    host.choose()
    ours = host.choice.vmm.platform
    assert (ours.snapshot_format, ours.host_kernel) == ("12.0.0", "6.8")
    host.kvm.unlink()
    host.choose()
    assert host.choice.vmm.platform.host_kernel == ""


def test_a_cpu_template_is_known_by_its_content_and_the_cpus_vendor(host):
    def name(setting):
        host.choose(cpu_template=NodeSettings(cpu_template=setting).cpu_template)
        return host.choice.vmm.platform.cpu_template

    host.install("firecracker", BOOTS)
    first, second = host.folder / "first.json", host.folder / "second.json"
    first.write_text('{"msr_modifiers": [], "kvm_capabilities": ["!56"]}')
    second.write_text('{"kvm_capabilities":["!56"],\n"msr_modifiers":[]}')
    assert name("T2CL").startswith("T2CL on ")
    assert (original := name(str(first))) == name(str(second))
    second.write_text('{"kvm_capabilities": ["171"]}')
    assert name(str(second)) != original
    host.flags += " of another vendor"  # as every field of its /proc/cpuinfo reads
    assert name(str(first)) != original


@pytest.mark.parametrize("wanted", ["auto", "firecracker"])
def test_a_cpu_template_that_cannot_be_used_stops_the_node(host, wanted):
    host.install("firecracker", "echo The current CPU model is not permitted >&2; exit 1")
    with pytest.raises(SetupError, match="not permitted"):
        host.choose(wanted, cpu_template="T2A")
    file = host.folder / "template.json"
    with pytest.raises(ConfigError, match="No such file"):
        host.choose(wanted, cpu_template=file)
    for content in ("{", "[]", "{}", "[" * 100_000, '{"a": "%s"}' % ("x" * 60_000)):
        file.write_text(content)
        with pytest.raises(ConfigError, match="cpu_template"):
            host.choose(wanted, cpu_template=file)
    host.choose("qemu", cpu_template="T2A")
    assert "no effect" in host.choice.caveat


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse
