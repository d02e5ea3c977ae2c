"""A fork of a web server and PostgreSQL, against a plain guest's. Run it with `python -m`.

Before each fork, both guests change the same amount of memory. They take turns.
"""

import statistics
import tempfile
import time
from pathlib import Path

from aenv_client import Fleet, Sandbox
from tests.rigs.embedded import Embedded
from tests.rigs.projects import build_shop

_ROUNDS, _CHILDREN, _CHANGED_MB, _MEMORY_MB = 15, 4, 16, 512


def _fork(box: Sandbox) -> tuple[float, float]:
    """The seconds until its children exist, and until each has also run a command."""
    change = f"dd if=/dev/urandom of=/dev/shm/changed bs=1M count={_CHANGED_MB} conv=notrunc"
    if (changed := box.exec(change).get()).exit_code:
        raise SystemExit(str(changed))
    began = time.perf_counter()
    children = box.fork(_CHILDREN).get()
    forked = time.perf_counter()
    for running in [child.exec(["true"]) for child in children]:
        running.get()
    answered = time.perf_counter()
    for killing in [child.kill() for child in children]:
        killing.get()
    time.sleep(1)  # for the node to replace its spare VMMs
    return forked - began, answered - began


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stack = Embedded(Path(folder) / "home")
        running = stack.running(stack={"redis_port": 0, "flower_enabled": False})
        with running, Fleet.connect(stack.redis_url) as fleet:
            shop = build_shop(fleet, Path(folder), memory_mb=_MEMORY_MB, ready_timeout=900)
            sources = shop, "python:test"  # the plain guest has the web server's image
            boxes = [fleet.create(each, memory_mb=_MEMORY_MB).get() for each in sources]
            _, *rounds = ([_fork(box) for box in boxes] for _ in range(_ROUNDS + 1))
    for index, name in enumerate(("fork", "fork and a first command")):
        compose, plain = (statistics.median(r[side][index] for r in rounds) for side in (0, 1))
        print(
            f"{name}: {1000 * compose:.0f} ms against {1000 * plain:.0f} ms, {compose / plain:.2f}x"
        )


if __name__ == "__main__":
    main()
