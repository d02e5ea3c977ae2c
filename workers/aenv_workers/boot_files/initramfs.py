"""The initramfs that every guest boots: envd as /init, and the drivers that it loads."""

import stat
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from aenv_workers.boot_files.kernel import Kernel
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.native import compile_c, digest_of, source_folder

GUEST_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_balloon",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "ext4",
)

FORMAT = 3
_PAGE = 4096
_CONSOLE_DEVICE = (5, 1)


def ensure_initramfs(cache: Path, kernel: Kernel, libc: Sequence[str]) -> Path:
    """Return the initramfs for this kernel and this envd. The compiled `envd` lies beside it."""
    source = source_folder("envd")
    entry = build_once(
        cache / entry_name("initramfs", FORMAT, digest_of(source, kernel.version, GUEST_MODULES)),
        lambda folder: _build(folder, source, kernel, libc),
    )
    return entry / "initramfs.cpio"


def pack_initramfs(files: Mapping[str, bytes]) -> bytes:
    """Pack executable files, by path, as a cpio archive. Equal files give equal bytes."""
    console = PurePosixPath("dev/console")  # the kernel opens it before anything can mount /dev
    contents = {PurePosixPath(name.lstrip("/")): data for name, data in files.items()}
    folders = {folder for path in (console, *contents) for folder in path.parents if folder.name}

    archive = bytearray()
    for folder in sorted(folders):
        _append(archive, str(folder), stat.S_IFDIR | 0o755)
    _append(archive, str(console), stat.S_IFCHR | 0o600, device=_CONSOLE_DEVICE)
    for path, data in sorted(contents.items()):
        _append(archive, str(path), stat.S_IFREG | 0o755, data)
    _append(archive, "TRAILER!!!", mode=0)
    # QEMU's microvm loads it at a page boundary, to end just below the top of the memory, where
    # SeaBIOS has put the ACPI tables. Only a whole number of pages leaves them a page.
    return bytes(archive + bytes(-len(archive) % _PAGE))


def _append(
    archive: bytearray, name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)
) -> None:
    """Add one member in the "newc" format, owned by root and dated 1970."""
    path = name.encode() + b"\0"
    inode, uid, gid, links, mtime, checksum = len(archive), 0, 0, 1, 0, 0
    fields = (inode, mode, uid, gid, links, mtime, len(data), 0, 0, *device, len(path), checksum)
    header = b"070701" + b"".join(b"%08X" % field for field in fields)
    for part in (header + path, data):
        archive += part + bytes(-len(part) % 4)


def _build(folder: Path, source: Path, kernel: Kernel, libc: Sequence[str]) -> None:
    envd = folder / "envd"
    compile_c(envd, source.glob("*.c"), *libc)
    files = {"/init": envd.read_bytes()}
    for position, module in enumerate(kernel.modules(GUEST_MODULES)):
        files[f"/modules/{position:02}-{module.name}"] = module.read_bytes()
    (folder / "initramfs.cpio").write_bytes(pack_initramfs(files))
