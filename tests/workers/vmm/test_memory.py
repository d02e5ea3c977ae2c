"""Mapping files into another process, here a Python that stands where a VMM would."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from aenv_workers.blockserver.calls import ZEROS, MemoryMap
from aenv_workers.vmm.memory import NotMapped, map_at, map_on_load

PAGE = os.sysconf("SC_PAGE_SIZE")
PAGES = 3000
HOST = f"""
import ctypes, mmap, os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: print("signal", flush=True))
parts = []
def load(path, *edges):
    with open(path, "rb") as file:
        for start, end in zip(edges, edges[1:]):
            parts.append(mmap.mmap(file.fileno(), (end - start) * {PAGE}, mmap.MAP_PRIVATE, offset=start * {PAGE}))
    return ctypes.addressof(ctypes.c_char.from_buffer(parts[0]))
def first_bytes():
    return b"".join(part[::{PAGE}] for part in parts).hex()
def descriptors():
    return len(os.listdir("/proc/self/fd"))
for line in sys.stdin:
    print(eval(line), flush=True)
"""  # noqa: E501


class Host(subprocess.Popen):
    def tell(self, expression):
        print(expression, file=self.stdin, flush=True)

    def ask(self, expression):
        self.tell(expression)
        return self.stdout.readline().strip()


@pytest.fixture
def host():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Host([sys.executable, "-c", HOST], **pipes) as host:
        assert host.ask("1") == "1"
        yield host
        host.kill()


@pytest.fixture
def blank(tmp_path):
    (file := tmp_path / "blank").write_bytes(b"\xff" * PAGES * PAGE)
    return str(file)


@pytest.fixture
def layers(tmp_path):
    """A map whose every run differs from the last, and the byte that fills each of its pages."""
    for number in (1, 2):
        (tmp_path / str(number)).write_bytes(bytes([number]) * PAGES * PAGE)
    runs = [(0, PAGES * PAGE, ZEROS)]
    runs += [(page * PAGE, 2 * PAGE, page % 2) for page in range(0, PAGES, 3)]
    files, expected = [str(tmp_path / "1"), str(tmp_path / "2")], bytes([1, 1, 0, 2, 2, 0]) * 500
    return MemoryMap(files=files, data=np.array(runs).tobytes()), expected.hex()


def test_runs_are_mapped_privately_and_the_process_carries_on_as_it_was(host, blank, layers):
    address, (memory, expected) = int(host.ask(f"load({blank!r}, 0, {PAGES})")), layers
    descriptors = host.ask("descriptors()")
    for _ in range(2):
        map_at(host.pid, address, PAGES * PAGE, memory)
        assert host.ask("first_bytes()") == expected
        host.ask("parts[0].write(b'written')")
    assert host.ask("descriptors()") == descriptors
    with open(memory.files[0], "rb") as layer:  # noqa: PTH123
        assert layer.read(16) == bytes([1]) * 16


def test_each_part_of_a_file_is_replaced_as_soon_as_it_is_mapped(host, blank, layers):
    memory, expected = layers
    loading = f"load({blank!r}, 0, 1000, {PAGES}) and first_bytes()"
    map_on_load(host.pid, PAGES * PAGE, memory, lambda: host.tell(loading))
    assert host.stdout.readline().strip() == expected


def test_a_signal_that_comes_meanwhile_is_delivered_afterwards(host, blank, layers):
    def begin():
        host.send_signal(signal.SIGUSR1)
        host.tell(f"load({blank!r}, 0, {PAGES}) and 'loaded'")

    map_on_load(host.pid, PAGES * PAGE, layers[0], begin)
    assert {host.stdout.readline(), host.stdout.readline()} == {"signal\n", "loaded\n"}


def test_a_process_that_dies_meanwhile_is_an_error_and_no_wait(host, layers):
    with pytest.raises(ProcessLookupError):
        map_on_load(host.pid, PAGES * PAGE, layers[0], lambda: host.tell("os._exit(0)"))


def test_a_failure_leaves_the_process_running(host, blank, layers):
    address, (memory, _) = int(host.ask(f"load({blank!r}, 0, {PAGES})")), layers
    with pytest.raises(NotMapped):
        map_at(host.pid, address, PAGES * PAGE, memory.model_copy(update={"files": [os.devnull]}))
    with pytest.raises(OSError, match="Invalid argument"):
        map_at(host.pid, address + 1, PAGES * PAGE, memory)
    assert host.ask("first_bytes()") == "ff" * PAGES
