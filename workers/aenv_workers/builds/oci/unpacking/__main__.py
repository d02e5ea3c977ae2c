"""`python -m ... JOB ARGUMENTS` does one job, and prints its result or its error as JSON."""

import json
import resource
import sys
import traceback
from collections.abc import Callable

from aenv_broker.errors import AenvError, InvalidImage, as_aenv_error
from aenv_workers.builds.oci.unpacking.layers import apply_layer, prepare_layer
from aenv_workers.builds.oci.unpacking.tars import index_archive

_JOBS: dict[str, Callable[..., object]] = {
    job.__name__: job for job in (index_archive, prepare_layer, apply_layer)
}
_MAX_MEMORY = 4 << 30


def main(job: str, arguments: str) -> None:
    allowed = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if allowed == resource.RLIM_INFINITY or allowed > _MAX_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    failure: AenvError
    frames = []
    try:
        print(json.dumps({"result": _JOBS[job](**json.loads(arguments))}))
        return
    except MemoryError:
        failure = InvalidImage(f"its list of files needs over {_MAX_MEMORY >> 30} GiB of memory")
    except Exception as error:  # noqa: BLE001
        if (failure := as_aenv_error(error)).__cause__ is error:  # a surprise, for the worker's log
            frames = traceback.format_tb(error.__traceback__)
    print(json.dumps({"code": failure.code, "message": str(failure), "frames": frames}))


if __name__ == "__main__":
    main(*sys.argv[1:])
