"""What a node has paused outlasts a stop that neither Redis nor the repository hears of."""

import pytest
import redis

from aenv_client import AenvError, State
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


@pytest.mark.long_in_lab
def test_pauses_outlast_a_stop_without_redis_or_the_repository(target, fleet, box):
    sh(box, "echo memory > /dev/shm/note; echo disk > /note")
    (staged,) = box.fork().get()
    (node,) = fleet.nodes().get()
    keeper = target.sh(f"awk '/^PPid/ {{print $2}}' /proc/{node.pid}/status")
    target.settle()
    box.pause().get()

    def has_ended(pid):
        return not target.sh(f"grep -s '^State:.[^Z]' /proc/{pid}/status || true")

    with redis.Redis.from_url(target.redis_url) as server, target.restarting():
        redis_pid = server.info()["process_id"]
        target.sh('mv "$NODE/../../repository/upkeep" "$NODE/../../away"')
        try:
            eventually(lambda: isinstance(fleet.templates().get(propagate=False), AenvError))
            staged.pause(durability="node").get()
            server.save()
        finally:
            target.sh(f"kill -KILL {redis_pid}; kill -TERM {keeper}")
            eventually(lambda: has_ended(keeper), 120, 0.5)
            target.sh('mv "$NODE/../../away" "$NODE/../../repository/upkeep"')

    def is_back():
        nodes = fleet.nodes().get(propagate=False)
        return isinstance(nodes, list) and [n for n in nodes if n.boot_id != node.boot_id]

    eventually(is_back, 600, 0.5)
    for each in (box, staged):
        assert each.resume().get().state == State.RUNNING
        assert sh(each, "cat /dev/shm/note /note").split() == ["memory", "disk"]
