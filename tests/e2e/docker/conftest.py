"""One image, built and running both under a real Docker engine and on a node."""

import io
import os
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from aenv_client import Fleet, Sandbox
from tests.rigs import debian, oci, targets
from tests.rigs.docker import Docker, running_docker

_DOCKERFILE = """
FROM {stock}
RUN ["/probe", "/seen/root"]
RUN {resolve} localhost > /seen/localhost
USER app
RUN ["/probe", "/seen/app"]
USER root
VOLUME /volume/built
"""
_ACCOUNTS = {
    "etc/passwd": "app:x:1000:1000::/home/app:/bin/sh\n",
    "etc/group": "app:x:1000:\nteam:x:1001:app\nothers:x:1002:\n",
    "etc/shadow": "app:*:::::::\n",
}


@dataclass
class Pair:
    image: str
    resolve: str
    """A command that fails unless its argument resolves."""
    docker: Docker
    container: str
    fleet: Fleet
    box: Sandbox


@pytest.fixture(scope="session")
def docker(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("a Docker engine needs root")
    with running_docker(tmp_path_factory.mktemp("docker")) as docker:
        yield docker


@pytest.fixture(scope="session")
def fleet(docker, tmp_path_factory):
    with targets.qemu(tmp_path_factory.mktemp("node")) as target:
        yield target.fleet


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    program, source = (
        tmp_path_factory.mktemp("probe") / "probe",
        Path(__file__).with_name("probe.c"),
    )
    flags = "-static", "-D_GNU_SOURCE", "-Wall", "-Wextra"
    subprocess.run(["cc", *flags, "-o", program, source], check=True, timeout=300)
    return program


@pytest.fixture(scope="session", params=["busybox", pytest.param("debian", marks=pytest.mark.long)])
def pair(request, docker, fleet, probe, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("image")
    stock = _with_probe(debian.stock("sudo") if name == "debian" else oci.busybox_image(), probe)
    resolve = "getent ahosts" if name == "debian" else "ping -c 1"
    (context := folder / "context").mkdir()
    (context / "Dockerfile").write_text(_DOCKERFILE.format(stock=f"{name}:stock", resolve=resolve))

    docker.load({f"{name}:stock": stock})
    docker.output("build", "--tag", name, context, env={"DOCKER_BUILDKIT": "1"})
    container = docker.output("run", "--detach", "--memory=256m", name, "sleep", "inf").strip()

    fleet.pull(f"oci:{oci.write_layout(folder / 'layout', stock)}", name=f"{name}:stock").get()
    fleet.build(context, name=name).get()
    return Pair(name, resolve, docker, container, fleet, fleet.create(name).get())


def _read(image, path):
    with tarfile.open(fileobj=io.BytesIO(image.layers[0].tar)) as tar:
        found = [each for each in tar if each.name.removeprefix("./") == path]
        return tar.extractfile(found[0]).read() if found else b""


def _with_probe(image, probe):
    accounts = (
        oci.file(path, _read(image, path) + lines.encode()) for path, lines in _ACCOUNTS.items()
    )
    additions = oci.layer(
        *accounts,
        oci.file("etc/hosts"),
        oci.file("etc/sudoers.d/app", "app ALL=NOPASSWD: ALL\n", mode=0o440),
        oci.folder("home/app", uid=1000, gid=1000),
        oci.folder("seen", 0o1777),
        oci.file("probe", probe.read_bytes(), mode=0o755),
    )
    return image.with_layers(additions, volumes={"/volume/pulled": {}})
