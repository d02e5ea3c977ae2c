"""The last resort when memory or disk runs out: one machine ends, rather than all suffer."""

import asyncio
import shutil
import time

from aenv_broker.errors import DiskFull, NoCapacity
from aenv_workers.sandboxes.host import Host

_LAST_OF_THE_RESERVE = 0.2
_GRACE_SECONDS = 15  # for releases and balloons to help
_FREEING_SECONDS = 2  # before what an ended machine held shows as free
_NOTABLE_SHARE = 1 / 16  # of the disk's reserve


class Evictions:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._tenants = host.admission.tenants
        self._last_had_memory = time.monotonic()

    async def end_memory_hog(self) -> None:
        memory = self._host.admission.memory()
        deficit = memory.reserve * _LAST_OF_THE_RESERVE - memory.available
        if deficit <= 0:
            self._last_had_memory = time.monotonic()
        elif time.monotonic() > self._last_had_memory + _GRACE_SECONDS:
            used = {tenant: tenant.private_bytes() for tenant in self._tenants}
            if deficit < sum(used.values()):  # else the fault is not the guests'
                worst = max(used, key=used.__getitem__)
                worst.fail(
                    NoCapacity(
                        f"node {self._host.id} ran out of memory and ended it, as it was using "
                        f"the most: {used[worst] >> 20} MiB"
                    )
                )
                await asyncio.sleep(_FREEING_SECONDS)

    async def end_disk_filler(self) -> None:
        reserve = self._host.settings.storage.reserve_mb << 20
        if (free := shutil.disk_usage(self._host.layout.folder).free) >= reserve:
            return
        written = {tenant: tenant.unsealed_bytes() for tenant in self._tenants}
        worst = max(written, key=written.__getitem__, default=None)
        too_much = reserve * (_NOTABLE_SHARE if free < reserve * _LAST_OF_THE_RESERVE else 1)
        if worst and written[worst] > too_much:
            worst.fail(
                DiskFull(
                    f"the node's disk was nearly full, and at {written[worst] >> 20} MiB this "
                    "sandbox had written the most"
                )
            )
            await asyncio.sleep(_FREEING_SECONDS)
