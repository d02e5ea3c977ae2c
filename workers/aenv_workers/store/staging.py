"""The first tier: layers and manifests just captured, as plain files on the node.

Nothing here is hashed, compressed or synced, so that none of that is on a caller's path.
"""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_broker.errors import DiskFull
from aenv_broker.models import new_id
from aenv_workers.store.extents import NO_EXTENTS, Extents
from aenv_workers.store.formats import Manifest, StagedLayer
from aenv_workers.system import procfs
from aenv_workers.system.files import allocated_bytes, replace_file, sync_folder
from aenv_workers.system.locks import NamedLocks

_SYNCED = b"synced\n"
_EXT4_UUID = slice(1024 + 0x68, 1024 + 0x78)


def filesystem_layer(kind: str, image: Path) -> str:
    """The name for an ext4 image, from the filesystem's UUID."""
    with image.open("rb") as disk:
        return f"{kind}-{disk.read(_EXT4_UUID.stop)[_EXT4_UUID].hex()}"


class Staging:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stamp = folder / "boot_id"
        self.locks = NamedLocks(folder.with_suffix(".lock"))
        """By layer. Each worker that has a staged layer pinned shares its lock."""

    def prepare(self) -> None:
        """Create it, empty if the host has rebooted: unsynced files may then hold anything."""
        boot_id = procfs.boot_id().encode()
        if (stamp := self._stamp.read_bytes() if self._stamp.exists() else None) == boot_id:
            return
        if stamp != _SYNCED:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
        replace_file(self._stamp, boot_id, durable=True)
        sync_folder(self.folder)

    def sync(self) -> None:
        """Make it outlast a reboot. Nothing may be added until the next `prepare`."""
        for path in list(self.folder.iterdir()):
            with suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
        sync_folder(self.folder)
        replace_file(self._stamp, _SYNCED, durable=True)
        sync_folder(self.folder)

    def require_space(self, size: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if free < size:
            raise DiskFull(
                f"the node's disk is full: {self.folder} has {free >> 20} MiB free, and "
                f"{size >> 20} MiB are needed, counting storage.reserve_mb"
            )

    def add_layer(self, file: Path, data: Extents, zeros: Extents = NO_EXTENTS) -> str:
        """Make a sparse file a layer by moving it here. If this raises, the file stays put."""
        layer = new_id("layer")
        self._describe(layer, file, data, zeros)
        try:
            file.rename(self.data_file(layer))
        except OSError:
            self.remove_layer(layer)
            raise
        return layer

    def link_layer(self, layer: str, file: Path) -> None:
        """Make a layer of a sparse file that lives elsewhere."""
        with self.reading(layer) as staged:
            if staged and self.data_file(layer).is_symlink():
                return
        self.remove_layer(layer)
        self.data_file(layer).symlink_to(file)
        with file.open("rb") as opened:
            self._describe(layer, file, Extents.of_sparse_file(opened.fileno()), NO_EXTENTS)

    async def link(self, layer: str, file: Path) -> None:
        """As `link_layer`, which another worker may be doing too."""
        async with self.locks.alone(f"link {layer}"):
            await asyncio.to_thread(self.link_layer, layer, file)

    def holds_copy(self, layer: str) -> bool:
        """Whether any of it is here, other than as a link."""
        data = self.data_file(layer)
        return not data.is_symlink() and (data.exists() or self._map_file(layer).exists())

    def used_bytes(self) -> int:
        return sum(map(allocated_bytes, self.folder.iterdir()))

    def open_layer(self, layer: str) -> tuple[StagedLayer, int] | None:
        """Its map and its open data file, or None if it is not here."""
        try:
            described = StagedLayer.decode(self._map_file(layer).read_bytes(), layer)
            fd = os.open(self.data_file(layer), os.O_RDONLY | os.O_CLOEXEC)
        except FileNotFoundError:
            return None
        if os.fstat(fd).st_mtime_ns == described.modified_ns:
            return described, fd
        os.close(fd)
        return None

    @contextmanager
    def reading(self, layer: str) -> Iterator[tuple[StagedLayer, int] | None]:
        """As `open_layer`, but it closes the file."""
        staged = self.open_layer(layer)
        try:
            yield staged
        finally:
            if staged:
                os.close(staged[1])

    def data_size(self, layer: str) -> int:
        described = StagedLayer.decode(self._map_file(layer).read_bytes(), layer)
        return Extents.from_bytes(described.data).size

    def remove_layer(self, layer: str) -> None:
        self._map_file(layer).unlink(missing_ok=True)
        self.data_file(layer).unlink(missing_ok=True)

    def layers(self) -> set[str]:
        return {path.stem for kind in ("map", "data") for path in self.folder.glob(f"*.{kind}")}

    def add_manifest(self, manifest: Manifest) -> None:
        replace_file(self._manifest_file(manifest.id), manifest.encode())

    def remove_manifest(self, snapshot: str) -> None:
        self._manifest_file(snapshot).unlink(missing_ok=True)

    def manifests(self) -> Iterator[Manifest]:
        for path in self.folder.glob("*.manifest"):
            if manifest := self.manifest(path.stem):  # another worker may have uploaded it since
                yield manifest

    def manifest(self, snapshot: str) -> Manifest | None:
        try:
            return Manifest.decode(self._manifest_file(snapshot).read_bytes(), snapshot)
        except FileNotFoundError:
            return None

    def has_manifest(self, snapshot: str) -> bool:
        return self._manifest_file(snapshot).exists()

    def add_swapped(self, sandbox: str, state: Manifest) -> None:
        """Of one that still counts as running. It is never uploaded."""
        replace_file(self.folder / f"{sandbox}.swapped", state.encode())

    def remove_swapped(self, sandbox: str) -> None:
        (self.folder / f"{sandbox}.swapped").unlink(missing_ok=True)

    def swapped(self, is_wanted: Callable[[str], bool]) -> dict[str, Manifest]:
        """By sandbox."""
        paths = (path for path in self.folder.glob("*.swapped") if is_wanted(path.stem))
        return {path.stem: Manifest.decode(path.read_bytes(), path.name) for path in paths}

    def note_discard(self, snapshot: str) -> None:
        """That the repository's copy is yet to be deleted."""
        with suppress(OSError):  # on a full disk only this worker remembers
            (self.folder / f"{snapshot}.discard").touch()

    def forget_discard(self, snapshot: str) -> None:
        (self.folder / f"{snapshot}.discard").unlink(missing_ok=True)

    def discards(self) -> list[str]:
        return [path.stem for path in self.folder.glob("*.discard")]

    def _describe(self, layer: str, file: Path, data: Extents, zeros: Extents) -> None:
        described = StagedLayer(
            data=data.to_bytes(), zeros=zeros.to_bytes(), modified_ns=file.stat().st_mtime_ns
        )
        replace_file(self._map_file(layer), described.encode())

    def data_file(self, layer: str) -> Path:
        return self.folder / f"{layer}.data"

    def _map_file(self, layer: str) -> Path:
        return self.folder / f"{layer}.map"

    def _manifest_file(self, snapshot: str) -> Path:
        return self.folder / f"{snapshot}.manifest"
