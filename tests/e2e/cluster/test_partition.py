"""A node that was cut off or frozen has a client still talking to it, and takes no command."""

import asyncio
from contextlib import closing, contextmanager

import pytest

from aenv_broker import rpc
from aenv_client import State, errors
from aenv_tasks import data_port
from aenv_tasks.data_connection import open_data_connection
from tests.rigs.guest import sh
from tests.rigs.islands import running_islands
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.waiting import eventually


@contextmanager
def old_connection(cluster, node):
    """Yields a function that sends a command down it, and returns one that awaits the answer."""
    info, key = node.info(), cluster.redis.hget(f"aenv:node:{node.id}", "data_key").decode()
    with asyncio.Runner() as runner:
        streams = runner.run(open_data_connection(info, key))

        def make_folder(box, path):
            request = data_port.MAKE_FOLDERS.request(sandbox=box.id, path=path.encode())
            call = runner.get_loop().create_task(rpc.call(streams, data_port.MAKE_FOLDERS, request))
            runner.run(asyncio.sleep(0.01))
            return lambda: runner.run(asyncio.wait_for(call, 60))

        with closing(streams[1]):
            yield make_folder


@pytest.fixture(scope="module")
def islands(tmp_path_factory):
    with running_islands(tmp_path_factory.mktemp("islands")) as islands:
        yield islands


@pytest.fixture(scope="module")
def nodes(islands):
    return islands.add_node(lost_after_seconds=6), islands.add_node()


@pytest.fixture(scope="module")
def template(islands, nodes, tmp_path_factory):
    write_layout(layout := tmp_path_factory.mktemp("image"), {"busybox": busybox_image()})
    return islands.cluster.fleet.pull(f"oci:{layout}").get()


def test_a_partition_heals_and_no_sandbox_took_commands_on_two_nodes(islands, nodes, template):
    cluster, (cut, other) = islands.cluster, nodes
    running = cluster.fleet.create(template, node=cut.id, auto_resume=True).get()
    (moved,) = running.fork().get()
    moved.pause(durability="repository").get()

    with old_connection(cluster, cut) as first, old_connection(cluster, cut) as second:
        first(running, "/before")()
        with islands.cut_off(cut):
            early = second(moved, "/on-the-old-node")  # which would wake it, if it could
            cut.await_lapse()
            late = first(running, "/during")
            assert moved.resume().get().node == other.id
            sh(moved, "mkdir /on-the-new-node")
            with pytest.raises((errors.BrokerUnavailable, errors.NodeUnavailable)):
                early()
            with pytest.raises(errors.NodeUnavailable, match="lost its lease"):
                late()
            eventually(lambda: running.refresh().get().state == State.FAILED)
            assert len(list((cut.folder / "vms").iterdir())) == 1

        eventually(lambda: not cut.traces())
        with pytest.raises(errors.SandboxFailed, match="was lost"):
            first(running, "/after")()
        with pytest.raises(errors.SandboxMoved):
            second(moved, "/on-the-old-node")()

    assert running.refresh().get().state == State.FAILED
    assert (moved.refresh().get().node, sh(moved, "ls -d /on-*")) == (other.id, "/on-the-new-node")
    with cluster.fleet.create(template, node=cut.id).get() as fresh:
        assert sh(fresh, "echo healed") == "healed"
    moved.kill().get()


def test_a_thawed_node_refuses_what_was_waiting_for_it(islands, nodes, template):
    cluster, (node, _) = islands.cluster, nodes
    box = cluster.fleet.create(template, node=node.id).get()
    with old_connection(cluster, node) as make_folder:
        with node.frozen():
            answer = make_folder(box, "/late")
            eventually(lambda: box.refresh().get().state == State.FAILED)
        with pytest.raises(errors.SandboxFailed, match="was lost"):
            answer()
    eventually(lambda: not node.traces())
    assert box.refresh().get().state == State.FAILED
