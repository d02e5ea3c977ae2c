"""What can be checked of the Dockerfile, the compose file and the units without a fleet."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml

from tests.rigs.compose import compose_config
from tests.rigs.embedded import AENV
from tests.rigs.paths import CHECKOUT


def test_compose_has_no_default_for_a_secret(tmp_path):
    subprocess.run([CHECKOUT / "deploy/new-secrets.sh"], cwd=tmp_path, check=True)
    lines = (env_file := tmp_path / ".env").read_text().splitlines()
    assert env_file.stat().st_mode & 0o777 == 0o600
    assert len({line[-40:] for line in lines}) == 4
    assert subprocess.run([CHECKOUT / "deploy/new-secrets.sh"], cwd=tmp_path).returncode
    assert env_file.read_text().splitlines() == lines
    assert compose_config(env_file).returncode == 0
    for line in lines:
        env_file.write_text("\n".join(other for other in lines if other != line))
        refused = compose_config(env_file)
        assert refused.returncode and line.partition("=")[0] in refused.stderr


def test_the_image_has_what_a_node_needs():
    dockerfile = (CHECKOUT / "Dockerfile").read_text()
    services = yaml.safe_load((CHECKOUT / "docker-compose.yml").read_text())["services"].values()
    targets = {service["build"]["target"] for service in services if "build" in service}
    assert targets == set(re.findall(r"^FROM \S+ AS (\S+)", dockerfile, re.M))

    wheel = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    folders = {package.split("/")[0] for package in wheel["targets"]["wheel"]["packages"]}
    assert folders == set(re.findall(r"^COPY (\w+) \1$", dockerfile, re.M))

    packages = re.search(
        r"^packages=\((.*?)\)", (CHECKOUT / "scripts/setup.sh").read_text(), re.M | re.S
    )
    assert set(packages[1].split()) - set(dockerfile.split()) == {"git"}


@pytest.mark.parametrize("part", ["worker", "runner", "gateway", "flower"])
def test_systemd_accepts_the_unit(part, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    text = (CHECKOUT / f"deploy/systemd/aenv-{part}.service").read_text()
    assert f"ExecStart=/opt/aenv/bin/aenv {part}\n" in text
    (unit := tmp_path / f"aenv-{part}.service").write_text(text.replace("/opt/aenv", sys.prefix))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", unit]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("login", [{}, {"FLOWER_BASIC_AUTH": "aenv:"}], ids=["none", "empty"])
def test_flower_does_not_start_without_a_login(login, tmp_path):
    environment = {
        "AENV_REDIS_URL": "redis://:unused@127.0.0.1:1",
        "AENV_HOME": str(tmp_path),
        **login,
    }
    done = subprocess.run(
        [AENV, "flower"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1 and "set FLOWER_BASIC_AUTH" in done.stderr
