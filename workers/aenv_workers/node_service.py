"""Everything that a worker runs on its event loop, from recovery to an orderly stop."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aenv_broker.connection import connect
from aenv_broker.errors import AenvError, BrokerUnavailable, SandboxFailed, SetupError
from aenv_broker.lifecycle import State
from aenv_broker.models import NodeInfo
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_workers.background import Background
from aenv_workers.configuration import NodeConfiguration
from aenv_workers.data_port import data_port_service
from aenv_workers.sandboxes import templates
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.ledger import Ledger
from aenv_workers.sandboxes.node import LocalNode
from aenv_workers.sandboxes.recovery import recover
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.sandboxes.snapshots import Snapshots
from aenv_workers.storage.exports import Exports
from aenv_workers.storage.repository import Repository
from aenv_workers.storage.staging import Staging
from aenv_workers.storage.store import SnapshotStore
from aenv_workers.supervision.launch_calls import READY, Nothing
from aenv_workers.vmm.process import keeper_of
from aenv_workers.vmm.protocol import Vmm

log = logging.getLogger(__name__)

_BEATS_A_LEASE = 5
_REDIS_TRIES = 30
_SAVING_SECONDS = 240  # within the keeper's grace


class NodeService:
    def __init__(self, configuration: NodeConfiguration, vmm: Vmm, boot_id: str) -> None:
        settings, layout = configuration.settings, configuration.layout
        self._id = configuration.node
        self._boot_id = boot_id
        self._data_key = secrets.token_hex(16)
        self._redis = connect(configuration.redis_url)
        self._nodes = NodeRecords(self._redis)

        background, exports = Background(), Exports(layout)
        self._repository = Repository(configuration.repository)
        store = SnapshotStore(Staging(layout.staging), self._repository, exports, background)
        ledger = Ledger(SandboxRecords(self._redis), settings.node.max_microvms)
        self._host = host = Host(settings, layout, vmm, exports, store, ledger, background)
        self._registry = Registry(host)
        self._snapshots = Snapshots(host, SnapshotRecords(self._redis))
        self.node = LocalNode(
            self._id,
            host,
            self._registry,
            templates.Templates(host, configuration.cache),
            self._snapshots,
        )

    async def start(self) -> None:
        self._host.store.staging.prepare()
        self._repository.prepare()
        await _once_redis_answers(self._nodes.all)
        await recover(self._host, self._registry, self._id)
        await self._snapshots.recover(self._id)
        self._data_port = await self._open_data_port()

    async def advertise(self) -> None:
        """Call it once the queues are being consumed."""
        await keeper_of(self._host.layout).call(READY, Nothing())
        self._host.background.start(self._beat())

    async def stop(self) -> None:
        """Running sandboxes are killed. Paused ones and snapshots are uploaded, and so kept."""
        store = self._host.store
        self._data_port.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                await asyncio.gather(*map(self._put_away, self._registry))
                for snapshot in store.uploading():
                    if not snapshot.startswith(templates.ID_PREFIX):  # those can wait
                        with suppress(AenvError):
                            await store.uploaded(snapshot)
        store.abandon_uploads()

    async def close(self) -> None:
        await self._host.background.cancel_all()
        with suppress(BrokerUnavailable):
            await self._host.ledger.catch_up()
            await self._nodes.withdraw(self._id)
        await self._redis.aclose()

    async def _put_away(self, sandbox: Sandbox) -> None:
        cause = "its node was stopped"
        if sandbox.info.state in (State.PAUSING, State.PAUSED):
            try:
                await self._host.background.finish(sandbox.pause_and_release())
                return
            except (AenvError, OSError) as error:
                cause += f", and it could not be saved: {error}"
        await sandbox.end(SandboxFailed(cause))

    async def _open_data_port(self) -> asyncio.Server:
        node = self._host.settings.node
        serve = data_port_service(self._registry, self._data_key).serve
        try:
            return await asyncio.start_server(serve, node.listen, node.data_port, backlog=1024)
        except OSError as error:
            raise SetupError(f"cannot listen on {node.listen}:{node.data_port}: {error}") from None

    async def _beat(self) -> None:
        node, ledger = self._host.settings.node, self._host.ledger
        everywhere = node.listen in ("0.0.0.0", "::")
        info = NodeInfo(
            id=self._id,
            boot_id=self._boot_id,
            pid=os.getpid(),
            platform=self._host.vmm.platform,
            data_host=node.advertise or (socket.gethostname() if everywhere else node.listen),
            data_port=self._data_port.sockets[0].getsockname()[1],
            max_microvms=node.max_microvms,
        )
        while True:
            try:
                lease_stood = await self._nodes.renew(
                    info, self._data_key, ledger.microvms, node.lease_seconds
                )
                if not lease_stood:  # then Redis may have lost the records too
                    ledger.write_later(box.info for box in self._registry)
                await ledger.catch_up()
            except BrokerUnavailable as error:
                log.warning("%s", error)
            await asyncio.sleep(node.lease_seconds / _BEATS_A_LEASE)


async def _once_redis_answers(ask: Callable[[], Awaitable[object]]) -> None:
    for tries_left in reversed(range(_REDIS_TRIES)):
        try:
            await ask()
            return
        except BrokerUnavailable:
            if not tries_left:
                raise
            await asyncio.sleep(1)
