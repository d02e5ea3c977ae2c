"""The services of docker-compose.yml without their containers: a volume is just a folder."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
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


def reply_to_plain_text(host, port):
    """What an HTTP server or Redis says, unless it is only that it wants TLS."""
    reply = b""
    with socket.create_connection((host, port), 60) as connection, suppress(ConnectionResetError):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        reply = connection.recv(4096)
    is_alert = reply.startswith(b"\x15")
    return b"" if is_alert or b"HTTP request to an HTTPS server" in reply else reply


class Compose:
    def __init__(self, folder, undo, *address):
        subprocess.run([CHECKOUT / "deploy/new-secrets.sh", *address], cwd=folder, check=True)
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

    def up(self, *names):
        """These or else all, each once those that it depends on are healthy."""
        declared = {k: v for k, v in self.declared().items() if k in names or not names}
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

    def _with_files_bound(self, folder, declared):
        """Copies them from tls/ to below `folder`, and has the service look there."""
        mounts = declared.get("volumes", ())
        text = json.dumps(declared | {"volumes": [v for v in mounts if v["type"] == "volume"]})
        files = {Path(v["target"]): Path(v["source"]).name for v in mounts if v["type"] == "bind"}
        for parent in {target.parent for target in files}:
            Path(f"{folder}{parent}").mkdir(parents=True)
            text = text.replace(str(parent), f"{folder}{parent}")
        for target, name in files.items():
            shutil.copy(self._folder / "tls" / name, f"{folder}{target}")
        return json.loads(text)

    def _start(self, name, declared):
        folder = self._folder / name
        declared = self._with_files_bound(folder, declared)
        volumes = {v["target"]: folder / v["source"] for v in declared["volumes"]}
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
