"""When waiting cannot save a node's memory or disk, one machine ends, rather than all suffer."""

import asyncio
import shutil
import time
from collections.abc import Collection

from aenv_broker.errors import AenvError, DiskFull, GuestTooLarge, NoCapacity
from aenv_broker.models import Fault
from aenv_workers.blockserver.calls import NOTABLE_SHARE
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.machine import Machine
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import every
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.worker import calls
from aenv_workers.worker.peers import Peers

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 30  # for swapping, or for a collection, to help
_FREEING_SECONDS = 2  # before what an ended machine held shows as free


class LastResort:
    """The lead worker's. It chooses among the machines of all."""

    def __init__(
        self, configuration: NodeConfiguration, admission: Admission, peers: Peers
    ) -> None:
        self._configuration, self._admission, self._peers = configuration, admission, peers
        self._last_had_memory = self._last_had_disk = time.monotonic()
        self._staging, self._most_room = Staging(configuration.layout.staging), 0

    async def watch(self) -> None:
        await asyncio.gather(
            every(_WATCH_SECONDS, self._end_memory_hog),
            every(_WATCH_SECONDS, self._end_disk_filler),
        )

    async def _end_memory_hog(self) -> None:
        """A build cannot be swapped out, and nor can anything be on a full disk."""
        if not (memory := self._admission.memory()).is_exhausted:
            self._last_had_memory = time.monotonic()
        elif time.monotonic() > self._last_had_memory + _GRACE_SECONDS:
            weights = await self._weigh()
            if -memory.headroom < sum(each.memory for each in weights):  # or it is not the guests
                worst = max(weights, key=lambda each: each.memory)
                is_too_large = worst.memory > memory.total - memory.reserve
                cause = (GuestTooLarge if is_too_large else NoCapacity)(
                    f"node {self._configuration.node} ran out of memory and ended it, as it "
                    f"was using the most: {worst.memory >> 20} MiB"
                )
                await self._end(worst, cause)

    async def _end_disk_filler(self) -> None:
        """A guest that is the cause by itself is to blame, so that it cannot earn a retry so."""
        reserve = self._configuration.settings.storage.reserve_mb << 20
        free = shutil.disk_usage(self._configuration.layout.folder).free
        self._most_room = max(self._most_room, free)
        if free >= reserve:
            self._last_had_disk = time.monotonic()
            return
        if not (weights := await self._weigh()):
            return
        worst = max(weights, key=lambda each: each.written)
        staged = await asyncio.to_thread(self._staging.used_bytes)
        room = max(self._most_room, free + staged + sum(each.written for each in weights))
        account = f"the node's disk was nearly full, and at {worst.written >> 20} MiB this sandbox"
        is_overdue = time.monotonic() > self._last_had_disk + _GRACE_SECONDS
        if worst.written > max(reserve, (room - reserve) / 2):
            await self._end(worst, GuestTooLarge(f"{account} had taken most of the room"))
        elif is_overdue and worst.written > reserve * NOTABLE_SHARE:
            await self._end(worst, DiskFull(f"{account} had written the most"))

    async def _weigh(self) -> list[calls.Weight]:
        return [each for share in await self._peers.ask_all(calls.WEIGH) for each in share.machines]

    async def _end(self, machine: calls.Weight, cause: AenvError) -> None:
        request = calls.Sacrifice(vmm=machine.vmm, cause=Fault.of(cause))
        await self._peers.tell_all(calls.SACRIFICE, request)
        await asyncio.sleep(_FREEING_SECONDS)


def weigh(machines: Collection[Machine]) -> calls.Weights:
    return calls.Weights(
        machines=[
            calls.Weight(
                vmm=machine.process.name,
                memory=machine.used_bytes(),
                written=machine.unsealed_bytes(),
            )
            for machine in machines
        ]
    )


def sacrifice(machines: Collection[Machine], request: calls.Sacrifice) -> None:
    for machine in [each for each in machines if each.process.name == request.vmm]:
        machine.fail(request.cause.as_error())
