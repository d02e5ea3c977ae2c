"""Firecracker's official releases, downloaded into the cache and verified."""

import hashlib
import io
import logging
import platform
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath

import httpx

from aenv_broker.errors import SetupError
from aenv_workers.images.cache import build_once, entry_name
from aenv_workers.vmm.firecracker.version import RECOMMENDED, Version

logger = logging.getLogger(__name__)

RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases/download"

_FORMAT = 1
_PROGRAMS = ("firecracker", "jailer")
_MAX_BYTES = 64 << 20  # an archive is under 10 MiB, and a program smaller still
_SILENCE_TIMEOUT = 30
_DOWNLOAD_TIMEOUT = 600
_BY_HAND = "Try again, or put `firecracker` and `jailer` on the PATH yourself"

# Unlike the checksum published beside an archive, these also hold against a dishonest server.
_PINNED_SHA256 = {
    "v1.15.1-aarch64": "00654ac1e702a22744121ea9f10a4f792ebd7c3a744cba587dfac9fcb79b41a5",
    "v1.15.1-x86_64": "d4a32ab2322d887ca1bc4a4e7afa9cc35393e6362dfc2b3becb389d362e4275a",
}


def fetch_release(
    cache: Path, version: Version = RECOMMENDED, base_url: str = RELEASES_URL
) -> Path:
    """Return a folder with that release's `firecracker` and `jailer`, downloading them once."""
    if refusal := version.refusal():
        raise SetupError(refusal)
    return build_once(
        cache / entry_name("firecracker", _FORMAT, str(version)),
        lambda folder: _fetch(folder, version, base_url),
    )


def fetched_releases(cache: Path) -> list[Path]:
    """The folders that `fetch_release` has made for this architecture, newest first."""
    folders = cache.glob(entry_name("firecracker", _FORMAT, "[0-9]*.[0-9]*.[0-9]*"))
    return sorted(
        folders, key=lambda folder: Version.parse(folder.name.rpartition("-")[2]), reverse=True
    )


def _fetch(folder: Path, version: Version, base_url: str) -> None:
    build = f"v{version}-{platform.machine()}"
    url = f"{base_url.rstrip('/')}/v{version}/firecracker-{build}.tgz"
    logger.info("Downloading %s", url)
    archive = _download(url)

    expected = _PINNED_SHA256.get(build) or _download(f"{url}.sha256.txt")[:64].decode("latin-1")
    actual = hashlib.sha256(archive).hexdigest()
    if actual != expected:
        raise SetupError(f"the SHA-256 of {url} is {actual!r}, not {expected!r}. {_BY_HAND}")

    try:
        _extract(archive, build, folder)
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise SetupError(f"cannot unpack {url}: {error}. {_BY_HAND}") from error


def _download(url: str) -> bytes:
    deadline = time.monotonic() + _DOWNLOAD_TIMEOUT
    body = bytearray()
    try:
        with httpx.stream(
            "GET",
            url,
            headers={"Accept-Encoding": "identity"},
            follow_redirects=True,
            timeout=_SILENCE_TIMEOUT,
        ) as response:
            if not response.is_success:
                raise SetupError(f"{url} answered with status {response.status_code}. {_BY_HAND}")
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > _MAX_BYTES:
                    raise SetupError(f"{url} is too large to be a release. {_BY_HAND}")
                if time.monotonic() > deadline:
                    raise SetupError(f"{url} took over {_DOWNLOAD_TIMEOUT} s. {_BY_HAND}")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"cannot download {url}: {error}. {_BY_HAND}") from error
    return bytes(body)


def _extract(archive: bytes, build: str, folder: Path) -> None:
    """Copy out the two programs under names of our own, so no path in the archive is followed."""
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
        files = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
        for program in _PROGRAMS:
            member = files.get(f"{program}-{build}")
            content = tar.extractfile(member) if member and member.size <= _MAX_BYTES else None
            if content is None:
                raise tarfile.TarError(f"it holds no usable {program}-{build}")
            (folder / program).write_bytes(content.read())
            (folder / program).chmod(0o755)
