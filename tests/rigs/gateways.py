"""Gateways on their own, started as a user would."""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

from tests.rigs.waiting import eventually


@dataclass(frozen=True)
class LoneGateway:
    url: str
    process: subprocess.Popen


@contextmanager
def running_gateway(embedded, log_file, **variables):
    """`aenv gateway` on a free port, in that `Embedded`'s home."""

    def port():
        assert process.poll() is None, log_file.read_text()
        return re.search(r"listening on 127.0.0.1 port (\d+)", log_file.read_text())

    argv = [embedded.program, "gateway", "--port", "0"]
    variables = {"AENV_GATEWAY_BASE_TEMPLATE": "base"} | variables  # the usual one takes minutes
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            argv, env=embedded.env | variables, cwd=log_file.parent, stdout=log, stderr=log
        )
    try:
        yield LoneGateway(f"http://127.0.0.1:{eventually(port, 120)[1]}", process)
    finally:
        process.kill()
        process.wait()
