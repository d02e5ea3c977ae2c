"""Real guests on two nodes: one that is open by default, and one that is closed."""

from contextlib import closing, contextmanager

import httpx
import pytest

from aenv_client import Egress
from aenv_client.errors import NoNetwork
from aenv_client.rollouts.episodes import SandboxSpec
from aenv_workers.network.namespace import Namespace
from tests.rigs.embedded import Embedded
from tests.rigs.internet import OTHER, WEB, sh
from tests.rigs.network_checks import reached
from tests.rigs.networked import another_node, networked_node
from tests.rigs.waiting import eventually

USUAL, STRICT = "node-1", "strict"
RANGES = {USUAL: "10.99.0.0/24", STRICT: "10.99.1.0/24"}
SENT_BY_SDK_2_45 = {
    "templateID": "base",
    "timeout": 300,
    "metadata": {},
    "envVars": {},
    "secure": True,
    "allow_internet_access": True,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placing")
    usual = {"address_range": RANGES[USUAL], "pool_size": 0}
    strict = {"address_range": RANGES[STRICT], "default_egress": "closed"}
    parts = {"gateway": {"port": 0, "base_template": "base"}, "stack": {"flower_enabled": False}}
    with (
        networked_node("qemu", folder, network=usual, **parts) as target,
        another_node(target, STRICT, network=strict),
    ):
        yield target


@pytest.fixture
def fleet(target):
    yield target.fleet
    for killing in [box.kill() for box in target.fleet.sandboxes().get()]:
        killing.get()


@pytest.fixture
def api(target, fleet):
    """Its sandboxes are on the node that is closed by default."""
    status = Embedded(target.home).json("status")
    headers = {"X-API-Key": status["api_key"]}
    fleet.drain(USUAL).get()
    with httpx.Client(base_url=status["api_url"], headers=headers, trust_env=False) as client:
        client.timeout = 300
        yield client
    fleet.undrain(USUAL).get()


def faulty(fleet):
    return {node.id for node in fleet.nodes().get() if node.network_fault}


def blocking(node):
    chain = f"{{ type filter hook forward priority 0; ip saddr {RANGES[node]} drop; }}"
    return f"nft 'add table ip firewall; add chain ip firewall guests {chain}'"


@contextmanager
def blocked(node):
    sh(blocking(node))
    try:
        yield
    finally:
        sh("nft delete table ip firewall")


def test_work_that_needs_a_network_avoids_a_node_that_has_lost_its_own(fleet):
    running, saved = (fleet.create(egress="open", node=USUAL).get() for _ in range(2))
    closed = fleet.create(egress="closed", node=USUAL).get()
    snapshot = running.snapshot().get()
    saved.pause(durability="repository").get()

    with blocked(USUAL):
        with pytest.raises(NoNetwork, match="does not forward"):
            running.check_network().get()
        closed.check_network().get()

        # At first its lease does not tell of the fault, and the node itself has to refuse.
        placed = [fleet.create(snapshot), fleet.create(egress=Egress(allow=["web.test"]))]
        placed = [creating.get() for creating in placed]
        eventually(lambda: faulty(fleet) == {USUAL})
        placed += running.fork(1, spread=True).get()
        saved.resume().get()
        for box in (*placed, saved):
            assert (box.info.node, reached(box, "web.test")) == (STRICT, ["web.test"])
        assert fleet.create(egress="closed", needs_network=True).get().info.node == STRICT

        fleet._session.run(fleet._session.nodes.set_draining(STRICT, True)).get()
        try:
            running.pause().get()
            for refused in (
                running.resume,
                lambda: running.rollback(snapshot),
                lambda: fleet.create(snapshot),
                lambda: fleet.create(egress="open", wait=600),
                lambda: fleet.create(egress="closed", needs_network=True),
                fleet.create,
                lambda: closed.set_egress("open"),
                lambda: closed.fork(egress="open"),
            ):
                with pytest.raises(NoNetwork, match="does not forward"):
                    refused().get()
            assert closed.fork().get()[0].exec("true").get().exit_code == 0
            assert fleet.create(snapshot, egress="closed").get().info.node == USUAL
        finally:
            fleet.undrain(STRICT).get()

        builders = {fleet._session.run(fleet._session.nodes.builder()).get() for _ in range(9)}
        assert builders == {STRICT}
    eventually(lambda: not faulty(fleet))
    running.resume().get()
    assert reached(running, "web.test") == ["web.test"]
    with pytest.raises(NoNetwork, match="for a time"):
        running.check_network().get()


def test_an_episode_that_loses_its_network_is_played_again_elsewhere(fleet):
    def act(episode):
        box = episode.box
        if not nodes:
            with closing(Namespace(host)) as namespace, namespace.entered():
                sh(blocking(box.info.node))
        nodes.append(box.info.node)
        return reached(box, WEB) if len(nodes) > 1 else []

    nodes, host = [], f"/proc/{fleet.nodes().get()[0].pid}/ns/net"
    try:
        (result,) = fleet.map(act, [0], source=SandboxSpec(egress="open"))
    finally:
        sh("nft delete table ip firewall")
    assert (result.value, sorted(nodes)) == ([WEB], [USUAL, STRICT])
    eventually(lambda: not faulty(fleet))


@pytest.mark.parametrize(
    ("path", "body", "reachable"),
    [
        ("/sandboxes", SENT_BY_SDK_2_45, []),
        ("/v2/sandboxes", {"allow_internet_access": True, "network": {"allowOut": []}}, []),
        ("/v2/sandboxes", {"network": {"denyOut": [OTHER]}}, []),
        ("/sandboxes", SENT_BY_SDK_2_45 | {"network": {"allowOut": [WEB]}}, [WEB]),
        ("/v2/sandboxes", {"network": {"allowOut": ["0.0.0.0/0"]}}, [WEB, "other.test"]),
        ("/v1/sandboxes", {"egress": {}}, []),
    ],
)
def test_a_closed_default_opens_only_as_far_as_a_rule_says(api, fleet, path, body, reachable):
    api.post(path, json=body).raise_for_status()
    (box,) = fleet.sandboxes().get()
    assert reached(box, WEB, "other.test") == reachable


def test_forks_resumes_and_updates_stay_closed_too(api, fleet):
    made = api.post("/sandboxes", json=SENT_BY_SDK_2_45).json()["sandboxID"]
    for method, step in (("PUT", "network"), ("POST", "pause"), ("POST", "connect")):
        api.request(method, f"/sandboxes/{made}/{step}", json={}).raise_for_status()
    api.post(f"/sandboxes/{made}/fork").raise_for_status()
    assert [reached(box, WEB) for box in fleet.sandboxes().get()] == [[], []]

    api.put(f"/sandboxes/{made}/network", json={"allow_internet_access": True}).raise_for_status()
    assert reached(fleet.sandbox(made).get(), WEB) == [WEB]
