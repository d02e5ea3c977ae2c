"""Firecracker's releases: which are safe to use, how their APIs differ, and a verified download.

`python -m aenv_workers.vmm.firecracker.release FOLDER` installs the recommended one there.
"""

import argparse
import hashlib
import io
import logging
import platform
import re
import sys
import tarfile
import tempfile
import time
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import httpx

from aenv_broker.errors import SetupError, os_errors_as
from aenv_workers.system.build_cache import build_once, entry_name

log = logging.getLogger(__name__)

RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases/download"

PROGRAMS = ("firecracker", "jailer")
NEWEST_CHECKED = (1, 17)
"""The last minor release whose API definition the tests check our requests against."""

_FORMAT = 1
_OLDEST_SUPPORTED = (1, 17)  # by Firecracker's maintainers
_MAX_BYTES = 64 << 20  # an archive is under 10 MiB, and a program smaller still
_SILENCE_TIMEOUT = 30
_DOWNLOAD_TIMEOUT = 600
_BY_HAND = "Try again, or put `firecracker` and `jailer` on the PATH yourself"

# Unlike the checksum published beside an archive, these also hold against a dishonest server.
_PINNED_SHA256 = {
    "v1.17.0-aarch64": "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
    "v1.17.0-x86_64": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
}

# The first release with a flaw, the first without it, and the flaw.
_FLAWS = (
    ((0, 0, 0), (1, 12, 0), "is older than 1.12, the oldest that aenv can drive"),
    ((1, 12, 0), (1, 12, 1), "lets a slow disk starve vsock and the other devices"),
    ((1, 14, 0), (1, 14, 2), "corrupts diff snapshots of guests with more than 3 GiB"),
    ((1, 16, 0), (1, 16, 2), "hangs every new vsock connection after a pause and resume"),
    ((2, 0, 0), (sys.maxsize,), "has an API that aenv does not know"),
)
# Most guests never meet these, so an operator who names the driver may take the risk.
_RARE_FLAWS = (
    ((1, 12, 1), (1, 13, 0), "can leave packets that a guest has received out of a snapshot"),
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

    def refusal(self, *, is_named: bool = False) -> str | None:
        """Why we will not use this release, and what to do about it. None if we will.

        `is_named` says that node.vmm asks for Firecracker.
        """
        for first, fixed, flaw in _FLAWS if is_named else (*_FLAWS, *_RARE_FLAWS):
            if first <= self < fixed:
                return f"Firecracker {self} {flaw}: install {RECOMMENDED}"
        return None

    def caveat(self) -> str | None:
        """What an operator should know of a release that is used all the same."""
        if flaw := self.refusal():
            return flaw
        if self < _OLDEST_SUPPORTED:
            return f"Firecracker {self} no longer gets security fixes: install {RECOMMENDED}"
        if self[:2] > NEWEST_CHECKED:  # but it promises to take all that earlier ones of 1.x took
            return f"aenv has not been checked against Firecracker {self}, only up to {RECOMMENDED}"
        return None

    def create_fields(self) -> dict[str, bool]:
        """Fields of `PUT /snapshot/create` that spare a frozen guest the wait for a sync."""
        return {"sync_snapshot_files": False} if self >= (1, 17) else {}

    def load_fields(self) -> dict[str, bool]:
        """Fields of `PUT /snapshot/load` that track dirty pages, which a snapshot forgets to do."""
        return {"track_dirty_pages" if self >= (1, 13) else "enable_diff_snapshots": True}

    def balloon_fields(self) -> dict[str, bool]:
        """Fields of `PUT /balloon` that let a guest hand back the memory it frees."""
        return {"free_page_reporting": True} if self >= (1, 14) else {}


RECOMMENDED = Version(1, 17, 0)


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


def install(folder: Path, base_url: str = RELEASES_URL) -> bool:
    """Returns False if it has both programs. Another release might not load their snapshots."""
    if all((folder / program).is_file() for program in PROGRAMS):
        return False
    with os_errors_as(SetupError, f"cannot install Firecracker in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".firecracker-", dir=folder) as scratch:
            _fetch(Path(scratch), RECOMMENDED, base_url)
            for program in PROGRAMS:  # or an interruption could leave one of each release
                (folder / program).unlink(missing_ok=True)
            for program in PROGRAMS:
                Path(scratch, program).rename(folder / program)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Install Firecracker {RECOMMENDED}, verified.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--from", dest="url", default=RELEASES_URL, help="a mirror of its releases")
    arguments = parser.parse_args()
    try:
        if install(arguments.folder, arguments.url):
            print(f"Installed Firecracker {RECOMMENDED} in {arguments.folder}")
    except SetupError as error:
        sys.exit(f"Firecracker was not installed: {error}")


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
        for program in PROGRAMS:
            member = files.get(f"{program}-{build}")
            content = tar.extractfile(member) if member and member.size <= _MAX_BYTES else None
            if content is None:
                raise tarfile.TarError(f"it holds no usable {program}-{build}")
            (folder / program).write_bytes(content.read())
            (folder / program).chmod(0o755)


if __name__ == "__main__":
    main()
