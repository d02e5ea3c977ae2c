"""Guest files as one file: a ZIP archive of a repository that holds nothing else."""

import asyncio
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_broker.errors import AenvError, InvalidRequest, SetupError, os_errors_as
from aenv_broker.home import Home
from aenv_broker.models import new_id
from aenv_broker.settings import Settings
from aenv_workers.boot_files import sets
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.formats import FileSet, Hold
from aenv_workers.store.publishing import Publisher
from aenv_workers.store.repository import GUEST_FILES, HOLDS, Repository, open_repository
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background

_MAX_BYTES = 4 << 30
_HOLD_SECONDS = 3 * 3600  # longer than an import may take


def export_files(file: Path, cache: Path, settings: Settings, *, afresh: bool) -> None:
    """The fleet's, and this host's in place of any that the fleet lacks."""
    if file.is_dir():
        raise InvalidRequest(f"{file} is a folder: name the file to write, such as guest.zip")
    source = open_repository(settings.storage)
    with (
        os_errors_as(SetupError, f"cannot write {file}"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch,
    ):
        (target := Repository(FolderBucket(folder := Path(scratch, "repository")))).bucket.prepare()
        for recipe in _recipes():
            if not afresh and (files := recipe.find(source)):
                _copy_layers(files, source, target)
            else:
                paths = recipe.on_host(Path(scratch, "cache") if afresh else cache, settings.guest)
                files = sets.describe(paths.values())
                for name, path in paths.items():
                    sets.upload(path, files.files[name].layer, target)
            target.put(recipe.key, files)
        Path(shutil.make_archive(str(folder), "zip", folder)).rename(file)


def import_files(file: Path, cache: Path, settings: Settings) -> str:
    """They replace the fleet's. Each node takes them up when it next starts.

    The cache gets them too, for private stacks. Returns a warning if it could not.
    """
    target = open_repository(settings.storage)
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(file, folder := Path(scratch, "repository"))
        source = Repository(FolderBucket(folder))
        keys = [listed.key for listed in source.bucket.list(GUEST_FILES)]
        found = {key: files for key in keys if (files := source.get(FileSet, key))}
        if not _are_for_this_release(list(found)):
            raise InvalidRequest(f"{file} has no guest files for this release of aenv")
        if not (target.bucket.is_remote or settings.storage.repository):
            # As a mere parent of the repository, it would be open to other users.
            Home.from_environment().path.mkdir(mode=0o700, parents=True, exist_ok=True)
        target.bucket.prepare()
        with _holding(found.values(), target):
            for files in found.values():
                _copy_layers(files, source, target)
            asyncio.run(_publish(found, Staging(Path(scratch, "staging")), target))
        try:
            for recipe in _recipes():
                if ours := found.get(recipe.key):  # unless they are for another architecture
                    recipe.keep_imported(cache, ours, source)
        except (SetupError, OSError) as error:
            return f"the repository has them, but `Fleet.local()` will not find them: {error}"
    return ""


@contextmanager
def _holding(file_sets: Iterable[FileSet], target: Repository) -> Iterator[None]:
    """No root names their layers yet, so a collection would take those for garbage."""
    key = f"{HOLDS}/{new_id('import')}"
    layers = frozenset(layer for files in file_sets for layer in files.layers)
    target.put(key, Hold(layers=layers, until=time.time() + _HOLD_SECONDS))
    try:
        yield
    finally:
        with suppress(AenvError, OSError):  # it lapses
            target.bucket.delete(key)


def _recipes() -> list[sets.Recipe]:
    return [sets.native_recipe(), sets.boot_recipe(), sets.base_recipe()]


def _are_for_this_release(keys: list[str]) -> bool:
    """On any architecture: a fleet can have several."""

    def release(key: str) -> list[str]:
        kind, version, _, *details = key.rpartition("/")[2].split("-")
        return [kind, version, *details]

    return sorted(map(release, keys)) == sorted(release(recipe.key) for recipe in _recipes())


def _unpack(file: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise InvalidRequest(f"{file} unpacks to more than {_MAX_BYTES >> 30} GiB")
            archive.extractall(folder)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidRequest(
            f"cannot read {file} as exported guest files ({error}): copy it or export it again"
        ) from None


def _copy_layers(files: FileSet, source: Repository, target: Repository) -> None:
    for layer in files.layers:
        if not target.has_layer(layer):
            target.put_layer(layer, source.layer(layer), map(memoryview, source.contents(layer)))


async def _publish(found: dict[str, FileSet], empty: Staging, target: Repository) -> None:
    """As a node would, since the fleet may be collecting its garbage."""
    publisher = Publisher(empty, target, Background())
    for key, files in found.items():
        await publisher.publish(key, files)
