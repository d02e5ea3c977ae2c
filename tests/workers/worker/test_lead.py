"""When the lead starts, and that it waits for no worker for ever. The worker is a stand-in."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import NodeUnavailable, RepositoryRefused, RepositoryUnavailable, SetupError
from aenv_broker.records import NodeRecords
from aenv_broker.records.rooms import Load
from aenv_broker.rpc import Service
from aenv_broker.settings import Settings
from aenv_workers.gc.pin_query import PinQuery
from aenv_workers.network.way_out import HostNetwork
from aenv_workers.system.configuration import NodeConfiguration, NodeLayout
from aenv_workers.system.sockets import LocalPeer, serve_locally
from aenv_workers.worker import calls
from aenv_workers.worker import lead as lead_module
from aenv_workers.worker.membership import Standing
from aenv_workers.worker.peers import Peers
from tests.broker.test_records import node
from tests.rigs.redis_server import running_redis

REPLIES = {
    calls.RECOVER: calls.Recovered(vmms=[], links=[], is_needed=False),
    calls.SERVE: None,
    calls.TELL: None,
    calls.BEGIN_WATCH: calls.Pinned(layers=["layer"]),
    calls.END_WATCH: calls.Pinned(layers=["layer"]),
}


class Scene:
    def __init__(self, configuration, redis):
        self.redis, self.vms = redis, configuration.layout.vms
        self.unanswered = set()
        """The worker never answers the next call of each."""
        self.service = Service()
        for method in REPLIES:
            self.service.on(method, lambda _, method=method: self._answer(method))
        worker = AsyncMock(configuration=configuration, peers=Peers(configuration), redis=redis)
        worker.for_peers, worker.after_doubt, worker.templates = Mock(), [], Mock()
        worker.redis_may_have_forgotten = asyncio.Event()
        worker.store.staging = Mock(manifests=list, discards=list)
        worker.store.repository.bucket.is_remote = False
        worker.membership.standing = Standing(claim=None, answered_at=0, sure_until=0)
        self.worker, self.lead = worker, lead_module.Lead(worker)

    async def _answer(self, method):
        if method in self.unanswered:
            self.unanswered.remove(method)
            await asyncio.Future()
        return REPLIES[method]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    def call_in_haste(peer, method, request, seconds, call=LocalPeer.call):
        return call(peer, method, request, seconds and 1)

    @asynccontextmanager
    async def playing():
        (layout := NodeLayout(tmp_path)).vms.mkdir()
        configuration = NodeConfiguration(Settings(), "a", url, layout, tmp_path)
        async with asyncio.timeout(20), connect(url) as redis:
            await NodeRecords(redis).renew(node("a", room=1), "key", Load(), lease=60)
            made = Scene(configuration, redis)
            async with serve_locally(made.service, layout.worker_socket(0)):
                yield made

    monkeypatch.setattr(LocalPeer, "call", call_in_haste)
    monkeypatch.setattr(lead_module, "HostWatch", lambda *_: AsyncMock(found=HostNetwork()))
    monkeypatch.setattr(lead_module, "LastResort", lambda *_: AsyncMock())
    monkeypatch.setattr(lead_module, "give_turns", lambda *_: asyncio.Future())
    monkeypatch.setattr(lead_module, "Sweeper", lambda *_: AsyncMock())
    with running_redis(tmp_path) as url:
        yield playing


@pytest.mark.parametrize("has_guests", [False, True])
@pytest.mark.parametrize("fault", ["eviction", "refusal", "outage"])
def test_a_lasting_fault_stops_a_start_but_never_strands_guests(
    scene, monkeypatch, caplog, fault, has_guests
):
    async def scenario():
        async with scene() as made:
            if has_guests:
                (made.vms / "vm-1").mkdir()
            if fault == "eviction":
                await made.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
            else:
                kind = RepositoryRefused if fault == "refusal" else RepositoryUnavailable
                made.worker.membership.join.side_effect = kind(fault)
            if has_guests or fault == "outage":
                await made.lead._start()
                assert made.lead._has_served and fault in caplog.text
            else:
                with pytest.raises((SetupError, RepositoryRefused), match=fault):
                    await made.lead.run()

    holds_a_snapshot = calls.Recovered(vmms=[], links=[], is_needed=True)
    monkeypatch.setitem(REPLIES, calls.RECOVER, holds_a_snapshot)
    asyncio.run(scenario())


def test_a_recovery_that_never_ends_fails_the_start(scene):
    async def scenario():
        async with scene() as made:
            made.unanswered.add(calls.RECOVER)
            with pytest.raises(NodeUnavailable, match="worker 0 did not answer recover"):
                await made.lead.run()

    asyncio.run(scenario())


def test_collections_are_answered_after_a_worker_has_stood_still_but_no_watch_is_trusted(scene):
    async def scenario():
        async with scene() as made:
            running, query = asyncio.create_task(made.lead.run()), PinQuery(made.redis)
            made.unanswered.add(calls.BEGIN_WATCH)
            async with query.watching(is_thorough=True) as held:
                assert held == {"a": ["layer"]}
                made.unanswered.add(calls.END_WATCH)
                with pytest.raises(NodeUnavailable, match="run it again"):
                    await query.end()
            async with query.watching(is_thorough=True) as held:
                assert held == await query.end() == {"a": ["layer"]}
            assert not running.done()

    asyncio.run(scenario())
