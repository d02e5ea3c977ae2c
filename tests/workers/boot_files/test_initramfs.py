import subprocess

import pytest

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.initramfs import GUEST_MODULES, ensure_initramfs, pack_initramfs
from aenv_workers.boot_files.kernel import Kernel

FILES = {"/init": b"odd", "/a/b/empty": b"", "a/large": bytes(range(256)) * 99}


def cpio(archive, *arguments):
    command = ["cpio", "--extract", "--quiet", *arguments]
    return subprocess.run(command, input=archive, capture_output=True, check=True).stdout


@pytest.fixture
def kernel(tmp_path):
    """A kernel entry in which two of the guests' drivers are modules."""
    modular = {"virtio_blk", "virtio_mmio"}
    (tmp_path / "modules").mkdir()
    for name in modular:
        (tmp_path / f"modules/{name}.ko").write_text(name)
    (tmp_path / "built-in").write_text("\n".join(set(GUEST_MODULES) - modular))
    return Kernel("6.12", tmp_path / "vmlinux")


def test_cpio_reads_back_every_file():
    for name, data in FILES.items():
        assert cpio(pack_initramfs(FILES), "--to-stdout", name.lstrip("/")) == data


def test_folders_come_first_and_there_is_a_console():
    rows = cpio(pack_initramfs(FILES), "--list", "--verbose").decode().splitlines()
    assert [(row.split()[-1], row.split()[0]) for row in rows] == [
        ("a", "drwxr-xr-x"),
        ("a/b", "drwxr-xr-x"),
        ("dev", "drwxr-xr-x"),
        ("dev/console", "crw-------"),
        ("a/b/empty", "-rwxr-xr-x"),
        ("a/large", "-rwxr-xr-x"),
        ("init", "-rwxr-xr-x"),
    ]
    assert rows[3].split()[4:6] == ["5,", "1"]


def test_it_fills_its_last_page_so_that_qemu_loads_it_below_the_acpi_tables():
    assert {len(pack_initramfs({"/init": bytes(size)})) % 4096 for size in (0, 3000, 5000)} == {0}


def test_the_order_of_the_files_does_not_matter():
    assert pack_initramfs(dict(reversed(FILES.items()))) == pack_initramfs(FILES)


def test_holds_envd_and_numbered_modules(tmp_path, kernel, monkeypatch):
    initramfs = ensure_initramfs(tmp_path / "cache", kernel, ["-static"])
    archive = initramfs.read_bytes()
    assert cpio(archive, "--to-stdout", "init") == initramfs.with_name("envd").read_bytes()
    assert cpio(archive, "--list", "modules/*").split() == [
        b"modules/00-virtio_mmio.ko",
        b"modules/01-virtio_blk.ko",
    ]

    monkeypatch.setenv("CC", "no-such-compiler")
    assert ensure_initramfs(tmp_path / "cache", kernel, ["-static"]) == initramfs
    with pytest.raises(SetupError, match="apt-get install gcc"):
        ensure_initramfs(tmp_path / "cache", Kernel("6.13", kernel.image), ["-static"])
