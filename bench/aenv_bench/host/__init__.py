"""What the node itself costs. Guests' own execution is left out, so emulation hides none of it."""

from collections.abc import AsyncIterator

from aenv_bench.host import costs, pages, reads
from aenv_bench.results import Row
from aenv_bench.rig import Rig


async def measure(rig: Rig) -> AsyncIterator[Row]:
    for part in (costs, pages, reads):
        async for row in part.measure(rig):
            yield row
