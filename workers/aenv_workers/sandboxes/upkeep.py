"""What a worker does for its sandboxes, one at a time, while no caller waits for it."""

import asyncio
import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from aenv_broker.errors import AenvError, NotFound
from aenv_broker.lifecycle import State
from aenv_broker.tracing import about
from aenv_workers.gc.compaction import Compacted, Compactor
from aenv_workers.machine.machine import Machine
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.pins import Pins
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import every

log = logging.getLogger(__name__)

_COMPACTING_SECONDS, _TRIMMING_SECONDS, _CREDITING_SECONDS = 0.5, 5, 5
_NOTABLE_CPU_SECONDS = 0.03


class Upkeep:
    def __init__(self, registry: Registry, store: SnapshotStore, compactor: Compactor) -> None:
        self._registry, self._store, self._compactor = registry, store, compactor
        self._trimmed_at: WeakKeyDictionary[Machine, float] = WeakKeyDictionary()
        """In seconds of each one's CPU time, as an idle guest deletes nothing."""

    async def run(self) -> None:
        await asyncio.gather(
            every(_COMPACTING_SECONDS, self._compact_changed),
            every(_TRIMMING_SECONDS, self._trim_busy),
            every(_CREDITING_SECONDS, self._credit_waits),
        )

    async def _credit_waits(self) -> None:
        for sandbox in self._registry:
            if sandbox.info.state == State.RUNNING and sandbox.countdown.credit_waits():
                await sandbox.announce()

    async def _trim_busy(self) -> None:
        for sandbox in self._registry:
            if (machine := sandbox.machine) and sandbox.is_awake and machine.is_worth_trimming():
                ran = machine.cpu_seconds() - self._trimmed_at.get(machine, 0)
                if ran >= _NOTABLE_CPU_SECONDS:
                    await machine.trim(sandbox.guest.link, _TRIMMING_SECONDS)
                    self._trimmed_at[machine] = machine.cpu_seconds()

    async def _compact_changed(self) -> None:
        for sandbox in self._registry:
            is_busy = sandbox.hold.has_lock or self._store.is_uploading(sandbox.info.saved_as or "")
            can_change = sandbox.machine or self._store.repository.bucket.can_replace
            if can_change and not is_busy and sandbox.take_news_of_layers():
                with about(sandbox=sandbox.id):
                    try:
                        await self._compact(sandbox)
                    except (AenvError, OSError) as error:
                        log.info("its compaction is left for its next capture: %s", error)

    async def _compact(self, sandbox: Sandbox) -> None:
        async with self._store.pin() as pins:
            if sandbox.machine:
                pins.add((state := sandbox.machine.layers.state).layers)
            elif saved := sandbox.info.saved_as:
                state = await self._store.load(saved, pins)
            else:
                return
            own = set(state.own_layers)
            for other in self._registry:
                if other.machine and other is not sandbox:  # such as its fork
                    own.difference_update(other.machine.layers.state.layers)
            if compacted := await self._compactor.compact(state, pins, own, state.template_layers):
                await self._apply(compacted, sandbox, pins)

    async def _apply(self, compacted: Compacted, sandbox: Sandbox, pins: Pins) -> None:
        """The sandbox may have been paused or resumed meanwhile, even several times."""
        if saved := sandbox.info.saved_as:
            with suppress(NotFound):
                await self._store.uploaded(saved)
                await self._store.replace(compacted.applied_to(await self._store.load(saved, pins)))
        await sandbox.rebase(compacted)
