import json
import os
import signal
from contextlib import suppress
from pathlib import Path


def kill_vmm(sandbox, number=signal.SIGKILL):
    for handover in Path(os.environ["NODE_FOLDER"]).glob("vms/*/handover.json"):
        with suppress(FileNotFoundError):  # another VMM has gone meanwhile
            if json.loads(handover.read_text()).get("owner") == sandbox.id:
                pid = json.loads(handover.with_name("traces.json").read_text())["pid"]
                return os.kill(pid, number)
    raise LookupError(sandbox.id)
