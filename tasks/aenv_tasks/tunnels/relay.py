"""One connection through a tunnel, from beginning to end."""

import asyncio

from aenv_broker.concurrency import side_by_side
from aenv_broker.errors import as_aenv_error
from aenv_tasks.tunnels.ends import (
    SILENCE_SECONDS,
    GuestEnd,
    OnFault,
    Target,
    TargetEnd,
    TargetLost,
)
from aenv_tasks.tunnels.http import carry_requests

_PARTING_SECONDS = 2


async def relay(guest: GuestEnd, target: Target, on_fault: OnFault) -> None:
    """A failure at either end resets the other, so that a cut stream never looks whole."""
    carry = _carry_bytes if target.address.scheme == "tcp" else carry_requests
    is_whole = False
    try:
        await side_by_side(carry(guest, target, on_fault), guest.watch())
        is_whole = True
    except asyncio.CancelledError:
        await guest.close(reset=True, seconds=_PARTING_SECONDS)
        raise
    except TargetLost:
        pass
    except Exception as error:  # noqa: BLE001
        if (failure := as_aenv_error(error)).blame == "infrastructure":
            await on_fault(failure)
    await guest.close(reset=not is_whole, seconds=SILENCE_SECONDS)


async def _carry_bytes(guest: GuestEnd, target: Target, on_fault: OnFault) -> None:
    async with target.connected(guest.sandbox, on_fault) as far:
        await side_by_side(_copy(guest, far), _copy(far, guest), until=asyncio.FIRST_EXCEPTION)


async def _copy(source: GuestEnd | TargetEnd, sink: GuestEnd | TargetEnd) -> None:
    while data := await source.read():
        await sink.write(data)
    await sink.close_write()
