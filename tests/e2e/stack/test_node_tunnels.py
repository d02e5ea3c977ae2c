"""The tunnels in a node's settings, which every sandbox has."""

import e2b
import pytest

from aenv_client import errors
from tests.rigs import targets
from tests.rigs.embedded import Embedded
from tests.rigs.tunnel_target import caller_seen_by_target, get, read_until, running_target

PORT, KEY = 9000, "Bearer the-operators"


@pytest.fixture(scope="module")
def server():
    with running_target() as server:
        yield server


@pytest.fixture(scope="module")
def target(tmp_path_factory, server):
    tunnel = {"port": PORT, "to": server.address, "headers": {"Authorization": KEY}}
    config = {"network": {"tunnels": [tunnel]}, "gateway": {"port": 0, "base_template": "base"}}
    stack = {"flower_enabled": False, "redis_port": 0}
    with targets.qemu(tmp_path_factory.mktemp("tunnels"), stack=stack, **config) as target:
        yield target


def test_an_e2b_sandbox_and_its_fork_have_it_from_the_start(target, server):
    status = Embedded(target.home).json("status")
    urls = {"api_url": status["api_url"], "sandbox_url": status["api_url"]}
    sandbox = e2b.Sandbox.create(api_key=status["api_key"], allow_internet_access=False, **urls)
    box = target.fleet.sandbox(sandbox.sandbox_id).get()
    assert sandbox.commands.run(f"curl -sS localhost:{PORT}").stdout == f'["{box.id}"]'
    (child,) = box.fork().get()
    assert caller_seen_by_target(child, PORT) == child.id
    assert {headers["Authorization"] for _, headers in server.seen} == {KEY}
    with pytest.raises(errors.InvalidRequest, match=r"network\.tunnels"):
        box.tunnel(PORT, to=server.address).get()


def test_a_request_that_is_lost_with_the_worker_is_our_fault(target):
    busy, idle = (target.fleet.create().get() for _ in range(2))
    with busy.connect(PORT).get() as connection:
        connection.write(get("/events")).get()
        read_until(connection, b"first")
        target.restart_worker()
        with pytest.raises(errors.PortClosed, match="reset"):
            read_until(connection)
    with pytest.raises(errors.TunnelUnavailable, match="lost with the worker"):
        busy.check_network().get()
    assert [caller_seen_by_target(box, PORT) for box in (busy, idle)] == [busy.id, idle.id]
    idle.check_network().get()


def test_an_episode_whose_fork_lost_the_target_is_not_scored(target, server):
    def act(episode):
        with episode.box.fork().get()[0] as child:
            return child.exec(f"curl -sf localhost:{PORT}").get().exit_code

    server.stop()
    (result,) = target.fleet.map(act, [0], retries=0)
    assert isinstance(result.failure.error, errors.TunnelUnavailable)
