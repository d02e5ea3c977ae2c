"""The sets of files that a fleet makes once, and how each is stored. Every call blocks.

A file is stored as a layer that is named for its content, or for its filesystem's UUID. So a disk
is read on demand like any other, and a host can tell whether it has a copy already.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from blake3 import blake3

from aenv_broker.errors import StorageError
from aenv_broker.settings import GuestSettings
from aenv_workers.boot_files import base, ensure_boot_files, initramfs, kernel, system_drive
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import FileSet, LayerMap, StoredFile
from aenv_workers.store.packs import CHUNK_BYTES, cut
from aenv_workers.store.repository import GUEST_FILES, Repository
from aenv_workers.store.staging import filesystem_layer
from aenv_workers.system import native
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.files import replace_file

KERNEL, INITRAMFS, SYSTEM, BASE = "vmlinux", "initramfs.cpio", "system.ext4", "rootfs.ext4"

_DISKS = {SYSTEM: "system", BASE: "base"}
"""How the name of each one's layer begins."""
_FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    name: str
    """It has the architecture, and changes when a release needs other files."""
    make: Callable[[Path, GuestSettings], Iterable[Path]]
    """In that cache."""

    @property
    def key(self) -> str:
        return f"{GUEST_FILES}/{self.name}"

    def find(self, repository: Repository) -> FileSet | None:
        return repository.get(FileSet, self.key)

    def on_host(self, cache: Path, settings: GuestSettings) -> dict[str, Path]:
        """For a repository that lacks it: what was imported here, else what this host makes."""
        return self.imported(cache) or {path.name: path for path in self.make(cache, settings)}

    def imported(self, cache: Path) -> dict[str, Path] | None:
        with suppress(OSError, StorageError):  # the cache may have been pruned
            note = self._import_note(cache)
            return _local_copies(cache, FileSet.decode(note.read_bytes(), str(note)))
        return None

    def keep_imported(self, cache: Path, files: FileSet, source: Repository) -> None:
        """Those of an earlier import stay where they are, as a node may be running on them."""
        if not _local_copies(cache, files):
            entry = cache / f"{self.name}-{digest_of(files)}-imported"
            build_once(entry, partial(download, files, source, with_disks=True))
        replace_file(note := self._import_note(cache), files.encode(), durable=True)
        note.chmod(0o644)

    def _import_note(self, cache: Path) -> Path:
        return cache / f"{self.name}.imported"


def _make_boot(cache: Path, settings: GuestSettings) -> Iterable[Path]:
    files = ensure_boot_files(cache, settings)
    linux = kernel.ensure_kernel(cache, settings.apt_sources)
    drive = system_drive.ensure_system_drive(cache, linux, settings.apt_sources)
    return files.kernel, files.initramfs, files.initramfs.with_name("envd"), drive


def boot_recipe() -> Recipe:
    """One set, as the initramfs and the system drive hold the kernel's modules."""
    inputs = kernel.FORMAT, initramfs.FORMAT, system_drive.FORMAT, initramfs.GUEST_MODULES
    digest = native.digest_of(native.source_folder("envd"), *inputs)
    return Recipe(entry_name("boot", _FORMAT, digest), _make_boot)


def base_recipe() -> Recipe:
    return Recipe(
        base.image_name(()), lambda cache, given: [base.ensure_base_image(cache, given.apt_sources)]
    )


def native_recipe() -> Recipe:
    return Recipe(native.entry(), lambda *_: native.ensure_native().iterdir())


def describe(files: Iterable[Path]) -> FileSet:
    return FileSet(files={file.name: _describe(file) for file in files})


def digest_of(files: FileSet) -> str:
    return blake3(repr(files.layers).encode()).hexdigest(8)


def upload(file: Path, layer: str, repository: Repository) -> None:
    if repository.has_layer(layer):
        return
    store = partial(repository.put_layer, layer)
    with file.open("rb") as opened:
        if file.name in _DISKS:
            data = Extents.of_sparse_file(opened.fileno())
            store(LayerMap(data=data.to_bytes(), zeros=b""), cut(opened.fileno(), data))
        else:
            content = memoryview((whole := opened.read()) + bytes(-len(whole) % BLOCK))
            data = Extents.of_blocks(np.arange(len(content) // BLOCK))
            chunks = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
            store(LayerMap(data=data.to_bytes(), zeros=b""), chunks)


def download(
    files: FileSet, repository: Repository, folder: Path, *, with_disks: bool = False
) -> None:
    for name, stored in files.files.items():
        if with_disks or name not in _DISKS:
            _write_sparse(file := folder / name, stored, repository)
            file.chmod(0o644 if name in _DISKS else 0o755)
            if _describe(file) != stored:
                raise StorageError(f"{stored.layer} is damaged: it is not the {name} that it was")


def local_copy(cache: Path, files: FileSet, name: str) -> Path | None:
    stored = files.files[name]
    alike = (file for file in cache.glob(f"*/{name}") if file.stat().st_size == stored.size)
    return next((file for file in alike if _describe(file) == stored), None)


def _local_copies(cache: Path, files: FileSet) -> dict[str, Path] | None:
    found = {name: path for name in files.files if (path := local_copy(cache, files, name))}
    return found if len(found) == len(files.files) else None


def _write_sparse(file: Path, stored: StoredFile, repository: Repository) -> None:
    data = Extents.from_bytes(repository.layer(stored.layer).data)
    chunks, pending = repository.contents(stored.layer), memoryview(b"")
    with file.open("wb") as opened:
        for offset, length in data.byte_ranges():
            opened.seek(offset)
            while length:
                pending = pending or memoryview(next(chunks))
                written = opened.write(pending[:length])
                pending, length = pending[written:], length - written
        opened.truncate(stored.size)


def _describe(file: Path) -> StoredFile:
    if kind := _DISKS.get(file.name):
        layer = filesystem_layer(kind, file)
    else:
        layer = f"file-{blake3(file.read_bytes()).hexdigest(16)}"
    return StoredFile(layer=layer, size=file.stat().st_size)
