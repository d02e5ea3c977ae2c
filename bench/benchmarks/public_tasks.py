"""Harbor's oracle agent on public tasks, under Docker and under aenv. Run it with `python -m`.

Neither side has a way out, so both get the same offline copy of each task: its base images become
one Debian image that has the packages already, and in which installers do nothing.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.client.integrations.conftest import PROGRAMS, SWITCHES, Frameworks
from tests.rigs import debian, oci
from tests.rigs.docker import running_docker
from tests.rigs.networked import networked_node

_IMAGE = "offline:1"
_PACKAGES = """acl curl dos2unix gcc git gnupg jq libc6-dev openssl p7zip-full procps python3-bs4
python3-flask python3-flask-cors python3-pandas python3-pytest python3-requests python-is-python3
sqlite3 unzip xxd"""
_UV = """#!/bin/bash
[[ $0 == *uvx ]] || { [[ $1 == run ]] && shift; } || exit 0
kept=()
while (($#)); do
    case $1 in --with | --ctrf) shift ;; *) kept+=("$1") ;; esac
    shift
done
[[ ${kept[0]} == *.py ]] && exec python "${kept[@]}"
exec "${kept[@]}"
"""
_OFFLINE = {
    r"^FROM \S+": f"FROM {_IMAGE}",
    r"image: python:\S+": f"image: {_IMAGE}",
    r"^(curl .*/uv/.*install\.sh.*|source .*/bin/(env|activate)|python3 -m venv .*)$": ":",
}
_CONVERT = """
import sys, pathlib, harbor.mappers.terminal_bench as mappers
mappers.TerminalBenchMapper().map(*map(pathlib.Path, sys.argv[1:]))
"""
_HOURS = 3


def _image() -> oci.Image:
    tools = dict.fromkeys(("apt", "apt-get", "pip", "pip3"), "#!/bin/sh\n")
    tools |= {"uv": _UV, "uvx": _UV}
    files = (oci.file(f"usr/local/bin/{name}", text, mode=0o755) for name, text in tools.items())
    layer = oci.layer(oci.folder("app"), *files)
    return debian.stock(*_PACKAGES.split()).with_layers(layer, workdir="/app")


def _copy_offline(sources: list[Path], tasks: Path) -> None:
    with tempfile.TemporaryDirectory() as terminal_bench:
        for source in sources:
            parent = tasks if (source / "task.toml").exists() else Path(terminal_bench)
            shutil.copytree(source, parent / source.name)
        _run(["python", "-c", _CONVERT, terminal_bench, tasks], dict(os.environ))
        for original in Path(terminal_bench).glob("*/docker-compose.yaml"):
            _restore_volumes(original, tasks / original.parent.name / "environment" / original.name)
    for name in "Dockerfile", "docker-compose.yaml", "test.sh":
        for file in tasks.rglob(name):
            text = file.read_text()
            for pattern, offline in _OFFLINE.items():
                text = re.sub(pattern, offline, text, flags=re.MULTILINE)
            file.write_text(text)


def _restore_volumes(original: Path, converted: Path) -> None:
    """Harbor's conversion drops those of the agent's service, and then the solution fails."""
    volumes = yaml.safe_load(original.read_text())["services"]["client"].get("volumes", [])
    if (own := [each for each in volumes if "T_BENCH" not in each]) and converted.exists():
        project = yaml.safe_load(converted.read_text())
        project["services"]["main"]["volumes"] = own
        converted.write_text(yaml.safe_dump(project))


def _run(command: list[str | Path], env: dict[str, str]) -> None:
    program, *arguments = command
    subprocess.run(
        [PROGRAMS / program, *arguments], env=env | SWITCHES, check=True, timeout=_HOURS * 3600
    )


def _harbor(folder: Path, job: str) -> list[str | Path]:
    return [
        *("harbor", "run", "--agent", "oracle", "--path", folder / "tasks", "--quiet", "--yes"),
        *("--jobs-dir", folder, "--job-name", job, "--n-concurrent", "2"),
        *("--override-cpus", "1", "--override-memory-mb", "2048"),  # converted tasks state neither
        *("--timeout-multiplier", "4"),  # for emulated guests
    ]


def _on_docker(folder: Path, scratch: Path) -> None:
    with running_docker(scratch / "docker") as docker:
        docker.load({_IMAGE: _image()})
        _run(_harbor(folder, "docker"), os.environ | docker.env | {"HOME": str(scratch)})


def _on_aenv(folder: Path, scratch: Path) -> None:
    layout = oci.write_layout(scratch / "image", _image())
    with networked_node("qemu", scratch) as target:
        target.fleet.pull(f"oci:{layout}", name=_IMAGE).get()
        adapter = "--env", "aenv_client.integrations.harbor:AenvEnvironment"
        _run([*_harbor(folder, "aenv"), *adapter], Frameworks(target, scratch).env)


def _outcomes(job: Path) -> dict[str, object]:
    """Each task's rewards, or the error that left it without any."""
    trials = (json.loads(file.read_text()) for file in job.glob("*/result.json"))
    return {
        trial["task_name"]: (trial["verifier_result"] or {}).get("rewards")
        or (trial["exception_info"] or {}).get("exception_type")
        for trial in trials
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the jobs; one that is there is not rerun")
    parser.add_argument("tasks", type=Path, nargs="+", help="Harbor or Terminal-Bench task folders")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (folder / "tasks").exists():
        _copy_offline(options.tasks, folder / "tasks")
    for job, run in ("docker", _on_docker), ("aenv", _on_aenv):
        if not (folder / job).exists():
            with tempfile.TemporaryDirectory() as scratch:
                run(folder, Path(scratch))
    docker, aenv = _outcomes(folder / "docker"), _outcomes(folder / "aenv")
    for name in sorted(docker):
        print(f"{name}: {docker[name]} under Docker, {aenv.get(name)} under aenv")
    same = sum(isinstance(docker[name], dict) and docker[name] == aenv.get(name) for name in docker)
    print(f"{same} of {len(options.tasks)} tasks have the same rewards")
    raise SystemExit(same != len(options.tasks))


if __name__ == "__main__":
    main()
