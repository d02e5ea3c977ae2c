"""A client, a worker, a gateway and Flower behind Sentinels and TLS, while the primary hangs."""

import json
import time
from contextlib import ExitStack

import httpx
import pytest

from aenv_broker.app import RESULT_PREFIX, App, claim_key, node_queue
from aenv_broker.endpoint import endpoint_of
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.home import cache_from_environment
from aenv_broker.shards import shard_of
from aenv_client import Fleet
from aenv_tasks.catalog import SNAPSHOT, SnapshotRequest
from aenv_workers.system.sockets import claim_port
from tests.rigs.embedded import frozen
from tests.rigs.sentinels import PASSWORD, SENTINEL_PASSWORD, SecureRedis
from tests.rigs.services import Service
from tests.rigs.waiting import eventually

_KEY = "a-key-only-for-this-test"


@pytest.fixture
def undo():
    with ExitStack() as undo:
        yield undo


def start_parts(folder, url, undo):
    gateway_port, flower_port = claim_port(0, undo), claim_port(0, undo)
    (config := folder / "agentenv.yaml").write_text("images: {allowed_registries: [127.0.0.1]}")
    environment = {
        "AENV_REDIS_URL": url,
        "AENV_CONFIG": str(config),
        "AENV_CACHE": str(cache_from_environment()),
        "AENV_NETWORK_ENABLED": "false",
        "AENV_NODE_ID": "node-1",
        "AENV_NODE_VMM": "qemu",
        "AENV_GATEWAY_PORT": str(gateway_port),
        "AENV_GATEWAY_API_KEY": _KEY,
        "FLOWER_PORT": str(flower_port),
        "FLOWER_BASIC_AUTH": "aenv:test",
    }
    parts = {
        part: Service(folder / part, ["aenv", part], environment, undo)
        for part in ("worker", "gateway", "flower")
    }

    def client(port, **login):
        url = f"http://127.0.0.1:{port}"
        return undo.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=120, **login))

    api = client(gateway_port, headers={"Authorization": f"Bearer {_KEY}"})
    flower = client(flower_port, auth=("aenv", "test"))
    parts["gateway"].until(lambda: api.get("/v1/nodes").text.count("node-1"))
    parts["flower"].until(lambda: "aenv.node-1.exec" in flower.get("/api/workers").text)
    return parts, api, flower


@pytest.mark.long
def test_a_fleet_rides_out_a_failover(tmp_path, undo):
    secure = SecureRedis(tmp_path, undo)
    secure.start_all()
    url, replica = secure.sentinel_url(), secure.client(secure.replica, db=2)
    with pytest.raises(BrokerUnavailable, match="no Sentinel names the primary other"):
        Fleet.connect(secure.sentinel_url("other"))
    parts, api, flower = start_parts(tmp_path, url, undo)
    fleet = undo.enter_context(Fleet.connect(url))
    box = fleet.create("base", memory_mb=256).get()
    servers = {("127.0.0.1", secure.primary), ("127.0.0.1", secure.replica)}
    assert endpoint_of(url).sentinels.servers() == servers

    def state_in_flower(operation):
        return flower.get("/api/tasks").json().get(operation.id, {}).get("state")

    across = box.exec("echo once >>/runs; until [ -e /go ]; do sleep 0.2; done; cat /runs")
    eventually(lambda: replica.exists(claim_key(across.id)))
    eventually(lambda: state_in_flower(across) == "STARTED")
    secure.await_quorum()
    secure.services[secure.sentinels[0]].stop()
    # Hung, it closes no connection, as when its host loses power.
    with frozen(secure.services[secure.primary].process.pid):
        for part in parts.values():
            part.until(lambda part=part: "failed over" in part.log.read_text())
        assert replica.info()["role"] == "master"  # not sooner, as its promotion cuts its clients
        eventually(lambda: "node-1" in api.get("/v1/nodes").text)

        reply = api.post(f"/v1/sandboxes/{box.id}/exec", json={"cmd": ["touch", "/go"]})
        assert reply.json()["exit_code"] == 0
        assert across.get(120).stdout == b"once\n"
        # Events are not stored, and Flower takes a second to listen again.
        eventually(lambda: state_in_flower(across) == "SUCCESS")
        (child,) = (fork := box.fork(1)).get(120)
        assert replica.exists(RESULT_PREFIX + fork.id)
        assert child.exec("cat /runs").get(120).stdout == b"once\n"
        eventually(lambda: state_in_flower(fork) == "SUCCESS")
        assert "aenv.node-1.exec" in flower.get("/broker").text
        assert 'aenv_node_up{node="node-1"} 1.0' in api.get("/metrics").text

    # Had the failover lost a claim and its result, the client would send the task again.
    (snapshot := box.snapshot()).get()
    result = RESULT_PREFIX + snapshot.id
    assert replica.delete(claim_key(snapshot.id), result) == 2
    arguments = SnapshotRequest(sandbox=box.id).model_dump_json(), time.time() + 300
    with App(url, backend=None, max_retries=0) as app:
        queue = node_queue("node-1", SNAPSHOT.lane, shard_of(box.id))
        app.send_task(SNAPSHOT.name, arguments, task_id=snapshot.id, queue=queue, argsrepr=box.id)
    assert json.loads(eventually(lambda: replica.get(result)))["result"]["id"] == snapshot.get().id

    pages = "/workers", "/broker", "/worker/aenv@node-1", "/api/workers?refresh=1"
    shown = [flower.get(page).raise_for_status().text for page in pages]
    for text in (*shown, *(part.log.read_text() for part in parts.values())):
        assert not any(secret in text for secret in (PASSWORD, "%40word", SENTINEL_PASSWORD, _KEY))
