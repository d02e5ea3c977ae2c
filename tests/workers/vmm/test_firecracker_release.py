"""Downloads from a release server of our own, on loopback."""

import hashlib
import io
import os
import platform
import socket
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aenv_broker.errors import SetupError
from aenv_workers.vmm.firecracker import release
from aenv_workers.vmm.firecracker.release import (
    RECOMMENDED,
    Version,
    fetch_release,
    fetched_releases,
    install,
)

UNPINNED = Version(1, 13, 1)


class RedirectingHandler(SimpleHTTPRequestHandler):
    """Like the real server, it sends each download on to another address."""

    def do_GET(self):
        if self.path.endswith("?asset"):
            super().do_GET()
        else:
            self.send_response(302)
            self.send_header("Location", f"{self.path}?asset")
            self.end_headers()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def url(site):
    handler = partial(RedirectingHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def tarball(version, programs=("firecracker", "jailer", "seccompiler-bin")):
    build = f"v{version}-{platform.machine()}"
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for program in programs:
            for suffix in ("", ".debug"):
                content = f"{program}{suffix}".encode()
                member = tarfile.TarInfo(f"release-{build}/{program}-{build}{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def publish(site, version, archive=None):
    archive = archive or tarball(version)
    path = site / f"v{version}/firecracker-v{version}-{platform.machine()}.tgz"
    path.parent.mkdir(parents=True)
    path.write_bytes(archive)
    checksum = f"{hashlib.sha256(archive).hexdigest()}  {path.name}\n"
    path.with_suffix(".tgz.sha256.txt").write_text(checksum)
    return path


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_only_the_two_programs_are_kept_and_fetched_once(cache, site, url, machine, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    published = publish(site, UNPINNED)
    folder = fetch_release(cache, UNPINNED, url)

    programs = {path.name: path.read_text() for path in folder.iterdir()}
    assert programs == {"firecracker": "firecracker", "jailer": "jailer"}
    assert all(os.access(path, os.X_OK) for path in folder.iterdir())
    published.unlink()
    assert fetch_release(cache, UNPINNED, url) == folder


def test_releases_are_listed_newest_first(cache, site, url):
    assert fetched_releases(cache) == []
    folders = {}
    for patch in (9, 10, 1):
        publish(site, Version(1, 13, patch))
        folders[patch] = fetch_release(cache, Version(1, 13, patch), url)
    assert fetched_releases(cache) == [folders[10], folders[9], folders[1]]


def test_a_damaged_download_is_not_kept(cache, site, url):
    publish(site, UNPINNED).write_bytes(b"damaged")
    with pytest.raises(SetupError, match="SHA-256"):
        fetch_release(cache, UNPINNED, url)
    assert fetched_releases(cache) == []


def test_the_server_cannot_vouch_for_a_pinned_release(cache, site, url):
    publish(site, RECOMMENDED)
    with pytest.raises(SetupError, match="SHA-256"):
        fetch_release(cache, base_url=url)


@pytest.mark.parametrize(
    ("archive", "complaint"),
    [(tarball(UNPINNED, ["firecracker"]), "no usable jailer"), (b"<html>", "cannot unpack")],
    ids=["incomplete", "not an archive"],
)
def test_a_wrong_archive_is_explained(cache, site, url, archive, complaint):
    publish(site, UNPINNED, archive)
    with pytest.raises(SetupError, match=complaint):
        fetch_release(cache, UNPINNED, url)
    assert fetched_releases(cache) == []


@pytest.mark.parametrize(
    ("limit", "complaint"), [("_MAX_BYTES", "too large"), ("_DOWNLOAD_TIMEOUT", "took over")]
)
def test_downloads_are_bounded(cache, site, url, limit, complaint, monkeypatch):
    publish(site, UNPINNED)
    monkeypatch.setattr(release, limit, 0)
    with pytest.raises(SetupError, match=complaint):
        fetch_release(cache, UNPINNED, url)


def test_a_silent_server_is_given_up_on(cache, monkeypatch):
    monkeypatch.setattr(release, "_SILENCE_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(SetupError, match="timed out"):
            fetch_release(cache, UNPINNED, url)


def test_an_unknown_release_is_explained(cache, url):
    with pytest.raises(SetupError, match="status 404"):
        fetch_release(cache, UNPINNED, url)


def test_both_programs_are_installed_once_and_nothing_else(tmp_path, site, url, monkeypatch):
    published, folder = publish(site, RECOMMENDED), tmp_path / "venv/bin"
    pin = f"v{RECOMMENDED}-{platform.machine()}", hashlib.sha256(published.read_bytes()).hexdigest()
    monkeypatch.setitem(release._PINNED_SHA256, *pin)
    folder.mkdir(parents=True)
    (folder / "jailer").write_text("of another release")

    assert install(folder, url)
    programs = {path.name: path.read_text() for path in folder.iterdir()}
    assert programs == {"firecracker": "firecracker", "jailer": "jailer"}
    assert all(os.access(path, os.X_OK) for path in folder.iterdir())
    published.unlink()
    assert not install(folder, url)


def test_the_installer_explains_a_failure_and_leaves_nothing(tmp_path, site, url):
    publish(site, RECOMMENDED)
    command = [sys.executable, "-m", release.__name__, tmp_path / "bin", "--from", url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, list((tmp_path / "bin").iterdir())) == (1, [])
    assert done.stderr.startswith("Firecracker was not installed: the SHA-256 of")


def test_a_broken_release_is_not_fetched(cache, url):
    with pytest.raises(SetupError, match="vsock"):
        fetch_release(cache, Version(1, 16, 1), url)
