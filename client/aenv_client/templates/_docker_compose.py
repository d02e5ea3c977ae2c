"""Running Docker Compose as the parser of its files, and loading the YAML of its dialect."""

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from aenv_broker.errors import InvalidRequest, SetupError, local_file_errors
from aenv_broker.home import user_home
from aenv_broker.text import printable

_SECONDS = 120


class _Loader(yaml.SafeLoader):
    """It passes over a tag that it does not know: Compose's own, or the one that `=` implies."""

    def construct_untagged(self, _: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_multi_constructor("", _Loader.construct_untagged)


def load_compose_yaml(text: bytes) -> Any:
    return yaml.load(text, _Loader)


def resolved(files: Sequence[Path], folder: Path | None, env: dict[str, str], option: str) -> bytes:
    """What `docker compose config` prints with that option."""
    with local_file_errors("cannot read the Compose file"):
        for file in files:
            file.open("rb").close()
    options = [f"--project-directory={folder or files[0].parent}", *(f"--file={f}" for f in files)]
    command = [*_compose_command(), *options, "config", option]
    if not re.search("[A-Za-z0-9]", (folder or files[0].parent).name):  # which names the project
        env = {"COMPOSE_PROJECT_NAME": "aenv", **env}
    try:
        # Its plug-ins are this user's, whatever HOME the file is given.
        done = _run(command, {"DOCKER_CONFIG": str(user_home() / ".docker"), **env})
    except subprocess.TimeoutExpired:
        raise InvalidRequest(
            f"{files[0]}: Docker Compose did not read it in {_SECONDS} s"
        ) from None
    if done.returncode:
        said = printable(done.stderr[-2000:].decode(errors="replace")).strip()
        raise InvalidRequest(f"{files[0]}: {said}")
    return done.stdout


def _compose_command() -> list[str]:
    """scripts/setup.sh puts one in the Python environment."""
    ours = Path(sys.prefix, "compose/bin/docker-compose")
    for program, *words in ([str(ours)], ["docker", "compose"], ["docker-compose"]):
        if path := shutil.which(program):
            version = _run([path, *words, "version", "--short"], None)
            if not version.returncode and not version.stdout.startswith(b"1."):
                return [path, *words]
    raise SetupError(
        "reading a Compose file takes Docker Compose 2 or later on this machine, though no Docker "
        "engine: install the `docker compose` plug-in, or conda-forge's docker-compose"
    )


def _run(command: list[str], env: dict[str, str] | None) -> subprocess.CompletedProcess[bytes]:
    nothing = subprocess.DEVNULL
    return subprocess.run(command, env=env, stdin=nothing, capture_output=True, timeout=_SECONDS)
