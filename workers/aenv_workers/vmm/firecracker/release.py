"""Firecracker's releases: which are safe to use, how their APIs differ, and a verified download."""

import hashlib
import io
import logging
import platform
import re
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import httpx

from aenv_broker.errors import SetupError
from aenv_workers.system.build_cache import build_once, entry_name

log = logging.getLogger(__name__)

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

# The first release with a flaw, the first without it, and the flaw.
_FLAWS = (
    ((0, 0, 0), (1, 12, 0), "is older than 1.12, the oldest that aenv can drive"),
    ((1, 12, 0), (1, 12, 1), "lets a slow disk starve vsock and the other devices"),
    ((1, 14, 0), (1, 14, 2), "corrupts diff snapshots of guests with more than 3 GiB"),
    ((1, 16, 0), (1, 16, 2), "hangs every new vsock connection after a pause and resume"),
)


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the output of `firecracker --version` or `jailer --version`, or a bare version."""
        match = re.search(r"^(?:Firecracker |Jailer )?v?(\d+)\.(\d+)\.(\d+)", text, re.MULTILINE)
        if match is None:
            raise SetupError(
                f"found no Firecracker version in {text[:200]!r}: install Firecracker {RECOMMENDED}"
            )
        return cls(*map(int, match.groups()))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    def refusal(self) -> str | None:
        """Why we will not use this release, and what to do about it. None if it is fine."""
        for first, fixed, flaw in _FLAWS:
            if first <= self < fixed:
                return f"Firecracker {self} {flaw}: install {RECOMMENDED}"
        return None

    def load_fields(self) -> dict[str, bool]:
        """Fields of `PUT /snapshot/load` that track dirty pages, which a snapshot forgets to do."""
        return {"track_dirty_pages" if self >= (1, 13) else "enable_diff_snapshots": True}

    def balloon_fields(self) -> dict[str, bool]:
        """Fields of `PUT /balloon` that let a guest hand back the memory it frees."""
        return {"free_page_reporting": True} if self >= (1, 14) else {}


RECOMMENDED = Version(1, 15, 1)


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
    log.info("Downloading %s", url)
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
