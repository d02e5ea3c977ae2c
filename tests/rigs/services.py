"""A fleet's parts as plain processes, as a container engine or systemd would start them."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from aenv_workers.system.tools import tethered_process_group
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

_TOOLS = (str(CHECKOUT / ".venv" / tool / "bin") for tool in ("minio", "compose"))
PATH = os.pathsep.join([f"{sys.prefix}/bin", *_TOOLS, os.environ["PATH"]])


class Service:
    """It inherits no variable of ours but the paths, and is stopped by `undo`."""

    def __init__(self, folder, command, environment, undo, cwd=None):
        folder.mkdir(parents=True, exist_ok=True)
        paths = {"PATH": PATH, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self.environment = {**paths, "HOME": str(folder), **environment}
        self.log = Path(folder, "log")
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=cwd or folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=undo.enter_context(tethered_process_group()),
            )
        undo.callback(self.stop)

    def stop(self):
        self.process.terminate()
        return self.process.wait(300)

    def until(self, check, seconds=300, interval=0.1):
        def passes():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                return check()

        return eventually(passes, seconds, interval)

    def lines(self, **fields):
        """Those of its log that have these values. All must be JSON."""
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line for line in lines if fields.items() <= line.items()]
