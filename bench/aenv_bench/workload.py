"""What the guests are made to do. It is the same on both sides, and every byte is random."""

import shlex
from itertools import count

CHANGED_MB = 16

_DATA = "/dev/shm/data"
_FILE = "/root/bench"
FILLED = "test -e /dev/shm/filled"

_TRANSFERS = """
import mmap, os, sys, time
fd, size, seconds = os.open(sys.argv[1], os.O_RDWR | os.O_DIRECT), int(sys.argv[2]), 0.5
noise = mmap.mmap(-1, 1 << 20)
noise.write(os.urandom(1 << 20))
for job in sys.argv[3:]:
    block, step = (1 << 20, 1) if job.startswith("sequential") else (4096, 2654435761)
    move, buffer = os.preadv if job.endswith("read") else os.pwritev, memoryview(noise)[:block]
    place, done, started = int.from_bytes(os.urandom(4)), 0, time.perf_counter()
    while (took := time.perf_counter() - started) < seconds:
        place = (place + step) % (size // block)
        move(fd, [buffer], place * block)
        done += 1
    print(done / took)
"""


class Workload:
    def __init__(self, used_mb: int, disk_mb: int) -> None:
        self._used_mb = used_mb
        self._disk_mb = disk_mb
        self._changes = count()

    def fill_memory(self) -> str:
        return (
            "mount -o remount,size=90% /dev/shm && "
            f"dd if=/dev/urandom of={_DATA} bs=1M count={self._used_mb} && touch /dev/shm/filled"
        )

    def change_memory(self) -> str:
        """Another part each time, which is the dearer case for a capture."""
        start = next(self._changes) % (self._used_mb // CHANGED_MB) * CHANGED_MB
        return f"dd if=/dev/urandom of={_DATA} bs=1M count={CHANGED_MB} seek={start} conv=notrunc"

    def read_memory(self) -> str:
        return f"dd if={_DATA} of=/dev/null bs=1M"

    def write_disk(self) -> str:
        """From memory, past the guest's page cache. Copies are shifted, so no chunk repeats."""
        pieces = (
            f"dd if={_DATA} of={_FILE} bs=1M seek={start} skip={4096 * number} iflag=skip_bytes "
            f"count={min(self._used_mb - 1, self._disk_mb - start)} oflag=direct conv=notrunc"
            for number, start in enumerate(range(0, self._disk_mb, self._used_mb - 1))
        )
        return " && ".join((*pieces, "sync"))

    def read_disk(self) -> str:
        return f"dd if={_FILE} of=/dev/null bs=1M iflag=direct"

    def transfers(self, jobs: list[str]) -> str:
        """On the file that `write_disk` made. It prints each job's rate."""
        return shlex.join(
            ["python3", "-S", "-c", _TRANSFERS, _FILE, str(self._disk_mb << 20), *jobs]
        )
