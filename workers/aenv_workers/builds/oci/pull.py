"""Any OCI or Docker image, as a filesystem whose lower layers it shares with other images."""

import asyncio
import hashlib
import tarfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError, as_aenv_error
from aenv_tasks.recipes import Login
from aenv_workers.builds.oci.archive import Archive, open_archive
from aenv_workers.builds.oci.conversion import Converter, scratch_folder
from aenv_workers.builds.oci.manifests import Blob, Config, SourceLayer, parse
from aenv_workers.builds.oci.overlaybd import Adopter, disk_layers
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.oci.registry import open_registry
from aenv_workers.builds.workspace import DEFAULT_DISK_BYTES, Workspace
from aenv_workers.store.formats import Filesystem, Image

VOLUME = "/volume"

_GIB = 1 << 30
_CONVERTER_VERSION = 1
"""Raise it when the same layers should give a different filesystem."""


async def pull(
    workspace: Workspace, source: Reference | Archive, login: Login | None = None
) -> Image:
    """Fetches and converts only the layers that no node has converted on the same lower ones."""
    with naming(str(source)):
        workspace.say(f"Pulling {source}")
        async with scratch_folder(workspace) as folder, AsyncExitStack() as undo:
            spool, settings = folder / "spool", workspace.settings.images
            if isinstance(source, Archive):
                image = await open_archive(source, spool, _limit(workspace))
            else:
                opening = open_registry(source, settings, spool, workspace.say, login)
                image = await undo.enter_async_context(opening)
            if layers := disk_layers(image.layers):
                # A caller's login is stored nowhere, so no node could come back for more.
                home = source if isinstance(source, Reference) and not login else None
                return await _overlaybd_image(workspace, layers, image.config, home, folder)
            filesystem = await _convert(workspace, image.layers or [_empty_layer()])
    return _image(filesystem, image.config)


async def empty_image(workspace: Workspace) -> Image:
    """What `FROM scratch` starts with."""
    return await _bare_image(workspace, _empty_layer())


async def empty_volume(workspace: Workspace) -> Image:
    """It has only the folder `VOLUME`, which anyone may write to, as to /tmp."""
    top = tarfile.TarInfo(VOLUME)
    top.type, top.mode = tarfile.DIRTYPE, 0o1777
    (tar := workspace.scratch / "volume.tar").write_bytes(top.tobuf())
    return await image_of_tar(workspace, tar)


async def image_of_tar(workspace: Workspace, tar: Path) -> Image:
    """Of an uncompressed one on the node."""

    def describe() -> tuple[str, int]:
        with tar.open("rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}", file.tell()

    digest, size = await asyncio.to_thread(describe)
    blob = Blob(tar, 0, size)
    return await _bare_image(workspace, SourceLayer(digest, size, lambda _: asyncio.sleep(0, blob)))


async def _overlaybd_image(
    workspace: Workspace,
    layers: list[SourceLayer],
    config: Config,
    home: Reference | None,
    folder: Path,
) -> Image:
    """Its filesystem is usually vast and nearly empty, and then it is not grown."""
    adopter = Adopter(workspace, layers, home, folder, _limit(workspace))
    async with adopter.running():
        filesystem = await _stack(workspace, layers, adopter.keys(), "Indexing", adopter.adopt)
    image = _image(filesystem, config)
    if filesystem.size < DEFAULT_DISK_BYTES:
        return image
    return image.model_copy(update={"disk_bytes": -(-filesystem.size >> 20) << 20})


async def _bare_image(workspace: Workspace, layer: SourceLayer) -> Image:
    return _image(await _convert(workspace, [layer]), parse(Config, b'{"rootfs": {}}', ""))


def _image(filesystem: Filesystem, config: Config) -> Image:
    """Its disk has the default size, or enough more to leave half of that free."""
    whole_gibs = -(-filesystem.size // _GIB) * _GIB
    disk_bytes = max(DEFAULT_DISK_BYTES, whole_gibs + DEFAULT_DISK_BYTES // 2)
    defaults, program = config.defaults, config.program
    return Image(filesystem=filesystem, defaults=defaults, disk_bytes=disk_bytes, program=program)


async def _convert(workspace: Workspace, layers: list[SourceLayer]) -> Filesystem:
    converter = Converter(workspace, _limit(workspace))

    async def convert(index: int, lower: Filesystem | None) -> Filesystem:
        return await converter.convert(layers[index], lower)

    return await _stack(workspace, layers, _chain_keys(layers), "Converting", convert)


async def _stack(
    workspace: Workspace,
    layers: list[SourceLayer],
    keys: list[str],
    doing: str,
    add: Callable[[int, Filesystem | None], Awaitable[Filesystem]],
) -> Filesystem:
    """It adds only the layers above the last whose key is stored."""

    async def convert(index: int, lower: Filesystem | None) -> Filesystem:
        place = f"layer {index + 1} of {len(layers)}"
        workspace.say(f"{doing} {place} ({layers[index].size / (1 << 20):.1f} MiB)")
        with naming(place):
            return await add(index, lower)

    done, filesystem = len(layers), None
    while done and not (filesystem := await workspace.find(keys[done - 1])):
        done -= 1
    if done:
        workspace.say(f"Already converted: {done} of {len(layers)} layers")
    for index in range(done, len(layers)):
        filesystem = await workspace.once(keys[index], partial(convert, index, filesystem))
    assert filesystem
    return filesystem


def _chain_keys(layers: list[SourceLayer]) -> list[str]:
    """Each stands for a layer's unpacked content and all below it, however it was compressed."""
    keys, chain = [], hashlib.sha256()
    for layer in layers:
        chain.update(f"{layer.diff_id}\n".encode())
        keys.append(f"oci-layers:{_CONVERTER_VERSION}:{chain.hexdigest()}")
    return keys


def _empty_layer() -> SourceLayer:
    async def fetch(into: Path) -> Blob:
        into.touch()
        return Blob(into, 0, 0)

    return SourceLayer(f"sha256:{hashlib.sha256().hexdigest()}", 0, fetch)


def _limit(workspace: Workspace) -> int:
    return int(workspace.settings.images.max_unpacked_gb * _GIB)


@contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except (AenvError, OSError) as cause:
        error = as_aenv_error(cause)
        raise type(error)(f"{what}: {error}") from cause
