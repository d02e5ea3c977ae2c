"""QMP, the protocol of QEMU's monitor: a JSON object on each line."""

import asyncio
import json
from itertools import count
from typing import Any

from aenv_broker.errors import VmmError
from aenv_broker.rpc import Streams


class Monitor:
    """The caller sets the deadlines. Nothing is read between calls, so an idle VM costs nothing."""

    def __init__(self, streams: Streams) -> None:
        self._reader, self._writer = streams
        self._ids = count(1)
        self._reading = asyncio.Lock()
        self._writer.write(b'{"execute": "qmp_capabilities"}\n')

    async def execute(self, command: str, **arguments: object) -> Any:
        async with self._reading:
            request = {"execute": command, "arguments": arguments, "id": next(self._ids)}
            self._writer.write(json.dumps(request).encode() + b"\n")
            while (reply := await self._read()).get("id") != request["id"]:
                pass  # an event, or the reply to a call that was given up on
        if "return" not in reply:
            raise VmmError(f"{command}: {reply.get('error')}")
        return reply["return"]

    async def await_migration(self) -> None:
        async with self._reading:
            while (details := (await self._read()).get("data")) != {"status": "completed"}:
                if details == {"status": "failed"}:
                    raise VmmError("QEMU refused the device state")

    def close(self) -> None:
        self._writer.close()

    async def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(await self._reader.readuntil()))
        except (ValueError, TypeError, RecursionError, asyncio.LimitOverrunError):
            raise VmmError("QEMU's monitor sent something that is not QMP") from None
