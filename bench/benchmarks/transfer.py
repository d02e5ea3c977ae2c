"""A large file through the gateway and back: `python -m benchmarks.transfer [MiB]`."""

import os
import sys
import tempfile
from pathlib import Path

import e2b

from tests.rigs.embedded import Embedded
from tests.rigs.transfer import MIB, measure


def main() -> None:
    mib = int(sys.argv[1]) if sys.argv[1:] else 1024
    with tempfile.TemporaryDirectory() as folder:
        stack = Embedded(Path(folder) / "home")
        with stack.running(
            gateway={"port": 0, "base_template": "base"},
            node={"default_resources": {"memory_mb": 256}},
            stack={"redis_port": 0, "flower_enabled": False},
        ):
            os.environ["E2B_API_URL"] = os.environ["E2B_SANDBOX_URL"] = stack.api_url
            os.environ["E2B_API_KEY"] = stack.api_key
            with e2b.Sandbox.create(timeout=4 * 3600, request_timeout=3600) as sandbox:
                measured = measure(stack, sandbox, mib * MIB)
    if not measured.intact:
        sys.exit("the file came back changed")
    print(f"{mib} MiB up at {mib / measured.up_seconds:.1f} MiB/s")
    print(f"{mib} MiB down at {mib / measured.down_seconds:.1f} MiB/s")
    for role, growth in measured.growth.items():
        print(f"peak growth of the {role} process: {growth / MIB:.1f} MiB")


if __name__ == "__main__":
    main()
