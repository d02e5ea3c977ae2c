"""The initramfs that every guest boots: envd as /init, and the drivers that it loads."""

import os
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from blake3 import blake3

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.cache import build_once, entry_name
from aenv_workers.boot_files.kernel import Kernel
from aenv_workers.system.tools import find_tool, run_tool

GUEST_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_console",
    "virtio_balloon",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "ext4",
)

_FORMAT = 1
_COMPILER_FLAGS = ("-static", "-O2", "-s", "-std=gnu11", "-D_GNU_SOURCE")
_COMPILE_TIMEOUT = 300
_CONSOLE_DEVICE = (5, 1)


def ensure_initramfs(cache: Path, kernel: Kernel) -> Path:
    """Return the initramfs for this kernel and this envd. The compiled `envd` lies beside it."""
    source = _envd_source()
    entry = build_once(
        cache / entry_name("initramfs", _FORMAT, _digest_inputs(source, kernel)),
        lambda folder: _build(folder, source, kernel),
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
    return bytes(archive)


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


def _envd_source() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_checkout, in_wheel = package.parent / "envd", package / "envd"
    # In site-packages, a neighbour called envd would be somebody else's.
    is_checkout = package.parent.name == "workers"
    for folder in (in_checkout, in_wheel) if is_checkout else (in_wheel,):
        if any(folder.glob("*.c")):
            return folder
    raise SetupError(f"the source of envd is missing from {package}: reinstall aenv-fleet")


def _digest_inputs(source: Path, kernel: Kernel) -> str:
    """Leaves out the compiler, so that a host without one can use a cache built elsewhere."""
    files = [(path.name, path.read_bytes()) for path in sorted(source.glob("*.[ch]"))]
    inputs = (kernel.version, GUEST_MODULES, _COMPILER_FLAGS, files)
    return blake3(repr(inputs).encode()).hexdigest(8)


def _build(folder: Path, source: Path, kernel: Kernel) -> None:
    envd = folder / "envd"
    compiler, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    compiler = find_tool(compiler, package="gcc libc6-dev")
    run_tool(
        [compiler, *options, *_COMPILER_FLAGS, "-o", envd, *sorted(source.glob("*.c"))],
        purpose="compile envd",
        advice="It needs a C compiler and a static C library: `apt-get install gcc libc6-dev`.",
        timeout=_COMPILE_TIMEOUT,
    )
    files = {"/init": envd.read_bytes()}
    for position, module in enumerate(kernel.modules(GUEST_MODULES)):
        files[f"/modules/{position:02}-{module.name}"] = module.read_bytes()
    (folder / "initramfs.cpio").write_bytes(pack_initramfs(files))
