"""The same three calls on Docker, through its engine's API, if one is running."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from aenv_bench.series import Series
from aenv_broker.errors import SetupError
from aenv_broker.models import new_id
from aenv_workers.system.native import compile_c

_SECONDS = 120


class Docker:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        self.image = new_id("aenv-bench")

    def take_turn(self, create: Series, run: Series, remove: Series) -> None:
        with create.lap():
            made = self.call(
                "POST", "/containers/create", json={"Image": self.image, "Cmd": ["/idle"]}
            )
            container = f"/containers/{made.json()['Id']}"
            self.call("POST", f"{container}/start")
        with run.lap():
            command = {"Cmd": ["/idle", "exit"], "AttachStdout": True}
            made = self.call("POST", f"{container}/exec", json=command)
            self.call("POST", f"/exec/{made.json()['Id']}/start", json={})
        with remove.lap():
            self.call("DELETE", container, params={"force": True})

    def call(self, method: str, path: str, **options: Any) -> httpx.Response:
        if not (response := self._client.request(method, path, **options)).is_success:
            raise SetupError(f"Docker refused {method} {path}: {response.text[:300]}")
        return response


@contextmanager
def local_docker(scratch: Path) -> Iterator[Docker | None]:
    """It imports an image of one small program, and removes that afterwards."""
    socket = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")
    if not os.access(socket, os.W_OK):
        yield None
        return
    compile_c(program := scratch / "idle", [Path(__file__).with_name("idle.c")], "-static")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add(program, program.name)
    transport = httpx.HTTPTransport(uds=socket)
    with httpx.Client(transport=transport, base_url="http://docker", timeout=_SECONDS) as client:
        docker = Docker(client)
        source = {"fromSrc": "-", "repo": docker.image}
        docker.call("POST", "/images/create", params=source, content=archive.getvalue())
        try:
            yield docker
        finally:
            docker.call("DELETE", f"/images/{docker.image}", params={"force": True})
