"""An image in an uploaded archive.

It is read in place. skopeo would extract it first, links and all, onto the node's own filesystem.
"""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from aenv_broker.errors import ImageNotFound, InvalidImage, InvalidRequest
from aenv_workers.builds.oci.jobs import run_job
from aenv_workers.builds.oci.manifests import (
    MAX_DOCUMENT,
    Blob,
    Descriptor,
    Manifest,
    SourceImage,
    SourceLayer,
    choose_image,
    parse,
    parse_config,
    verified,
)
from aenv_workers.builds.oci.reference import Reference
from aenv_workers.builds.oci.unpacking.tars import plain_name
from aenv_workers.store.registries.credentials import Lenient

_OCI, _DOCKER = "oci-archive", "docker-archive"
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_MAX_LISTING = 2000


@dataclass(frozen=True)
class Archive:
    transport: str
    """`oci-archive` or `docker-archive`, and `:NAME` if it holds several images."""
    path: Path
    label: str
    """What messages call it."""

    def __post_init__(self) -> None:
        if self.transport.partition(":")[0] not in (_OCI, _DOCKER):
            raise InvalidRequest(
                f"{self.label}: an archive is {_OCI} or {_DOCKER}, not {self.transport[:100]!r}"
            )

    def __str__(self) -> str:
        return self.label


async def open_archive(archive: Archive, spool: Path, limit: int) -> SourceImage:
    """A compressed archive is first unpacked to `spool`, up to `limit` bytes."""
    if not archive.path.is_file():
        raise ImageNotFound("its archive is not on the node")
    size = archive.path.stat().st_size
    tar, spans = await run_job(
        "index_archive", input_bytes=size, path=archive.path, spool=spool, limit=limit
    )
    files = _Files(Path(tar), spans)
    form, _, name = archive.transport.partition(":")
    if "manifest.json" in spans and (form == _DOCKER or "index.json" not in spans):
        return await _docker_image(files, name)
    if "index.json" in spans:
        return await _oci_image(files, name)
    raise InvalidImage(
        "the archive has neither manifest.json nor index.json. "
        "Make it with `docker save`, not `docker export`"
    )


class _Saved(Lenient, frozen=True):
    """One image in the manifest.json that `docker save` writes."""

    config: str = Field(alias="Config")
    tags: list[str] = Field([], alias="RepoTags")
    layers: list[str] = Field([], alias="Layers")


@dataclass(frozen=True)
class _Files:
    tar: Path
    spans: dict[str, tuple[int, int]]

    def blob(self, name: str, digest: str | None = None) -> Blob:
        if not (span := self.spans.get(plain_name(name))):
            raise InvalidImage(f"the archive lacks the file {name[:300]!r}")
        return Blob(self.tar, *span, digest)

    def layer(self, name: str, diff_id: str, described: Descriptor | None = None) -> SourceLayer:
        blob = self.blob(name, described.digest if described else None)
        annotations = described.annotations if described else {}

        async def fetch(_: Path) -> Blob:
            return blob

        return SourceLayer(diff_id, blob.size, fetch, blob.digest, annotations, blob)

    async def read(self, name: str) -> bytes:
        blob = self.blob(name)
        if blob.size > MAX_DOCUMENT:
            raise InvalidImage(f"{name[:300]!r} is larger than {MAX_DOCUMENT >> 20} MiB")
        return await asyncio.to_thread(_read, blob)

    async def read_described(self, descriptor: Descriptor) -> bytes:
        return verified(await self.read(_blob_name(descriptor)), descriptor.digest)


async def _oci_image(files: _Files, name: str) -> SourceImage:
    entries = parse(Manifest, await files.read("index.json"), "index.json").manifests or []
    listing = [(_names(each) or [each.digest])[0] for each in entries]
    chosen = [each for each in entries if not name or name in (each.digest, *_names(each))]
    are_platforms = (
        all(each.platform.architecture for each in chosen)
        and len({tuple(_names(each)) for each in chosen}) == 1
    )
    _require_one(1 if are_platforms else len({each.digest for each in chosen}), name, listing)

    index = Manifest.model_construct(manifests=chosen)
    _, described, layers = await choose_image(index, "", files.read_described)
    config = parse_config(await files.read_described(described), len(layers))
    pairs = zip(layers, config.rootfs.diff_ids, strict=True)
    return SourceImage(
        config, [files.layer(_blob_name(blob), diff_id, blob) for blob, diff_id in pairs]
    )


async def _docker_image(files: _Files, name: str) -> SourceImage:
    saved = parse(list[_Saved], await files.read("manifest.json"), "manifest.json")
    # `@0` is the first image, as in skopeo: one that was saved by its id has no tag.
    listing = [tag for number, each in enumerate(saved) for tag in each.tags or [f"@{number}"]]
    wanted = _canonical(name)
    chosen = [
        each
        for number, each in enumerate(saved)
        if name in ("", f"@{number}") or wanted in map(_canonical, each.tags)
    ]
    _require_one(len({each.config for each in chosen}), name, listing)

    config = parse_config(await files.read(chosen[0].config), len(chosen[0].layers))
    pairs = zip(chosen[0].layers, config.rootfs.diff_ids, strict=True)
    return SourceImage(config, [files.layer(member, diff_id) for member, diff_id in pairs])


def _require_one(matches: int, name: str, listing: list[str]) -> None:
    names = ", ".join(sorted(set(listing)))[:_MAX_LISTING]
    if not listing:
        raise ImageNotFound("the archive holds no image")
    if not matches:
        raise ImageNotFound(f"the archive holds no image named {name[:300]!r}, only {names}")
    if matches > 1:
        raise InvalidImage(f"the archive holds several images, so add :NAME. It has {names}")


def _canonical(tag: str) -> str:
    try:
        return str(Reference.parse(tag))
    except InvalidRequest:
        return tag


def _names(descriptor: Descriptor) -> list[str]:
    annotations = descriptor.annotations
    return [annotations[key] for key in _NAME_ANNOTATIONS if annotations.get(key)]


def _blob_name(descriptor: Descriptor) -> str:
    return f"blobs/{descriptor.digest.replace(':', '/')}"


def _read(blob: Blob) -> bytes:
    with blob.path.open("rb") as file:
        return os.pread(file.fileno(), blob.size, blob.offset)
