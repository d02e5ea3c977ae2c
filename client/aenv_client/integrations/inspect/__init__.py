"""Inspect's samples, run in microVMs.

inspect eval task.py --sandbox aenv

Inspect loads this for everyone who has aenv installed. So it uses only what every release of
Inspect has, and leaves the client unimported until a task chooses aenv.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from inspect_ai.util import SandboxEnvironment, sandboxenv

if TYPE_CHECKING:
    from aenv_client.integrations.inspect._config import Config
    from aenv_client.integrations.inspect._run import Run

_COMPOSE_FILES = "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"


@sandboxenv(name="aenv")
class AenvProvider(SandboxEnvironment):
    """What it gives a sample is an `environment.AenvEnvironment` for each service."""

    @classmethod
    def config_files(cls) -> list[str]:
        return [*_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    async def task_init_environment(
        cls, config: "Config", metadata: dict[str, str]
    ) -> dict[str, str]:
        """The only sight of each sample's variables before the first sample is run."""
        await _this_run().check(cls._found(config), metadata)
        return {}

    @classmethod
    async def task_init(cls, task_name: str, config: "Config") -> None:
        await _this_run().prepare(cls._found(config))

    @classmethod
    async def sample_init(
        cls, task_name: str, config: "Config", metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return await _this_run().begin_sample(task_name, cls._found(config), metadata)

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: "Config",
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        await next(iter(environments.values())).sample_cleanup(
            task_name, config, environments, interrupted
        )

    @classmethod
    async def task_cleanup(cls, task_name: str, config: "Config", cleanup: bool) -> None:
        await _this_run().end(keep=not cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        await _this_run().delete_leftovers(id)

    @classmethod
    def _found(cls, config: "Config") -> "Config":
        """Inspect has looked in the task's folder. Like Docker's provider, look in this one."""
        present = (name for name in cls.config_files() if Path(name).is_file())
        return next(present, None) if config is None else config


@cache
def _this_run() -> "Run":
    """Inspect allows a process only one at a time."""
    from aenv_client.integrations.inspect._run import Run

    return Run()
