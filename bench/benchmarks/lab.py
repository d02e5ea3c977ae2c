"""`aenv bench` on Firecracker, in the emulated lab: `python -m benchmarks.lab [ARGUMENTS]`."""

import shlex
import sys
import tempfile
from pathlib import Path

from tests.rigs.lab import Lab
from tests.rigs.targets import prepare_cache

_SECONDS = 4 * 3600
_MEMORY_MB = 16 << 10  # its disk is in memory too
_SLOW_HOST = {"TMPDIR": "/lab", "AENV_NODE_LEASE_SECONDS": "120"}


def main() -> None:
    command = shlex.join(["aenv", "bench", "--vmm", "firecracker", *sys.argv[1:]])
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder), prepare_cache(), memory_mb=_MEMORY_MB) as lab,
    ):
        done = lab.run(command, _SECONDS, _SLOW_HOST)
    print(done.stdout, end="")
    if done.returncode:
        sys.exit(done.stderr)


if __name__ == "__main__":
    main()
