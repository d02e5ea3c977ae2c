"""mini-swe-agent mends a bug twice, with scripted replies: once rightly and once wrongly.

Each submission is graded in a fresh sandbox. It needs `aenv up`, and no model.
"""

from pathlib import Path

from minisweagent.agents.default import DefaultAgent
from minisweagent.models.test_models import DeterministicModel, make_output

from aenv_client.integrations.mini_swe_agent import AenvEnvironment

TASK = Path(__file__).with_name("harbor_task")
RULES = {
    "right": "$1 % 4 == 0 && $1 % 100 != 0 || $1 % 400 == 0",
    "wrong": "$1 % 4 == 0 && $1 % 100 != 0",
}


def new_environment() -> AenvEnvironment:
    dockerfile = TASK / "environment" / "Dockerfile"
    return AenvEnvironment(dockerfile=dockerfile, memory_mb=256, egress="closed", user="dev")


def attempt(rule: str) -> str:
    commands = (
        "./leap 1900",
        f"echo '#!/bin/bash\nif (({rule})); then echo yes; else echo no; fi' >leap",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat leap",
    )
    replies = [make_output("", [{"command": command}], cost=0) for command in commands]
    with new_environment() as environment:
        agent = DefaultAgent(
            DeterministicModel(outputs=replies),
            environment,
            system_template="You have a shell on {{system}} {{machine}}.",
            instance_template="{{task}}",
        )
        return str(agent.run((TASK / "instruction.md").read_text())["submission"])


def grade(submission: str) -> float:
    with new_environment() as environment:
        box = environment.sandbox
        box.write_file("/app/leap", submission, mode=0o755).get()
        box.exec(["mkdir", "-p", "/logs/verifier"]).get()
        box.exec(["bash"], stdin=(TASK / "tests" / "test.sh").read_bytes()).get()
        return float(box.read_file("/logs/verifier/reward.txt").get())


if __name__ == "__main__":
    for name, rule in RULES.items():
        print(f"{name}: reward {grade(attempt(rule))}")
