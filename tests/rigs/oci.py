"""Container images made in Python.

    image = busybox_image(layer(file("etc/motd", "hello")), env=["A=1"], workdir="/app")
    child = image.with_layers(layer(whiteout("etc/motd")))
    write_layout(folder, {"one": image, "two": child})

`tests.rigs.registry` pushes them. Equal arguments give equal digests.
"""

import asyncio
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import zstandard

from aenv_broker.settings import ImageSettings, Settings
from aenv_workers.boot_files.apt import debian_architecture

MTIME = 1_600_000_000
ARCHITECTURE = debian_architecture()
OTHER_ARCHITECTURE = "s390x"

_COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zstd": lambda data: zstandard.compress(data, 1),
    "": lambda data: data,
}


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def entry(name, kind, content=b"", *, mode=0o644, mtime=MTIME, xattrs=None, **fields):
    """One member of a layer. `fields` are those of `TarInfo`, such as uid and gid."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mode, info.mtime = kind, len(content), mode, mtime
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    for key, value in fields.items():
        setattr(info, key, value)
    return info, content


def file(name, content=b"", **fields):
    content = content.encode() if isinstance(content, str) else content
    return entry(name, tarfile.REGTYPE, content, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hardlink(name, target, **fields):
    """As in Docker, its mode, owner and time become those of the file."""
    return entry(name, tarfile.LNKTYPE, linkname=target, **fields)


def whiteout(name, link_to=None):
    """The marker that deletes `name`: an empty file, or a hard link to `link_to`."""
    parent, slash, base = name.rpartition("/")
    marker = f"{parent}{slash}.wh.{base}"
    return hardlink(marker, link_to) if link_to else file(marker)


def opaque(name):
    """The marker that hides all that lower layers put in a folder."""
    return file(f"{name}/.wh..wh..opq")


def tar_of(*entries, format=tarfile.PAX_FORMAT):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=format, encoding="utf-8") as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return packed.getvalue()


@dataclass(frozen=True)
class Layer:
    tar: bytes = field(repr=False)
    compression: str = "gzip"  # or "zstd", or "" for none

    @cached_property
    def blob(self):
        return _COMPRESSORS[self.compression](self.tar)

    @cached_property
    def digest(self):
        return digest_of(self.blob)

    @cached_property
    def diff_id(self):
        return digest_of(self.tar)


def layer(*entries, compression="gzip"):
    return Layer(tar_of(*entries), compression)


@dataclass(frozen=True)
class Image:
    layers: tuple[Layer, ...] = ()
    env: list[str] | None = None
    user: str = ""
    workdir: str = ""
    shell: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    healthcheck: dict | None = None
    volumes: dict | None = None
    architecture: str = ARCHITECTURE
    variant: str = ""
    os: str = "linux"
    docker: bool = False  # Docker's schema 2, rather than OCI's media types

    def with_layers(self, *layers, **changes):
        return replace(self, layers=(*self.layers, *layers), **changes)

    @property
    def platform(self):
        variant = {"variant": self.variant} if self.variant else {}
        return {"architecture": self.architecture, "os": self.os, **variant}

    @property
    def media_type(self):
        if self.docker:
            return "application/vnd.docker.distribution.manifest.v2+json"
        return "application/vnd.oci.image.manifest.v1+json"

    @cached_property
    def config(self):
        run = {"Env": self.env, "User": self.user, "WorkingDir": self.workdir, "Shell": self.shell}
        run |= {"Entrypoint": self.entrypoint, "Cmd": self.cmd, "Healthcheck": self.healthcheck}
        run |= {"Volumes": self.volumes} if self.volumes else {}
        rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in self.layers]}
        return json.dumps({**self.platform, "config": run, "rootfs": rootfs}).encode()

    @cached_property
    def manifest(self):
        config_type, layer_type, joint = (
            ("docker.container.image.v1+json", "docker.image.rootfs.diff.tar", ".")
            if self.docker
            else ("oci.image.config.v1+json", "oci.image.layer.v1.tar", "+")
        )
        layers = [
            _describe(
                f"application/vnd.{layer_type}{joint}{each.compression}".removesuffix(joint),
                each.blob,
            )
            for each in self.layers
        ]
        config = _describe(f"application/vnd.{config_type}", self.config)
        return _document(self.media_type, config=config, layers=layers)

    @property
    def digest(self):
        return digest_of(self.manifest)

    @property
    def blobs(self):
        return {digest_of(self.config): self.config} | {x.digest: x.blob for x in self.layers}


@dataclass(frozen=True)
class Index:
    """One image for each of several platforms."""

    images: tuple[Image, ...]
    docker: bool = False

    platform = None

    @property
    def media_type(self):
        if self.docker:
            return "application/vnd.docker.distribution.manifest.list.v2+json"
        return "application/vnd.oci.image.index.v1+json"

    @cached_property
    def manifest(self):
        manifests = [
            _describe(each.media_type, each.manifest, platform=each.platform)
            for each in self.images
        ]
        return _document(self.media_type, manifests=manifests)

    @property
    def digest(self):
        return digest_of(self.manifest)

    @property
    def blobs(self):
        found = {each.digest: each.manifest for each in self.images}
        return found | {key: blob for each in self.images for key, blob in each.blobs.items()}


def image(*layers, **config):
    return Image(layers, **config)


def busybox():
    """The host's busybox, which must be static: Debian's package is busybox-static."""
    path = shutil.which("busybox")
    assert path, "install busybox-static"
    return Path(path)


@cache
def busybox_layer():
    """Like Alpine: every command is a link to busybox, and the accounts are root and nobody."""
    commands = subprocess.check_output([busybox(), "--list"], text=True, timeout=30).split()
    return layer(
        *(folder(name) for name in ("bin", "etc", "home")),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        file("bin/busybox", busybox().read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in commands if name != "busybox"),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"),
        file("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    )


def busybox_image(*layers, **config):
    return image(busybox_layer(), *layers, **config)


def shell_less_image(*layers, commands=("cat", "echo", "env", "id", "ls", "pwd"), **config):
    """Nothing but these commands in /bin: no shell, mkdir, /etc or /tmp."""
    first, *others = (f"bin/{name}" for name in commands)
    links = (hardlink(name, first, mode=0o755) for name in others)
    return image(layer(file(first, busybox().read_bytes(), mode=0o755), *links), *layers, **config)


def write_layout(path, images):
    """Write an OCI layout of one image or index, or of a dict of them by name. Returns `path`."""
    (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    manifests = []
    for name, each in (images if isinstance(images, dict) else {"latest": images}).items():
        for digest, blob in (each.blobs | {each.digest: each.manifest}).items():
            (path / "blobs" / digest.replace(":", "/")).write_bytes(blob)
        annotations = {"org.opencontainers.image.ref.name": name}
        manifests.append(_describe(each.media_type, each.manifest, annotations=annotations))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    return path


def write_docker_archive(path, images, *, compression=""):
    """Write what `docker save` would, for one image or a dict of them by tag. Returns `path`."""
    members, manifest = {}, []
    for tag, each in (images if isinstance(images, dict) else {"test:latest": images}).items():
        config = f"{digest_of(each.config).removeprefix('sha256:')}.json"
        layers = [f"{x.diff_id.removeprefix('sha256:')}/layer.tar" for x in each.layers]
        members[config] = each.config
        members.update(zip(layers, (x.tar for x in each.layers), strict=True))
        manifest.append({"Config": config, "RepoTags": [tag], "Layers": layers})
    members["manifest.json"] = json.dumps(manifest)
    tar = tar_of(*(file(name, content) for name, content in members.items()))
    path.write_bytes(_COMPRESSORS[compression](tar))
    return path


class FileWorkspace:
    """A workspace for pulls that needs no node. Each stack is one whole file, `path_of` it."""

    def __init__(self, folder, **image_settings):
        self.folder, self.scratch = folder, folder / "scratch"
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.settings = Settings(images=ImageSettings(**image_settings))
        self.said, self.stored = [], {}
        self._locks, self._numbers = defaultdict(asyncio.Lock), count()

    def path_of(self, layers):
        return self.folder / layers[-1]

    def say(self, line):
        self.said.append(line)

    async def find(self, key):
        return self.stored.get(key)

    async def once(self, key, make):
        async with self._locks[key]:
            if key not in self.stored:
                self.stored[key] = await make()
        return self.stored[key]

    @asynccontextmanager
    async def disk(self, layers, size):
        sealed = (*layers, f"layer-{next(self._numbers)}")
        (path := self.path_of(sealed)).touch()
        if layers:
            copy = ["cp", "--sparse=always", self.path_of(layers), path]
            await asyncio.to_thread(subprocess.run, copy, check=True, timeout=60)
        os.truncate(path, size)

        async def seal():
            assert path.stat().st_size == size, "a real disk cannot change its size"
            return sealed

        yield SimpleNamespace(path=path, seal=seal)


def _describe(media_type, blob, **more):
    more = {key: value for key, value in more.items() if value}
    return {"mediaType": media_type, "digest": digest_of(blob), "size": len(blob), **more}


def _document(media_type, **fields):
    return json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
