"""A CPU template under real Firecracker. The lab has one CPU, which is given a second name."""

import json
import platform

import pytest

from tests.rigs.guest import sh
from tests.rigs.targets import in_the_lab

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the lab needs x86-64"),
]

NO_AES = {"register": "ecx", "bitmap": "0b" + "x" * 6 + "0" + "x" * 25}
TEMPLATE = {
    "cpuid_modifiers": [{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [NO_AES]}]
}


def test_guests_see_the_template_and_their_snapshots_outlast_the_cpu_model(tmp_path):
    (file := tmp_path / "cpu.json").write_text(json.dumps(TEMPLATE))
    with in_the_lab(tmp_path / "lab", node={"cpu_template": str(file)}) as lab:
        box = lab.fleet.create().get()
        assert "aes" in lab.sh("cat /proc/cpuinfo").split()
        assert "aes" not in sh(box, "echo kept > /dev/shm/note; cat /proc/cpuinfo").split()
        (snapshot := box.snapshot().get()).uploaded().get()

        lab.sh("sed 's/^model name.*/model name : Another/' /proc/cpuinfo > /lab/cpuinfo")
        lab.sh("mount --bind /lab/cpuinfo /proc/cpuinfo")
        lab.restart_worker()
        (node,) = lab.fleet.nodes().get()
        assert node.platform.cpu.startswith("Another/")
        for each in (lab.fleet.create(snapshot.id).get(), *box.fork().get()):
            assert sh(each, "cat /dev/shm/note") == "kept"
        assert "packets" in lab.sh("cat /lab/node.log")
