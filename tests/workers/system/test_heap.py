"""In a process of its own, as an arena lasts as long as its process."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, threading
from concurrent.futures import ThreadPoolExecutor
from aenv_workers.system import heap, procfs

def upload(_):
    buffer = b"x" * (4 << 20)
    together.wait(60)

def held_mb():
    return (procfs.private_bytes(os.getpid()) - before) >> 20

heap.share_one_arena()
before, together = procfs.private_bytes(os.getpid()), threading.Barrier(8)
with ThreadPoolExecutor(8) as threads:
    list(threads.map(upload, range(24)))
cycle = [b"x" * (32 << 20)]
cycle.append(cycle)
del cycle
print(held_mb())
asyncio.run(heap.tidy())
print(held_mb())
"""


def test_cycles_and_the_buffers_of_threads_are_given_back():
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=120)
    untidy, tidy = map(int, said.split())
    assert untidy >= 32 and tidy < 8
