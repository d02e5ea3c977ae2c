"""Admission on hosts larger than this one, whose memory is made up."""

import asyncio

import pytest

from aenv_broker.errors import NoCapacity
from aenv_broker.settings import NodeSettings, load_settings
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.ledger import Ledger
from aenv_workers.system import procfs
from tests.rigs.paths import CHECKOUT

EXAMPLES = CHECKOUT / "examples/config"
GIB = 1 << 30


@pytest.fixture
def host(monkeypatch):
    sizes = {"MemTotal": 100 * GIB, "MemAvailable": 100 * GIB}
    monkeypatch.setattr(procfs, "read_sizes", lambda *_: sizes)
    monkeypatch.setattr(procfs, "host_memory_bytes", lambda: sizes["MemTotal"])
    monkeypatch.setattr("aenv_workers.machine.admission.find_memory_limit", lambda _: None)
    return sizes


def admit(admission, count, memory_mb):
    names = [f"box-{admission.microvms + n}" for n in range(count)]
    asyncio.run(admission.admit(names, memory_mb))


@pytest.mark.parametrize(
    ("example", "host_bytes", "count", "size"),
    [
        ("laptop", 16 * GIB, 8, (2, 4096)),
        ("node-256gb", 256e9, 64, (4, 8192)),
        ("node-1tb", 1e12, 256, (4, 8192)),
    ],
)
def test_each_example_fills_its_host_exactly(host, example, host_bytes, count, size):
    settings = load_settings(EXAMPLES / f"{example}.yaml", {})
    resources = settings.node.default_resources
    assert ((resources.vcpu, resources.memory_mb), settings.idle_keys()) == (size, [])
    host.update(MemTotal=int(host_bytes), MemAvailable=int(0.85 * host_bytes))
    admit(admission := Admission(settings.node), count, resources.memory_mb)
    with pytest.raises(NoCapacity, match="max_microvms"):
        admit(admission, 1, resources.memory_mb)


def test_overcommit_caps_what_is_allocated_and_a_group_comes_whole(host):
    admit(admission := Admission(NodeSettings(memory_overcommit=2)), 1, 100 << 10)
    with pytest.raises(NoCapacity, match=r"memory_overcommit \(2\)"):
        admit(admission, 2, 51 << 10)
    assert admission.microvms == 1
    admission.discharge("box-0")
    admit(admission, 2, 51 << 10)


def test_relief_is_tried_before_a_refusal(host):
    admission, asked = Admission(NodeSettings(memory_overcommit=4, memory_reserve_percent=20)), []

    async def relieve(wanted):
        asked.append(wanted)
        host["MemAvailable"] += GIB

    host["MemAvailable"], admission.relieve = 20 * GIB, relieve
    with pytest.raises(NoCapacity, match="1024 MiB short") as refused:
        admit(admission, 1, 8192)
    admit(admission, 1, 8192)
    assert (asked, refused.value.retryable) == ([2 * GIB] * 2, True)


def test_pages_that_guests_share_are_not_available_though_the_kernel_says_so(host):
    admission = Admission(NodeSettings(memory_overcommit=1), ledger := Ledger())
    ledger.write("shared", 85 * GIB)
    with pytest.raises(NoCapacity, match="3072 MiB short"):
        admit(admission, 1, 8192)
    admit(admission, 1, 4096)
