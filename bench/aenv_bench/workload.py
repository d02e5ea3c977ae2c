"""What the guests are made to do. It is the same on both sides, and every byte is random."""

import shlex
from itertools import count

CHANGED_MB = 16

_DATA = "/dev/shm/data"
_FILE = "/root/bench"
FILLED = "test -e /dev/shm/filled"

_TRANSFERS = """
import mmap, os, random, sys, time
file, way, pattern, size, seconds = *sys.argv[1:4], int(sys.argv[4]), float(sys.argv[5])
block = 1 << 20 if pattern == "sequential" else 4096
buffer = mmap.mmap(-1, block)
buffer.write(os.urandom(block))
fd = os.open(file, os.O_RDWR | os.O_DIRECT)
move = os.preadv if way == "read" else os.pwritev
offsets = range(0, size, block)
if pattern == "random":
    offsets = random.sample(offsets, min(len(offsets), 50_000))
started = time.perf_counter()
for done, offset in enumerate(offsets, 1):
    buffer[:8] = offset.to_bytes(8, "little")
    move(fd, [buffer], offset)
    if (took := time.perf_counter() - started) > seconds:
        break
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

    def write_disk(self) -> str:
        """From memory, past the guest's page cache. Copies are shifted, so no chunk repeats."""
        pieces = (
            f"dd if={_DATA} of={_FILE} bs=1M seek={start} skip={4096 * number} iflag=skip_bytes "
            f"count={min(self._used_mb - 1, self._disk_mb - start)} oflag=direct conv=notrunc"
            for number, start in enumerate(range(0, self._disk_mb, self._used_mb - 1))
        )
        return " && ".join((*pieces, "sync"))

    def transfers(self, way: str, pattern: str, seconds: float) -> str:
        """On the file that `write_disk` made. It prints how many it did in a second."""
        arguments = _FILE, way, pattern, self._disk_mb << 20, seconds
        return shlex.join(["python3", "-c", _TRANSFERS, *map(str, arguments)])
