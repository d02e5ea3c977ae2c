"""A task's Compose project, put together as Harbor's Docker environment does."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.models.trial.config import ServiceVolumeConfig

from aenv_broker.errors import local_file_errors
from aenv_broker.home import cache_from_environment
from aenv_client import Fleet, Operation, Template
from aenv_client.templates import load_compose_yaml, read_compose_file


class MemoryLimits(NamedTuple):
    """0 stands for none."""

    main_mb: int
    others_mb: int


@dataclass(frozen=True)
class Project:
    folder: Path
    files: Sequence[Path]
    """The task's, and then the job's."""
    variables: Mapping[str, str]
    is_prebuilt: bool
    limits: Mapping[str, object]
    """Keys of `main` that the files may override."""
    settings: Mapping[str, object]
    """Keys of `main` that override the files."""
    is_restricted: bool
    """At some time it has less than the public network."""

    def identity(self) -> object:
        """What makes its template differ from others of the same folder."""
        with local_file_errors("cannot read the Compose file"):
            texts = [file.read_text(errors="replace") for file in self.files]
        words = {*re.findall(r"\w+", "\n".join(texts))}
        return self, texts, sorted(each for each in os.environ.items() if each[0] in words)

    def memory_limits(self) -> MemoryLimits:
        """It blocks, while Docker Compose reads the files."""
        with self._written() as files:
            read = read_compose_file(files, self.folder, self.variables, MAIN_SERVICE_NAME)
        sizes = {name: -(-s.memory_bytes >> 20) for name, s in read.project.services.items()}
        return MemoryLimits(sizes.pop(MAIN_SERVICE_NAME), sum(sizes.values()))

    def build(self, fleet: Fleet, **options: Any) -> Operation[Template]:
        with ExitStack() as undo:
            files = undo.enter_context(self._written())
            build = fleet.build_compose(
                files, service=MAIN_SERVICE_NAME, folder=self.folder, env=self.variables, **options
            )
            kept = undo.pop_all()  # the build may outlast the trial that began it
            build.then(lambda _: kept.close())
            return build

    @contextmanager
    def _written(self) -> Iterator[list[Path]]:
        with tempfile.TemporaryDirectory(prefix="aenv-") as scratch:

            def overlay(name: str, services: Mapping[str, object]) -> Path:
                (file := Path(scratch, f"{name}.json")).write_text(
                    json.dumps({"services": services})
                )
                return file

            yield [
                overlay("harbor", {MAIN_SERVICE_NAME: self.limits}),
                COMPOSE_PREBUILT_PATH if self.is_prebuilt else COMPOSE_BUILD_PATH,
                *self.files,
                overlay("settings", {MAIN_SERVICE_NAME: self.settings}),
                overlay("network", _on_one_network(self.files) if self.is_restricted else {}),
            ]


def log_mounts(targets: Sequence[str]) -> list[ServiceVolumeConfig]:
    """Of empty folders that any user can write to. A trial's own would give each trial a boot."""
    mounts = []
    with local_file_errors("cannot make the folders that stand for Harbor's logs"):
        (private := cache_from_environment() / "harbor-logs").mkdir(0o700, True, exist_ok=True)
        for target in targets:
            (source := private / target.replace("/", "-").strip("-")).mkdir(exist_ok=True)
            source.chmod(0o777)
            mounts.append(ServiceVolumeConfig(type="bind", source=str(source), target=target))
    return mounts


def _on_one_network(files: Sequence[Path]) -> dict[str, object]:
    """Harbor has those that name no network share its firewall's, so they can meet on localhost."""
    services: dict[str, dict[str, Any]] = {MAIN_SERVICE_NAME: {}}
    try:
        for file in files:
            written = load_compose_yaml(file.read_bytes()) or {}
            for name, keys in written.get("services", {}).items():
                services.setdefault(name, {}).update(keys or {})
        needs = {name: keys.get("depends_on", ()) for name, keys in services.items()}
        first, *others = (
            name
            for name in TopologicalSorter(needs).static_order()
            if name in services and services[name].keys().isdisjoint(("networks", "network_mode"))
        )
    except (yaml.YAMLError, CycleError, AttributeError, TypeError, ValueError):
        return {}  # all have networks of their own, or Compose will say what is wrong
    shared = {"network_mode": f"service:{first}"}
    return {first: {"networks": {"default": {"aliases": others}}}, **dict.fromkeys(others, shared)}
