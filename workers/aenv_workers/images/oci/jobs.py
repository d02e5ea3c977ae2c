"""The worker's side of the `unpacking` package."""

import json
import logging
import sys
from typing import Any

from aenv_broker.errors import AenvError, DeadlineExceeded, error_from_code
from aenv_workers.images.oci import unpacking
from aenv_workers.images.oci.children import run_child

log = logging.getLogger(__name__)

_LEAST_TIMEOUT = 900
_SLOWEST_BYTES_A_SECOND = 1 << 20


async def run_job(job: str, *, input_bytes: int, **arguments: object) -> Any:
    """Call one of that package's jobs in a process of its own. Paths arrive as strings."""
    timeout = _LEAST_TIMEOUT + input_bytes / _SLOWEST_BYTES_A_SECOND
    encoded = json.dumps(arguments, default=str)
    try:
        outcome = await run_child(
            [sys.executable, "-P", "-m", unpacking.__name__, job, encoded], timeout=timeout
        )
    except TimeoutError:
        raise DeadlineExceeded(f"unpacking it did not finish in {timeout:.0f} s") from None
    if outcome.status:
        raise AenvError(f"unpacking it ended with status {outcome.status}: {outcome.complaint}")
    reply = json.loads(outcome.output)
    if "result" not in reply:
        if frames := reply["frames"]:
            log.error("%s met an unexpected error", job, extra={"fields": {"traceback": frames}})
        raise error_from_code(reply["code"], reply["message"])
    return reply["result"]
