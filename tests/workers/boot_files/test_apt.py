"""Real apt, against mirrors that are folders."""

import hashlib
import platform
import shutil
import subprocess

import pytest

from aenv_broker.errors import SetupError
from aenv_workers.boot_files import apt
from aenv_workers.boot_files.apt import _pinned_sources, debian_architecture, open_archive
from aenv_workers.boot_files.base import ensure_base_image
from aenv_workers.boot_files.kernel import ensure_kernel

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")


def kernel_package(pool, version):
    """Build a tiny kernel package, and return its paragraph for a package list."""
    version = f"{version}-cloud-{debian_architecture()}"
    control = (
        f"Package: linux-image-{version}-unsigned\nVersion: 1\nMaintainer: aenv\n"
        f"Architecture: {debian_architecture()}\nDescription: a kernel\n"
    )
    files = {
        "DEBIAN/control": control,
        f"boot/vmlinuz-{version}": f"\x7fELF {version}",
        f"lib/modules/{version}/modules.builtin": "kernel/fs/ext4/ext4.ko\n",
        f"lib/modules/{version}/kernel/virtio-rng.ko": "a module",
    }
    for name, text in files.items():
        (pool / version / name).parent.mkdir(parents=True, exist_ok=True)
        (pool / version / name).write_text(text)
    subprocess.run(["dpkg-deb", "--nocheck", "--build", pool / version], check=True, timeout=60)
    data = (pool / f"{version}.deb").read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    return f"{control}Filename: {version}.deb\nSize: {len(data)}\nSHA256: {digest}\n\n"


def mirror(folder, origin, suite, kernels=("6.1.0-1",)):
    """Publish one suite, and return its line for a sources file."""
    index = f"main/binary-{debian_architecture()}/Packages"
    packages = "".join(kernel_package(folder, version) for version in kernels)
    dist = folder / "dists" / suite
    (dist / index).parent.mkdir(parents=True)
    (dist / index).write_text(packages)
    (dist / "Release").write_text(
        f"Origin: {origin}\nCodename: {suite}\nDate: Mon, 01 Jan 2024 00:00:00 UTC\nSHA256:\n"
        f" {hashlib.sha256(packages.encode()).hexdigest()} {len(packages)} {index}\n"
    )
    return f"deb [trusted=yes] file:{folder} {suite} main\n"


def test_the_newest_kernel_of_one_debian_release_is_taken(tmp_path):
    sources = tmp_path / "sources"
    sources.write_text(
        mirror(tmp_path / "vendor", "Vendor", "toy", ["9.0"])
        + f"deb [trusted=yes] file:{tmp_path}/broken toy main\n"
        + mirror(tmp_path / "main", "Debian", "toy", ["6.1.0-59", "6.12.9+deb12"])
        + mirror(tmp_path / "security", "Debian", "toy-security", ["6.12.10+deb12"])
        + mirror(tmp_path / "next", "Debian", "story", ["7.0"])
    )
    kernel = ensure_kernel(tmp_path / "cache", sources)

    assert kernel.version == f"6.12.10+deb12-cloud-{debian_architecture()}"
    assert kernel.image.read_text() == f"\x7fELF {kernel.version}"
    assert [module.name for module in kernel.modules(["ext4", "virtio_rng"])] == ["virtio_rng.ko"]
    sources.unlink()
    assert ensure_kernel(tmp_path / "cache", sources) == kernel


def test_sources_may_be_in_the_deb822_format(tmp_path):
    mirror(tmp_path / "main", "Debian", "toy")
    sources = tmp_path / "sources"
    sources.write_text(
        f"Types: deb\nURIs: file:{tmp_path}/main\nSuites: toy\nComponents: main\nTrusted: yes\n"
    )
    assert open_archive(tmp_path / "apt", sources).codename == "toy"


def test_an_unsigned_mirror_is_not_used(tmp_path):
    sources = tmp_path / "sources"
    sources.write_text(mirror(tmp_path / "main", "Debian", "toy").replace("[trusted=yes] ", ""))
    with pytest.raises(SetupError, match="not signed"):
        open_archive(tmp_path / "apt", sources)


