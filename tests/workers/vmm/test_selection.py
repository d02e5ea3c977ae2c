"""Which driver a host gets. Its CPU flags, its /dev/kvm and its VMMs are stand-ins."""

import errno
import os
import platform
import tempfile
from types import SimpleNamespace

import pytest

from aenv_broker.errors import SetupError
from aenv_broker.settings import GuestSettings
from aenv_workers.boot_files import BootFiles, ensure_boot_files
from aenv_workers.system import procfs
from aenv_workers.vmm import probes
from aenv_workers.vmm.selection import Selector

QEMU = f"qemu-system-{platform.machine()}"
VERSIONS = {
    QEMU: "QEMU emulator version 7.2.0",
    "firecracker": "Firecracker v1.15.1",
    "jailer": "Jailer v1.15.1",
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

    def install(self, vmm, boot):
        for name in (vmm, "jailer"):
            program = self.folder / name
            version = f'[ "$1" = --version ] && echo {VERSIONS[name]} && exit'
            program.write_text(f"#!/bin/sh\n{version}\n{boot}\n")
            program.chmod(0o755)

    def choose(self, wanted="auto", **options):
        self.choice = Selector(self.folder, self.folder, self.boot_files, **options).choose(wanted)
        return self.choice.vmm.platform.vmm, self.choice.vmm.platform.accelerator


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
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


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse
