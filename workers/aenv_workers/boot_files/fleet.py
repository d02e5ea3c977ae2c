"""A node gets its guest files from the repository. The first node to need a set makes it."""

import asyncio
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import RepositoryUnavailable, SetupError
from aenv_broker.locks import FleetLocks
from aenv_broker.settings import Settings
from aenv_workers.boot_files import BootFiles, ensure_boot_files, sets
from aenv_workers.store.formats import FileSet, Filesystem
from aenv_workers.store.repository import Repository, open_repository
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system import native
from aenv_workers.system.background import Background, SharedWork
from aenv_workers.system.build_cache import build_once
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.tools import MissingTool, ToolFailed

_ELSEWHERE = (
    "This host need not make it once the fleet has it: start a sandbox from `base` on a node that "
    "can, or run `aenv guest import` on a file that `aenv guest export` wrote"
)


@dataclass(frozen=True)
class Software:
    """What every guest runs, whatever its image."""

    files: BootFiles
    system_drive: Filesystem
    identity: tuple[str, ...]


class GuestFiles:
    """A worker's. What it has found, it keeps for as long as it runs."""

    def __init__(
        self,
        configuration: NodeConfiguration,
        store: SnapshotStore,
        locks: FleetLocks,
        background: Background,
    ) -> None:
        self._cache, self._settings = configuration.cache, configuration.settings.guest
        self._store, self._locks = store, locks
        self._pins = store.pin()
        self._software: Software | None = None
        self._finding: SharedWork[Software] = SharedWork(background)

    async def software(self) -> Software:
        self._software = self._software or await self._finding.join("", self._find_software)
        return self._software

    async def base(self) -> Filesystem:
        return await self._disk(await self._once(sets.base_recipe()), sets.BASE)

    async def _find_software(self) -> Software:
        await self._once(sets.native_recipe())  # for the nodes that have no compiler
        files = await self._once(sets.boot_recipe())
        on_disk = await asyncio.to_thread(_on_disk, self._cache, files, self._store.repository)
        return Software(on_disk, await self._disk(files, sets.SYSTEM), files.layers)

    async def _once(self, recipe: sets.Recipe) -> FileSet:
        find = partial(self._pins.load, partial(recipe.find, self._store.repository))
        if found := await find():
            return found
        async with self._locks.hold(recipe.key):
            return await find() or await self._make(recipe)

    async def _make(self, recipe: sets.Recipe) -> FileSet:
        try:
            paths = (await asyncio.to_thread(recipe.on_host, self._cache, self._settings)).values()
        except SetupError as error:
            raise _nowhere(recipe, error) from None
        made = await asyncio.to_thread(sets.describe, paths)
        self._pins.add(made.layers)
        for path in paths:
            upload = partial(sets.upload, path, made.files[path.name].layer, self._store.repository)
            await self._store.patiently(partial(asyncio.to_thread, upload))
        await self._store.publish(recipe.key, made)
        return made

    async def _disk(self, files: FileSet, name: str) -> Filesystem:
        """A copy in the cache is quicker to read than its chunks."""
        stored = files.files[name]
        if image := await asyncio.to_thread(sets.local_copy, self._cache, files, name):
            await self._store.staging.link(stored.layer, image)
        return Filesystem(layers=(stored.layer,), size=stored.size)


def boot_files_to_probe(cache: Path, settings: Settings) -> BootFiles:
    """For a node that has yet to join its fleet, and that any kernel will do for."""
    repository, recipe = open_repository(settings.storage), sets.boot_recipe()
    if fetched := next(cache.glob(f"{recipe.name}-*"), None):
        return BootFiles(fetched / sets.KERNEL, fetched / sets.INITRAMFS)
    outage = None
    try:
        if files := recipe.find(repository):
            return _on_disk(cache, files, repository)
    except RepositoryUnavailable as error:
        outage = SetupError(f"cannot fetch the guests' kernel: {error}")
    try:
        return ensure_boot_files(cache, settings.guest)
    except SetupError as error:
        raise outage or _nowhere(recipe, error) from None


def provide_native(cache: Path, settings: Settings) -> None:
    """A node needs it from its first moment. Compiling it is quick, and needs no repository."""
    try:
        native.ensure_native()
    except (MissingTool, ToolFailed) as error:  # as a compiler does that has no static C library
        repository, recipe = open_repository(settings.storage), sets.native_recipe()
        if imported := recipe.imported(cache):
            build_once(cache / recipe.name, partial(_copy_files, imported))
        elif files := recipe.find(repository):
            build_once(cache / recipe.name, partial(sets.download, files, repository))
        else:
            raise _nowhere(recipe, error) from None


def _copy_files(files: dict[str, Path], folder: Path) -> None:
    for file in files.values():
        shutil.copy(file, folder)


def _on_disk(cache: Path, files: FileSet, repository: Repository) -> BootFiles:
    kernel, initramfs = (sets.local_copy(cache, files, n) for n in (sets.KERNEL, sets.INITRAMFS))
    if kernel and initramfs:
        return BootFiles(kernel, initramfs)
    name = f"{sets.boot_recipe().name}-{sets.digest_of(files)}"
    folder = build_once(cache / name, partial(sets.download, files, repository))
    return BootFiles(folder / sets.KERNEL, folder / sets.INITRAMFS)


def _nowhere(recipe: sets.Recipe, obstacle: SetupError) -> SetupError:
    return SetupError(f"the repository has no {recipe.key}, and {obstacle}. {_ELSEWHERE}")
