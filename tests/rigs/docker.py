"""A real Docker engine of our own, to compare with. It needs root.

    with running_docker(tmp_path) as docker:
        docker.load({"tools:1": oci.busybox_image()})
        docker.output("run", "--rm", "tools:1", "id")
        subprocess.run(["docker", "compose", "up"], env=os.environ | docker.env)

It has its own mounts, processes and network, with no route out, and all of it ends with the block.
"""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_broker.home import cache_from_environment
from aenv_workers.boot_files.apt import open_archive, unpack
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import tethered_process_group
from tests.rigs import oci
from tests.rigs.internet import sh
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

COMPOSE = CHECKOUT / ".venv/compose/bin/docker-compose"

_PACKAGES = "docker.io", "containerd", "runc", "tini"
_NEWER_PACKAGES = "docker.io", "docker-cli"  # Debian 13's, which run on the others from Debian 12
_TIMEOUT = 300

# A containerd that dockerd started would make /opt/containerd on the host.
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""
_START = """
mount -t tmpfs tmpfs /run
ip link set lo up
containerd --config containerd.toml &
dockerd --config-file daemon.json --containerd /run/containerd/containerd.sock &
wait $!
"""


class Docker:
    def __init__(self, folder, socket, engine):
        self.folder = folder
        self.env = {
            "DOCKER_HOST": f"unix://{socket}",
            "DOCKER_CONFIG": str(folder / "client"),
            "PATH": f"{engine}/usr/bin:{engine}/usr/sbin:{os.environ['PATH']}",
        }
        """What `docker` and `docker-compose` need, on top of our own environment."""

    def run(self, *arguments, env=None, **options):
        """Run `docker` with these arguments, whatever comes of it."""
        usual = {"capture_output": True, "text": True, "timeout": _TIMEOUT}
        if "input" not in options:
            usual["stdin"] = subprocess.DEVNULL
        env = os.environ | self.env | (env or {})
        return subprocess.run(["docker", *map(str, arguments)], env=env, **usual | options)

    def output(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def load(self, images):
        """Take in `oci.Image`s, by their tags."""
        archive = oci.write_docker_archive(self.folder / "images.tar", images)
        self.output("load", "--input", archive)
        archive.unlink()


@contextmanager
def running_docker(folder, *, newer=False, nameserver=None):
    """Docker 20.10, or the `newer` 26.

    With a `nameserver`, it shares this thread's network namespace, which must be sealed.
    """
    assert not (nameserver and sh("ip route show default")), "this namespace has a way out"
    folder.mkdir(parents=True, exist_ok=True)
    # The socket is elsewhere, since its path must be short.
    with tempfile.TemporaryDirectory(prefix="docker-") as short, (folder / "log").open("w") as log:
        docker, cgroup = Docker(folder, f"{short}/socket", unpacked_engine(newer)), Path(short).name
        settings = {"dns": [nameserver]} if nameserver else {}
        settings |= {} if newer else {"deprecated-key-path": str(folder / "key.json")}
        _configure(docker, cgroup, settings)
        unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        unshare += [] if nameserver else ["--net"]
        env = {"PATH": f"{docker.env['PATH']}:/usr/sbin:/sbin"}
        with tethered_process_group() as group:
            engine = subprocess.Popen(
                [*unshare, "sh", "-ec", _START],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=env,
                process_group=group,
            )

            def answers():
                assert engine.poll() is None, (folder / "log").read_text()
                return docker.run("version").returncode == 0

            try:
                eventually(answers)
                yield docker
            finally:
                engine.kill()
                engine.wait(_TIMEOUT)
                eventually(lambda: _remove_cgroups(cgroup))


def _configure(docker, cgroup, settings):
    folder = docker.folder
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder))
    daemon = {
        "hosts": [docker.env["DOCKER_HOST"]],
        "data-root": str(folder / "data"),
        "cgroup-parent": cgroup,  # relative, so that any limit on the tests holds for containers
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
    }
    (folder / "daemon.json").write_text(json.dumps(daemon | settings))
    (plugins := folder / "client/cli-plugins").mkdir(parents=True)
    (plugins / COMPOSE.name).symlink_to(COMPOSE)


def _remove_cgroups(name):
    """Whether they are all gone, which they cannot be until their processes are."""
    found = [Path(at) for at, _, _ in os.walk("/sys/fs/cgroup") if name in Path(at).parts]
    for each in reversed(found):
        with suppress(OSError):
            each.rmdir()
    return not any(each.exists() for each in found)


def unpacked_engine(newer):
    """Unpacked, because installing them would start an engine on the host."""

    def build(folder):
        archive = open_archive(folder.parent / "apt")
        for name in _PACKAGES:
            unpack(archive.download(name, folder.parent), folder)
        if newer:
            (scratch := folder.parent / "newer").mkdir()
            sources = archive.sources.read_text().replace(f" {archive.codename}", " trixie")
            (scratch / "sources.list").write_text(sources)
            archive = open_archive(scratch / "apt", scratch / "sources.list")
            for name in _NEWER_PACKAGES:
                unpack(archive.download(name, scratch), folder)

    name = "test-newer-docker" if newer else "test-docker"
    return build_once(cache_from_environment() / entry_name(name, 1), build)
