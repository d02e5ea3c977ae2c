"""A node's two halves of a move: setting a sandbox aside, and taking one in."""

import asyncio
from contextlib import suppress

from aenv_broker.errors import BrokerUnavailable, IllegalState
from aenv_broker.models import SandboxInfo
from aenv_tasks import catalog
from aenv_tasks.runner import Call, handles
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.system.background import Background

_OFFER_SECONDS = 60  # after which it runs on here, as whoever was moving it may have died
_POLL_SECONDS = 0.05


class Migrations:
    def __init__(self, registry: Registry, background: Background) -> None:
        self._background = background
        self._registry = registry
        self._offers: dict[str, asyncio.Event] = {}
        """For each sandbox that is set aside, the event that calls its move off."""

    @handles(catalog.SET_ASIDE)
    async def set_aside(self, request: catalog.SandboxRequest, _: Call) -> SandboxInfo:
        """On return it is in the repository, and on offer to other nodes."""
        sandbox = await self._registry.get(request.sandbox)
        if request.sandbox in self._offers:
            raise IllegalState(f"sandbox {request.sandbox} is being moved already")
        self._offers[request.sandbox] = called_off = asyncio.Event()
        saved: asyncio.Future[None] = asyncio.Future()
        offering = self._background.start(self._offer(sandbox, saved, called_off))
        try:
            await asyncio.wait([saved, offering], return_when=asyncio.FIRST_COMPLETED)
            if offering.done():
                offering.result()
            info = await sandbox.await_upload()
        except BaseException:
            called_off.set()
            raise
        asyncio.get_running_loop().call_later(_OFFER_SECONDS, called_off.set)
        return info

    @handles(catalog.TAKE_IN)
    async def take_in(self, request: catalog.SandboxRequest, _: Call) -> SandboxInfo:
        """On the node that set it aside, this calls the move off."""
        if called_off := self._offers.get(request.sandbox):
            called_off.set()
        sandbox = await self._registry.get_or_take(request.sandbox, even_if_draining=True)
        return await self._background.finish(sandbox.finish_move())

    async def _offer(
        self, sandbox: Sandbox, saved: asyncio.Future[None], called_off: asyncio.Event
    ) -> None:
        try:
            async with sandbox.set_aside():
                saved.set_result(None)
                while not (called_off.is_set() or sandbox.info.cause):
                    await asyncio.sleep(_POLL_SECONDS)
                    with suppress(BrokerUnavailable):
                        await self._registry.disown_if_taken(sandbox)
        finally:
            del self._offers[sandbox.id]
