"""Stand-ins for the public images that the Dockerfile and docker-compose.yml start from.

Each has what our files rely on in the real one: its program, its user and its folders.
"""

import os
import shutil

import pytest

from tests.rigs import debian
from tests.rigs.paths import CHECKOUT

_REDIS = """
FROM debian:12
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server
RUN install --directory --owner redis /data
VOLUME /data
"""
_MICROMAMBA = """
FROM debian:12
ENV MAMBA_USER=mambauser MAMBA_ROOT_PREFIX=/opt/conda
RUN useradd --create-home --uid 57439 mambauser \\
    && install --directory --owner mambauser /opt/conda /opt/conda/conda-meta
COPY micromamba /usr/bin/
USER mambauser
"""


def load(docker, settings):
    """`settings` is a layer that all of them get."""
    folders = f"{os.environ['PATH']}:{CHECKOUT}/.venv/micromamba/bin"
    if not (micromamba := shutil.which("micromamba", path=folders)):
        pytest.skip("micromamba is not installed")
    docker.load({"debian:12": debian.stock().with_layers(settings)})
    (context := docker.folder / "context").mkdir(exist_ok=True)
    shutil.copy(micromamba, context)
    for tag, dockerfile in ("redis:7", _REDIS), ("mambaorg/micromamba:2", _MICROMAMBA):
        (context / "Dockerfile").write_text(dockerfile)
        docker.output("build", "--tag", tag, context, env={"DOCKER_BUILDKIT": "0"})
