"""When a node is about to run out of memory or disk, one machine ends, rather than all suffer."""

import asyncio
import shutil
import time
from collections.abc import Collection

from aenv_broker.errors import AenvError, DiskFull, NoCapacity
from aenv_broker.models import Fault
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.machine import Machine
from aenv_workers.system.background import every
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.worker import calls
from aenv_workers.worker.peers import Peers

_WATCH_SECONDS = 0.5
_LAST_OF_THE_RESERVE = 0.2
_GRACE_SECONDS = 15  # for releases and balloons to help
_FREEING_SECONDS = 2  # before what an ended machine held shows as free
_NOTABLE_SHARE = 1 / 16  # of the disk's reserve


class LastResort:
    """The lead worker's. It chooses among the machines of all."""

    def __init__(
        self, configuration: NodeConfiguration, admission: Admission, peers: Peers
    ) -> None:
        self._configuration, self._admission, self._peers = configuration, admission, peers
        self._last_had_memory = time.monotonic()

    async def watch(self) -> None:
        await asyncio.gather(
            every(_WATCH_SECONDS, self._end_memory_hog),
            every(_WATCH_SECONDS, self._end_disk_filler),
        )

    async def _end_memory_hog(self) -> None:
        memory = self._admission.memory()
        deficit = memory.reserve * _LAST_OF_THE_RESERVE - memory.available
        if deficit <= 0:
            self._last_had_memory = time.monotonic()
        elif time.monotonic() > self._last_had_memory + _GRACE_SECONDS:
            used = (await self._weigh()).memory
            if deficit < sum(used.values()):  # else the fault is not the guests'
                worst = max(used, key=used.__getitem__)
                cause = NoCapacity(
                    f"node {self._configuration.node} ran out of memory and ended it, as it "
                    f"was using the most: {used[worst] >> 20} MiB"
                )
                await self._end(worst, cause)

    async def _end_disk_filler(self) -> None:
        reserve = self._configuration.settings.storage.reserve_mb << 20
        if (free := shutil.disk_usage(self._configuration.layout.folder).free) >= reserve:
            return
        written = (await self._weigh()).written
        worst = max(written, key=written.__getitem__, default=None)
        too_much = reserve * (_NOTABLE_SHARE if free < reserve * _LAST_OF_THE_RESERVE else 1)
        if worst and written[worst] > too_much:
            cause = DiskFull(
                f"the node's disk was nearly full, and at {written[worst] >> 20} MiB this "
                "sandbox had written the most"
            )
            await self._end(worst, cause)

    async def _weigh(self) -> calls.Weights:
        shares = await self._peers.ask_all(calls.WEIGH)
        return calls.Weights(
            memory={vmm: size for share in shares for vmm, size in share.memory.items()},
            written={vmm: size for share in shares for vmm, size in share.written.items()},
        )

    async def _end(self, vmm: str, cause: AenvError) -> None:
        await self._peers.tell_all(calls.SACRIFICE, calls.Sacrifice(vmm=vmm, cause=Fault.of(cause)))
        await asyncio.sleep(_FREEING_SECONDS)


def weigh(machines: Collection[Machine]) -> calls.Weights:
    return calls.Weights(
        memory={machine.process.name: machine.used_bytes() for machine in machines},
        written={machine.process.name: machine.unsealed_bytes() for machine in machines},
    )


def sacrifice(machines: Collection[Machine], request: calls.Sacrifice) -> None:
    for machine in [each for each in machines if each.process.name == request.vmm]:
        machine.fail(request.cause.as_error())
