"""What an increment stores and an idle fork holds: `python -m benchmarks.footprint`."""

import statistics
import time

from aenv_client import Fleet, Sandbox

MIB = 1 << 20
_IDLE_SECONDS = 10


def run(box: Sandbox, script: str) -> None:
    if (result := box.exec(script).get()).exit_code:
        raise RuntimeError(f"{script} failed: {result}")


def main() -> None:
    with Fleet.local() as fleet:
        print(fleet.nodes().get()[0].platform)
        box = fleet.create(memory_mb=1024).get()
        run(box, "mount -o remount,size=90% /dev/shm && head -c 512M /dev/urandom > /dev/shm/data")
        filled = box.snapshot().get().info.added_bytes
        run(box, "head -c 16M /dev/urandom | dd of=/dev/shm/data bs=1M conv=notrunc")
        changed = box.snapshot().get().info.added_bytes
        print(f"snapshot after filling 512 MiB: {filled / MIB:.1f} MiB")
        print(f"snapshot after changing 16 MiB: {changed / MIB:.1f} MiB")

        children = box.fork(16).get()
        for when in ("idle", "idle after one command"):
            time.sleep(_IDLE_SECONDS)
            private = [child.memory_usage().get().private_bytes / MIB for child in children]
            median, most = statistics.median(private), max(private)
            print(
                f"private memory of 16 forks, {when}: median {median:.1f} MiB, most {most:.1f} MiB"
            )
            for child in children:
                run(child, "true")


if __name__ == "__main__":
    main()
