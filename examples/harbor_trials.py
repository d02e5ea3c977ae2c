"""Two scripted agents try the Harbor task in harbor_task/. One mends the bug; one moves it.

It needs `aenv up`, and no model.
"""

import asyncio
import tempfile
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

TASK = Path(__file__).with_name("harbor_task")
ON_AENV = EnvironmentConfig(import_path="aenv_client.integrations.harbor:AenvEnvironment")
RULES = {
    "right": "$1 % 4 == 0 && $1 % 100 != 0 || $1 % 400 == 0",
    "wrong": "$1 % 4 == 0 && $1 % 100 != 0",
}


class ScriptedAgent(BaseAgent):
    """Its model's name picks the rule that it writes."""

    @staticmethod
    def name() -> str:
        return "scripted"

    def version(self) -> str:
        return "1"

    async def setup(self, environment: BaseEnvironment) -> None:
        """It has nothing to install."""

    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        script = (
            f"#!/bin/bash\nif (({RULES[str(self.model_name)]})); then echo yes; else echo no; fi"
        )
        await environment.exec('echo "$SCRIPT" >leap', env={"SCRIPT": script})


async def attempt(rule: str, folder: Path) -> str:
    agent = AgentConfig(import_path="__main__:ScriptedAgent", model_name=rule)
    task = TaskConfig(path=TASK)
    config = TrialConfig(task=task, agent=agent, environment=ON_AENV, trials_dir=folder)
    result = await (await Trial.create(config)).run()
    if error := result.exception_info:
        return f"{rule}: {error.exception_type}: {error.exception_message}"
    return f"{rule}: {result.verifier_result and result.verifier_result.rewards}"


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(*await asyncio.gather(*(attempt(rule, Path(folder)) for rule in RULES)), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
