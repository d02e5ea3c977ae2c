"""Rotating a log that many processes have open for appending, and so cannot be renamed."""

import gzip
import shutil
from itertools import pairwise
from pathlib import Path

_KEPT = 3


def rotate(log: Path, limit: int) -> None:
    """NAME.1.gz is the latest. On a full disk the lines are dropped instead."""
    if log.stat().st_size < limit:
        return
    names = [log.with_name(f"{log.name}.{number}.gz") for number in range(1, _KEPT + 1)]
    for newer, older in reversed(list(pairwise(names))):
        if newer.exists():
            newer.replace(older)
    with log.open("r+b", 0) as lines:
        try:
            with gzip.open(names[0], "wb", compresslevel=1) as packed:
                shutil.copyfileobj(lines, packed)
                # Only a line that is written between these two calls is lost.
                last = lines.read()
                lines.truncate(0)
                packed.write(last)
        except OSError:
            lines.truncate(0)
            raise
