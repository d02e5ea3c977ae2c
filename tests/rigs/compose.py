"""The services of docker-compose.yml without their containers: a volume is just a folder."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from aenv_broker.home import cache_from_environment
from aenv_workers.system.sockets import claim_port
from tests.rigs.embedded import LOOPBACK_IMAGES, Embedded
from tests.rigs.paths import CHECKOUT
from tests.rigs.services import PATH, Service

_PORTS = ("REDIS_PORT", "S3_PORT", "DATA_PORT", "GATEWAY_PORT", "FLOWER_PORT")


def compose_config(env_file, **variables):
    if not (program := shutil.which("docker-compose", path=PATH)):
        pytest.skip("docker-compose is not installed: see scripts/setup.sh")
    files = "--file", CHECKOUT / "docker-compose.yml", "--env-file", env_file
    return subprocess.run(
        [program, *files, "config", "--format", "json"],
        env={"PATH": os.defpath, "HOME": str(env_file.parent), **variables},
        capture_output=True,
        text=True,
        timeout=60,
    )


class Compose:
    def __init__(self, folder, undo):
        subprocess.run([CHECKOUT / "deploy/new-secrets.sh"], cwd=folder, check=True)
        self.secrets = dict(line.split("=") for line in (folder / ".env").read_text().split())
        self.ports = {name: str(claim_port(0, undo)) for name in _PORTS}
        self.redis_url = "redis://:{REDIS_PASSWORD}@127.0.0.1:{REDIS_PORT}/0".format(
            **self.secrets, **self.ports
        )
        self.running = {}
        self._health_checks = {}
        self._folder = folder
        self._undo = undo

    def declared(self, **variables):
        variables = self.ports | {"GUEST_NETWORK": "false"} | variables
        done = compose_config(self._folder / ".env", **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.replace("$$", "$"))["services"]

    def up(self):
        """All of them, each once those that it depends on are healthy."""
        declared = self.declared()
        for name in sorted(declared, key=lambda name: len(declared[name].get("depends_on", ()))):
            for needed in declared[name].get("depends_on", ()):
                self.await_health(needed)
            self._start(name, declared[name])
        for name in declared:
            self.await_health(name)

    def join(self, node):
        """Start the worker of another host."""
        port = str(claim_port(0, self._undo))
        self._start(node, self.declared(NODE_ID=node, DATA_PORT=port)["worker"])

    def await_health(self, name):
        self.running[name].until(lambda: self.is_healthy(name), interval=1)

    def is_healthy(self, name):
        kind, script = self._health_checks[name]
        assert kind == "CMD-SHELL"
        service = self.running[name]
        options = {"env": service.environment, "cwd": service.log.parent, "capture_output": True}
        return subprocess.run(script, shell=True, timeout=120, **options).returncode == 0

    def _start(self, name, declared):
        folder = self._folder / name
        volumes = {v["target"]: folder / v["source"] for v in declared.get("volumes", ())}
        for volume in volumes.values():
            volume.mkdir(parents=True)

        def outside(value):
            return str(volumes.get(value, value))

        environment = {key: outside(value) for key, value in declared["environment"].items()}
        if declared["command"] == ["aenv", "worker"]:
            assert environment["AENV_NETWORK_ENABLED"] == "false"  # see tests/conftest.py
            environment["AENV_CACHE"] = str(cache_from_environment())
            home = Path(environment["AENV_HOME"])
            node = {"vmm": "qemu", "default_resources": {"memory_mb": 256}}
            node |= {"labels": {"name": environment["AENV_NODE_ID"]}, "release_after_seconds": 3600}
            settings = {"images": LOOPBACK_IMAGES, "node": node}
            (home / "agentenv.yaml").write_text(yaml.safe_dump(settings))
            self._undo.callback(Embedded(home).output, "down")  # in case it is killed
        command = list(map(outside, declared["command"]))
        cwd = volumes.get(declared.get("working_dir"))
        self.running[name] = Service(folder, command, environment, self._undo, cwd)
        self._health_checks[name] = declared["healthcheck"]["test"]
