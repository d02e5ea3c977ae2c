"""A guest that is swapped out finds its memory, disk and network as it left them."""

import pytest

from aenv_client import Egress
from tests.rigs import targets
from tests.rigs.guest import sh
from tests.rigs.internet import OTHER, WEB
from tests.rigs.network_checks import connection_stands, hold_connection, reached
from tests.rigs.networked import networked_node
from tests.rigs.waiting import eventually

NODE = {"memory_limit_mb": 450}
GROW = """mount -o remount,size=100% /dev/shm; cat $(yes /kept | head -220) > /dev/shm/a
while [ ! -e /stop ]; do :; done; tail -c 1M /dev/shm/a | md5sum"""


@pytest.mark.long
@pytest.mark.parametrize("vmm", ["qemu", "firecracker"])
def test_its_connections_and_its_policy_stand(vmm, tmp_path):
    if vmm == "qemu":
        running = networked_node(vmm, tmp_path, node=NODE)
    else:
        running = targets.firecracker(tmp_path, node=NODE)
    with running as target:
        create, egress = target.fleet.create, Egress(allow=[WEB])
        boxes = [create(memory_mb=384, egress=egress, timeout=None).get() for _ in range(2)]
        for box in boxes:
            box.chemd5sum = sh(box, "head -c 1M /dev/urandom > /kept; md5sum < /kept")
            hold_connection(box)
        for box in boxes:
            box.work = box.exec(GROW)
        (held,) = eventually(lambda: [b for b in boxes if not b.usage().get().memory_bytes], 400, 1)
        next(box for box in boxes if box is not held).kill().get()
        sh(held, "touch /stop")
        assert held.work.get().stdout.decode().strip() == held.chemd5sum
        assert sh(held, "sync; echo 3 > /proc/sys/vm/drop_caches; md5sum < /kept") == held.chemd5sum
        assert connection_stands(held)
        assert reached(held, WEB, OTHER) == [WEB]
        held.kill().get()
