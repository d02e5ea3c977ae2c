"""A shell and a tunnel follow their sandbox from node to node, and outlive Redis's data."""

from functools import partial

import pytest

from aenv_client import AenvError
from tests.rigs.tunnel_target import caller_seen_by_target, get, read_until, running_target
from tests.rigs.waiting import eventually

PORT = 9000


def answers(box):
    return not isinstance(box.exec("true").get(propagate=False), AenvError)


@pytest.mark.long
def test_a_shell_and_a_tunnel_move_and_spread(cluster, fleet, busybox):
    first, second = cluster.add_node(), cluster.add_node()
    box = fleet.create(busybox, node=first.id).get()
    shell = box.shell().get()
    shell.run("WORD=kept").get()
    with (
        running_target() as server,
        box.tunnel(PORT, to=f"http://{server.address}").get() as tunnel,
    ):
        children = box.fork(3, spread=True).get()
        assert {child.info.node for child in children} == {first.id, second.id}
        with box.connect(PORT).get() as connection:
            connection.write(get("/events")).get()
            read_until(connection, b"first")
            box.pause(durability="repository").get()
            server.proceed.release()
            box.resume(node=second.id).get()
            assert b"last" in read_until(connection, b"0\r\n\r\n")
        assert shell.run("echo $WORD").get().stdout == b"kept\n"

        with cluster.redis_down(keep_data=False):
            pass
        for each in (box, *children):
            eventually(partial(answers, each))
            assert caller_seen_by_target(each, PORT) == each.id
            assert each.shell(shell.id).get().run("echo $WORD").get().stdout == b"kept\n"
        assert tunnel.fault is None
