"""How a process that has no place in a fleet tells the one that started it, through a file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from aenv_broker.errors import AenvError, FleetConflict
from aenv_broker.models import Fault


@contextmanager
def noting_refusal(file: Path) -> Iterator[None]:
    file.unlink(missing_ok=True)
    try:
        yield
    except FleetConflict as error:
        with suppress(OSError):  # it is in the log too
            file.write_text(Fault.of(error).model_dump_json())
        raise


def read_refusal(file: Path) -> AenvError | None:
    with suppress(OSError, ValidationError):
        return Fault.model_validate_json(file.read_bytes()).as_error()
    return None
