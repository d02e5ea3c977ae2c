"""The steps that `confine` takes, and finding out by trying whether this host allows them."""

import subprocess
from collections.abc import Iterable
from itertools import chain

from aenv_broker.errors import AenvError
from aenv_workers.system.native import confine_program

Step = tuple[object, ...]
"""Its name, and its arguments."""

_TRIAL_SECONDS = 60
_REFUSED = 125


def command_line(steps: Iterable[Step]) -> list[str]:
    return [confine_program(), *map(str, chain.from_iterable(steps))]


def works(steps: Iterable[Step]) -> bool:
    """Whether a throwaway process gets through them."""
    trial = subprocess.run(command_line(steps), capture_output=True, timeout=_TRIAL_SECONDS)
    if trial.returncode not in (0, _REFUSED):  # which says nothing about the host
        raise AenvError(f"a trial of this host's confinement ended with status {trial.returncode}")
    return not trial.returncode