def test_without_debian_the_setting_is_named(tmp_path):
    sources = tmp_path / "sources"
    sources.write_text(mirror(tmp_path / "main", "Ubuntu", "toy"))
    with pytest.raises(SetupError, match=r"no Debian package source.*`guest\.apt_sources`"):
        ensure_kernel(tmp_path / "cache", sources)


@pytest.mark.skipif(not shutil.which("mmdebstrap"), reason="needs mmdebstrap")
def test_a_missing_sources_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"`guest\.apt_sources`.*absent\.list"):
        ensure_base_image(tmp_path / "cache", tmp_path / "absent.list")


def as_on(tmp_path, monkeypatch, host, lines):
    """A host with that os-release and those sources."""
    (tmp_path / "sources.list").write_text(lines)
    (tmp_path / "host.conf").write_text(
        f'Dir::Etc::SourceList "{tmp_path}/sources.list"; Dir::Etc::SourceParts "/dev/null";'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "host.conf"))
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: host)


def chosen_sources(tmp_path, monkeypatch, host, lines):
    """Nothing is fetched."""
    as_on(tmp_path, monkeypatch, host, lines)
    rows = map(str.split, _pinned_sources(tmp_path / "apt.conf").read_text().splitlines())
    return [(uri, suite) for _, uri, suite, _ in rows]


def sign(release, home):
    """With a new key, whose public half is returned."""
    home.mkdir(mode=0o700)
    script = """
        trap 'gpgconf --kill all' EXIT
        gpg --batch --passphrase '' --quick-generate-key test ed25519
        gpg --clearsign --output InRelease Release
        gpg --armor --export
    """
    return subprocess.check_output(["sh", "-ec", script], cwd=release, env={"GNUPGHOME": home})


def test_both_suites_must_arrive_signed_by_the_keys_that_aenv_ships(tmp_path, monkeypatch):
    suites, keys, lines = ("bookworm", "bookworm-security"), tmp_path / "with space", ""
    (hosts_keys := tmp_path / "hosts-keys").mkdir()
    for number, suite in enumerate(suites):
        lines += mirror(tmp_path / suite, "Debian", suite)
        key = sign(tmp_path / suite / "dists" / suite, tmp_path / str(number))
        (hosts_keys / f"{suite}.asc").write_bytes(key)
    as_on(tmp_path, monkeypatch, {"ID": "debian"}, lines)
    with (tmp_path / "host.conf").open("a") as config:
        config.write(f'Dir::Etc::TrustedParts "{hosts_keys}";')
    with pytest.raises(SetupError, match="for bookworm or bookworm-security could be"):
        open_archive(tmp_path / "strangers")

    monkeypatch.setattr(apt, "_KEYS", shutil.copytree(hosts_keys, keys))
    assert len(open_archive(tmp_path / "whole").sources.read_text().splitlines()) == 2
    shutil.rmtree(tmp_path / "bookworm-security")
    with pytest.raises(SetupError, match=r"for bookworm-security could be.*apt_sources"):
        open_archive(tmp_path / "half")


def test_a_later_debian_gets_the_pinned_release_from_its_own_mirrors(tmp_path, monkeypatch):
    lines = (
        "deb file:/mirror trixie main contrib\ndeb file:/mirror trixie-backports main\n"
        "deb file:/security stable-security main\ndeb file:/vendor nodistro main\n"
    )
    host = {"ID": "debian", "VERSION_CODENAME": "trixie"}
    assert chosen_sources(tmp_path, monkeypatch, host, lines) == [
        ("file:/mirror/", "bookworm"),
        ("file:/security/", "bookworm-security"),
    ]


def test_ubuntu_gets_it_from_debians_public_mirrors(tmp_path, monkeypatch):
    host = {"ID": "ubuntu", "VERSION_CODENAME": "noble"}
    chosen = chosen_sources(tmp_path, monkeypatch, host, "deb file:/ubuntu noble main\n")
    assert [suite for _, suite in chosen] == ["bookworm", "bookworm-security"]
    assert all("debian" in uri for uri, _ in chosen)


def test_a_host_without_security_updates_still_gets_them(tmp_path, monkeypatch):
    host = {"ID": "debian", "VERSION_CODENAME": "trixie"}
    own, public = chosen_sources(tmp_path, monkeypatch, host, "deb file:/mirror trixie main\n")
    assert (own, public[1]) == (("file:/mirror/", "bookworm"), "bookworm-security")
