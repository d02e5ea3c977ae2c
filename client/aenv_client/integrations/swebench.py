"""`mini-extra swebench` on aenv: `python -m aenv_client.integrations.swebench`, with its options.

That runner names an instance's image only to the environments that it ships with, and records any
failure as an empty patch, which is graded as wrong and never tried again. This mends both.
"""

import json
from pathlib import Path
from typing import Any

from minisweagent.run.benchmarks import swebench

from aenv_client.integrations._losses import EpisodeLost
from aenv_client.integrations.mini_swe_agent import AenvEnvironment

_run_instance = swebench.process_instance


def _run_on_aenv(
    instance: dict[str, Any], output_dir: Path, config: dict[str, Any], progress_manager: Any
) -> None:
    environment = config.get("environment", {}) | {
        "environment_class": f"{AenvEnvironment.__module__}.{AenvEnvironment.__name__}",
        "image": swebench.get_swebench_docker_image_name(instance),
    }
    _run_instance(instance, output_dir, config | {"environment": environment}, progress_manager)
    name = instance["instance_id"]
    if not _had_its_chance(output_dir / name / f"{name}.traj.json"):
        swebench.remove_from_preds_file(output_dir / "preds.json", name)


def _had_its_chance(trajectory: Path) -> bool:
    if not trajectory.exists():  # the environment never started
        return False
    status: str | None = json.loads(trajectory.read_bytes())["info"]["exit_status"]
    return status != EpisodeLost.__name__


if __name__ == "__main__":
    swebench.process_instance = _run_on_aenv
    swebench.app()
