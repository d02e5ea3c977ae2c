"""A task's Compose project, put together as Harbor's Docker environment does."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import yaml
from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.models.trial.config import ServiceVolumeConfig

from aenv_broker.errors import local_file_errors
from aenv_broker.home import cache_from_environment
from aenv_client import Fleet, Operation, Template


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

    def build(self, fleet: Fleet, **options: Any) -> Operation[Template]:
        with ExitStack() as undo:
            scratch = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="aenv-")))

            def overlay(name: str, services: Mapping[str, object]) -> Path:
                (file := scratch / f"{name}.json").write_text(json.dumps({"services": services}))
                return file

            files = [
                overlay("harbor", {MAIN_SERVICE_NAME: self.limits}),
                COMPOSE_PREBUILT_PATH if self.is_prebuilt else COMPOSE_BUILD_PATH,
                *self.files,
                overlay("settings", {MAIN_SERVICE_NAME: self.settings}),
                overlay("network", _on_one_network(self.files) if self.is_restricted else {}),
            ]
            build = fleet.build_compose(
                files, service=MAIN_SERVICE_NAME, folder=self.folder, env=self.variables, **options
            )
            kept = undo.pop_all()  # the build may outlast the trial that began it
            build.then(lambda _: kept.close())
            return build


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
            written = yaml.load(file.read_bytes(), yaml.BaseLoader) or {}  # which takes any tag
            for name, keys in written.get("services", {}).items():
                services.setdefault(name, {}).update(keys)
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
