"""Running the work of `unpacking` apart from the worker, as it parses what an image holds."""

import json
import logging
import sys
from typing import Any

from aenv_broker.errors import AenvError, DeadlineExceeded, error_from_code
from aenv_workers.builds.oci import unpacking
from aenv_workers.system.children import run_child

log = logging.getLogger(__name__)

_LEAST_JOB_TIMEOUT = 900
_SLOWEST_BYTES_A_SECOND = 1 << 20


async def run_job(job: str, *, input_bytes: int, **arguments: object) -> Any:
    """Call a job of the `unpacking` package in a process of its own. Paths arrive as strings."""
    timeout = _LEAST_JOB_TIMEOUT + input_bytes / _SLOWEST_BYTES_A_SECOND
    encoded = json.dumps(arguments, default=str)
    command = [sys.executable, "-P", "-m", unpacking.__name__, job, encoded]
    late = DeadlineExceeded(f"unpacking it did not finish in {timeout:.0f} s")
    outcome = await run_child(command, timeout=timeout, late=late)
    if outcome.status:
        raise AenvError(f"unpacking it ended with status {outcome.status}: {outcome.complaint}")
    reply = json.loads(outcome.output)
    if "result" not in reply:
        if frames := reply["frames"]:
            log.error("%s met an unexpected error", job, extra={"fields": {"traceback": frames}})
        raise error_from_code(reply["code"], reply["message"])
    return reply["result"]
