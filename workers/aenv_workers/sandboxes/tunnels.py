"""A sandbox's tunnels: hearing of its guest's callers, and handing each to whoever relays it.

The record says which tunnels a sandbox has, and each new link to its guest opens just their ports.
So they follow it through forks, rollbacks, reboots and moves, and no guest can claim another's.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    InvalidRequest,
    NotFound,
    TunnelUnavailable,
)
from aenv_broker.lifecycle import State
from aenv_broker.models import SandboxInfo, TunnelInfo
from aenv_broker.retry import doubling
from aenv_broker.tunnels import MAX_TUNNELS, TunnelSpec
from aenv_tasks.tunnels.calls import MAX_CALLERS, Answer, Caller, channel_of
from aenv_tasks.tunnels.ends import GuestEnd, Target
from aenv_tasks.tunnels.relay import relay
from aenv_workers.guest.ports import GuestCaller, GuestPorts
from aenv_workers.sandboxes.guest_access import GuestAccess
from aenv_workers.sandboxes.records import Record
from aenv_workers.system.background import Background

_CALLERS_PER_SECOND = 200
_ABSENCE_SECONDS = 5  # of a client, which takes a moment to come back after Redis has
_ANSWER_SECONDS = 60  # well within the lease that envd gives a caller
_TELLING_SECONDS = 5
_FIRST_RETRY, _LAST_RETRY = 0.25, 2

Amend = Callable[[Callable[[SandboxInfo], dict[str, Any]]], Awaitable[None]]
"""Changes the record, in its turn among the sandbox's other changes."""


class Relayers:
    """Who relays for a worker's sandboxes: the worker for the node's tunnels, else a client."""

    def __init__(self, specs: Iterable[TunnelSpec], redis: Any) -> None:
        self.targets = {spec.port: Target(spec) for spec in specs}
        self._redis = redis

    async def announce(self, client: str, caller: Caller) -> bool:
        """Returns whether the client is there to hear it."""
        return bool(await self._redis.publish(channel_of(client), caller.model_dump_json()))


class Tunnels:
    def __init__(
        self,
        record: Record,
        guest: GuestAccess,
        relayers: Relayers,
        background: Background,
        amend: Amend,
    ) -> None:
        self._record, self._guest, self._relayers = record, guest, relayers
        self._background, self._amend = background, amend
        self._serving: asyncio.Task[None] | None = None
        self._answers: dict[tuple[int, str], asyncio.Future[bool]] = {}
        self._had_another_worker = record.info.state != State.CREATING

    def serve(self) -> None:
        """From now until `stop`, if it has any."""
        if self._guest.tunnel_ports() and not self._serving and not self._record.info.cause:
            self._serving = self._background.start(self._serve())

    def stop(self) -> None:
        if self._serving:
            self._serving.cancel()

    async def open(self, tunnel: TunnelInfo) -> None:
        """It takes the place of any other on that port, such as one that a fork inherited."""

        def added(info: SandboxInfo) -> dict[str, Any]:
            others = [each for each in info.tunnels if each.port != tunnel.port]
            if len(others) >= MAX_TUNNELS:
                raise InvalidRequest(f"a sandbox can have {MAX_TUNNELS} tunnels")
            return {"tunnels": (*others, tunnel)}

        if tunnel.port in self._relayers.targets:
            raise InvalidRequest(f"port {tunnel.port} is one of the node's network.tunnels")
        ports = GuestPorts(self._guest.commands().link)
        await self._amend(added)
        try:
            await ports.listen(self._guest.tunnel_ports(), needed=tunnel.port)
        except BaseException:
            self._background.start(self.close(tunnel))
            raise
        self.serve()

    async def close(self, tunnel: TunnelInfo) -> None:
        await self._amend(lambda info: {"tunnels": tuple(t for t in info.tunnels if t != tunnel)})
        with suppress(AenvError, TimeoutError):  # then its next link tells the guest
            async with asyncio.timeout(_TELLING_SECONDS):
                await GuestPorts(self._guest.commands().link).listen(self._guest.tunnel_ports())

    async def answer(self, request: Answer) -> None:
        answer = self._answers.get((self._guest.generation, request.connection))
        if not answer or answer.done():
            raise NotFound("that caller is not waiting")
        answer.set_result(request.is_open)

    async def note_fault(self, fault: AenvError) -> None:
        """The first is kept, for `check_network`."""
        if not self._record.info.tunnel_fault:
            with suppress(AenvError):  # it has ended
                await self._amend(lambda info: {"tunnel_fault": info.tunnel_fault or str(fault)})

    async def _serve(self) -> None:
        link, after = self._guest.link, 0
        pauses = doubling(_FIRST_RETRY, _LAST_RETRY)
        tasks: set[asyncio.Task[None]] = set()
        try:
            while True:
                if link is not self._guest.link:  # it was rolled back, or rebooted
                    link, after = self._guest.link, 0
                try:
                    callers = await (ports := GuestPorts(link)).callers(after)
                except AenvError:
                    await asyncio.sleep(next(pauses) if link is self._guest.link else 0)
                    continue
                for caller in callers:
                    after = max(after, caller.number)
                    orphaned = caller.is_known and self._had_another_worker
                    tasks.add(task := start_task(self._hand_over(ports, caller, orphaned)))
                    task.add_done_callback(tasks.discard)
                self._had_another_worker = False
                await asyncio.sleep(len(callers) / _CALLERS_PER_SECOND)
                while len(tasks) >= MAX_CALLERS:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_all(tasks)

    async def _hand_over(self, ports: GuestPorts, caller: GuestCaller, orphaned: bool) -> None:
        info = self._record.info
        guest = GuestEnd(ports, info.id, caller.connection)
        if tunnel := next((each for each in info.tunnels if each.port == caller.port), None):
            try:
                if caller.is_known or await self._offer(tunnel, caller.connection):
                    return
                await self.close(tunnel)
            except TunnelUnavailable as fault:
                await self.note_fault(fault)
        elif target := self._relayers.targets.get(caller.port):
            if not orphaned:
                await relay(guest, target, self.note_fault)
                return
            why = f"a connection to port {caller.port} was lost with the worker that relayed it"
            await self.note_fault(TunnelUnavailable(why))
        await guest.close(reset=True, seconds=_ANSWER_SECONDS)

    async def _offer(self, tunnel: TunnelInfo, connection: str) -> bool:
        """Returns whether its client still has the tunnel open."""
        info, generation = self._record.info, self._guest.generation
        caller = Caller(
            tunnel=tunnel.id,
            node=info.node,
            sandbox=info.id,
            generation=generation,
            connection=connection,
        )
        answer = self._answers[generation, connection] = asyncio.Future[bool]()
        began, absent_since = time.monotonic(), math.inf
        pauses = doubling(_FIRST_RETRY, _LAST_RETRY)
        try:
            while time.monotonic() < min(began + _ANSWER_SECONDS, absent_since + _ABSENCE_SECONDS):
                is_absent = False
                with suppress(BrokerUnavailable):
                    is_absent = not await self._relayers.announce(tunnel.client, caller)
                absent_since = min(absent_since, time.monotonic()) if is_absent else math.inf
                await asyncio.wait([answer], timeout=next(pauses))
                if answer.done():
                    return answer.result()
                if self._guest.generation != generation:
                    raise NotFound("the caller went with a rollback or a reboot")
        finally:
            del self._answers[generation, connection]
        raise TunnelUnavailable(
            f"the process that opened the tunnel on port {tunnel.port} does not answer"
        )
