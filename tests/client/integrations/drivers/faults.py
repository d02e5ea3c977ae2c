import json
import os
import signal
from contextlib import suppress
from pathlib import Path


def kill_vmm(sandbox, number=signal.SIGKILL):
    for handover in Path(os.environ["NODE_FOLDER"]).glob("vms/*/handover.json"):
        with suppress(FileNotFoundError):  # another VMM has gone meanwhile
            if json.loads(handover.read_text()).get("owner") == sandbox.id:
                pid = int(handover.with_name("pid").read_text().split()[0])
                return os.kill(pid, number)
    raise LookupError(sandbox.id)
