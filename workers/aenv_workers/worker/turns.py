"""Whose turn it is, when a node's guests want more memory than it has.

Only a few guests may grow at a time, and the rest are frozen while they are still small. Frozen
and idle guests are swapped out as the room is needed. A guest gets its turn once there is room for
it to grow as large as others lately have, and keeps that until it is idle or its slice is up.
"""

import asyncio
import math
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass

from aenv_broker.lifecycle import State
from aenv_workers.machine.admission import Admission, Memory
from aenv_workers.sandboxes.hold import Place
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.worker import calls
from aenv_workers.worker.calls import Sample
from aenv_workers.worker.peers import Peers

_GROWTH_BYTES, _GROWING_SECONDS = 4 << 20, 1.5
_BUSY_SHARE, _IDLE_SECONDS = 0.02, 2  # of a CPU
_IDLE_BYTES = 64 << 20  # what an idle guest touches again, with its VMM
_SLICE_SECONDS = 30
_SLICE_BYTES_A_SECOND = 50 << 20  # so that a large guest, too, runs for far longer than it swaps
_PEAK_SECONDS = 60
_RELIEF_SECONDS = 5
_BRAKING_SECONDS = 0.3  # from one sample until a guest stands still that the next finds too large
_SAMPLING_SECONDS = 0.001  # between two samples, for each guest


@dataclass
class _Guest:
    """Its clock stands still while it is held, so it stays as busy as it was."""

    sample: Sample
    in_line_since: float
    turn_began: float | None = None
    had: int = _IDLE_BYTES
    """What it will need again at once."""
    growth: float = 0
    """In bytes a second."""
    clock: float = 0
    released_at: float = -math.inf
    grew_at: float = -math.inf
    worked_at: float = -math.inf

    def __post_init__(self) -> None:
        self.memory_mark, self.cpu_mark = self.sample.memory, (self.clock, self.sample.cpu_seconds)

    @property
    def is_held(self) -> bool:
        return self.sample.wanted != "running"

    @property
    def is_growing(self) -> bool:
        return self.clock - self.grew_at < _GROWING_SECONDS

    @property
    def is_idle(self) -> bool:
        return self.clock - self.worked_at >= _IDLE_SECONDS and not self.is_growing

    @property
    def is_leaving(self) -> bool:
        return self.sample.wanted == "swapped" and self.sample.place != "swapped"

    @property
    def lacks(self) -> int:
        is_fresh = self.clock - self.released_at < _IDLE_SECONDS
        return max(0, self.had - self.sample.memory) if self.is_held or is_fresh else 0

    @property
    def overrun(self) -> int:
        """What it would yet take, if it were running and told to stop."""
        return int(self.growth * _BRAKING_SECONDS)

    def follow(self, sample: Sample, seconds: float) -> None:
        gained, self.sample = max(0, sample.memory - self.sample.memory), sample
        if self.is_held or sample.place != "running":
            self.released_at, self.cpu_mark = self.clock, (self.clock, sample.cpu_seconds)
            self.memory_mark = max(self.had, sample.memory)
            return
        self.clock += seconds
        self.growth += (gained - self.growth * seconds) / max(seconds, _BRAKING_SECONDS)
        if sample.memory >= self.memory_mark + _GROWTH_BYTES:
            self.grew_at, self.memory_mark = self.clock, sample.memory
        if not self.lacks:
            self.memory_mark = min(self.memory_mark, sample.memory)
            self.had = min(sample.memory, _IDLE_BYTES) if self.is_idle else sample.memory
        if (elapsed := self.clock - self.cpu_mark[0]) >= _IDLE_SECONDS / 2:
            if sample.cpu_seconds - self.cpu_mark[1] >= elapsed * _BUSY_SHARE:
                self.worked_at = self.clock
            self.cpu_mark = self.clock, sample.cpu_seconds

    def claim(self, peak: int) -> int:
        size = self.overrun + (self.had if self.is_leaving else self.sample.memory + self.lacks)
        return max(size, min(peak, self.sample.size)) if self.is_growing else size


class Turns:
    """It only decides."""

    def __init__(self, cpus: int) -> None:
        self._cpus = cpus
        self._guests: dict[str, _Guest] = {}
        self._sampled_at = 0.0
        self._short_since: float | None = None
        self._peak, self._peaked_at = 0, 0.0

    @property
    def waiting(self) -> int:
        return sum(guest.is_held for guest in self._guests.values())

    def decide(
        self, samples: list[Sample], memory: Memory, now: float, *, is_relieving: bool = False
    ) -> dict[str, Place]:
        """Where those sandboxes should be that are not there. The `samples` come oldest first."""
        self._follow(samples, now)
        overrun = sum(guest.overrun for guest in self._guests.values() if not guest.is_held)
        if memory.headroom >= overrun and not self.waiting:
            self._short_since = None
            for guest in self._guests.values():
                guest.turn_began = None
            return {}
        self._short_since = self._short_since or now
        chosen, others = self._choose(memory, now)
        orders: dict[str, Place] = {
            guest.sample.sandbox: "frozen"
            for guest in others
            if not (guest.is_held or guest.is_idle)
        }
        if memory.is_exhausted or memory.available - memory.reserve / 4 < overrun:
            growing = (guest for guest in chosen if guest.is_growing and not guest.is_held)
            orders |= {guest.sample.sandbox: "frozen" for guest in growing}
        else:
            orders |= {guest.sample.sandbox: "running" for guest in self._ready(chosen, memory)}
        if is_relieving and now - self._short_since < _RELIEF_SECONDS and not memory.is_exhausted:
            others = [guest for guest in others if not guest.is_idle]  # a balloon costs them less
        return orders | {g.sample.sandbox: "swapped" for g in self._victims(chosen, others, memory)}

    def _follow(self, samples: list[Sample], now: float) -> None:
        seconds, self._sampled_at = min(now - self._sampled_at, _IDLE_SECONDS), now
        known, self._guests = self._guests, {}
        for sample in samples:
            guest = known.get(sample.sandbox) or _Guest(sample, now)
            was_idle = guest.is_idle
            guest.follow(sample, seconds if sample.sandbox in known else 0)
            if guest.is_idle != was_idle:
                guest.in_line_since, guest.turn_began = now, None
            self._guests[sample.sandbox] = guest
        busy = (guest.sample.memory for guest in self._guests.values() if not guest.is_idle)
        if (peak := max(busy, default=0)) >= self._peak or now - self._peaked_at > _PEAK_SECONDS:
            self._peak, self._peaked_at = peak, now

    def _choose(self, memory: Memory, now: float) -> tuple[list[_Guest], list[_Guest]]:
        """Those who may run, and the others. Each in the order of their claims."""
        guests = list(self._guests.values())
        for guest in guests:
            length = max(_SLICE_SECONDS, guest.sample.memory / _SLICE_BYTES_A_SECOND)
            if guest.turn_began and now - guest.turn_began > length:
                guest.in_line_since, guest.turn_began = now, None
            elif not (guest.turn_began or guest.is_held or guest.is_growing or guest.is_idle):
                guest.turn_began = now

        room = memory.headroom + sum(guest.sample.memory for guest in guests)
        chosen: list[_Guest] = []
        others: list[_Guest] = []
        growers, is_line_stopped = 0, False
        for guest in sorted(guests, key=_rank):
            is_in_line = not (guest.turn_began or guest.is_idle)
            is_barred = (guest.is_growing and growers >= self._cpus) or (
                is_in_line and is_line_stopped
            )
            if not chosen or (guest.claim(self._peak) <= room and not is_barred):
                chosen.append(guest)
                room, growers = room - guest.claim(self._peak), growers + guest.is_growing
                if not (guest.is_held or guest.is_idle):
                    guest.turn_began = guest.turn_began or now
            else:
                others.append(guest)
                guest.turn_began, is_line_stopped = None, is_line_stopped or is_in_line
        return chosen, others

    def _ready(self, chosen: list[_Guest], memory: Memory) -> Iterable[_Guest]:
        """Those who are held, and for whom the room is there. If waiting makes none, the first."""
        free = memory.headroom - sum(g.lacks + g.overrun for g in chosen if not g.is_held)
        guests = self._guests.values()
        is_still = all(not g.is_leaving if g.is_held else g.is_idle for g in guests)
        for guest in (guest for guest in chosen if guest.is_held and not guest.is_leaving):
            if guest.lacks + guest.overrun <= free or (is_still and guest is chosen[0]):
                free -= guest.lacks + guest.overrun
                yield guest

    def _victims(self, chosen: list[_Guest], others: list[_Guest], memory: Memory) -> list[_Guest]:
        def can_go(guest: _Guest) -> bool:
            return guest.sample.wanted != "swapped" and guest.sample.can_swap

        leaving = sum(guest.sample.memory for guest in self._guests.values() if guest.is_leaving)
        cushion = memory.reserve // 2 if any(guest.is_growing for guest in chosen) else 0
        short = cushion + sum(g.lacks + g.overrun for g in chosen) - memory.headroom - leaving
        victims = []
        for guest in filter(can_go, reversed(others)):
            is_worth_it = not guest.is_idle or guest.sample.memory > 2 * _IDLE_BYTES
            if short > 0 and (is_worth_it or memory.is_exhausted):
                victims.append(guest)
                short -= guest.sample.memory
        if memory.is_exhausted and not (victims or leaving):  # it comes back with what it touches
            return list(filter(can_go, chosen))[-1:]
        return victims


def _rank(guest: _Guest) -> tuple[int, float]:
    """Those who have their turn, then those in line, and last those who do nothing with memory."""
    kind = 0 if guest.turn_began else 2 if guest.is_idle and not guest.is_held else 1
    return kind, guest.in_line_since


def sample(sandboxes: Iterable[Sandbox]) -> list[Sample]:
    """One that is being captured stays in its place."""
    return [
        Sample(
            sandbox=box.id,
            began=box.info.started_at or box.info.created_at,
            size=box.info.resources.memory_mb << 20,
            memory=box.machine.used_bytes() if box.machine else 0,
            cpu_seconds=box.machine.cpu_seconds() if box.machine else 0,
            place=box.hold.place,
            wanted=box.hold.wanted,
            can_swap=box.hold.can_swap,
        )
        for box in sandboxes
        if box.info.state in (State.RUNNING, State.SNAPSHOTTING, State.FORKING)
        or box.hold.wanted != "running"
    ]


async def give_turns(admission: Admission, peers: Peers) -> None:
    """The lead worker does, for the sandboxes of all."""
    turns, must_look = Turns(len(os.sched_getaffinity(0))), True
    while True:
        memory, samples = admission.memory(), []
        if must_look or turns.waiting or memory.available < memory.total / 2:
            shares, must_look = await peers.ask_all(calls.SAMPLE), False
            samples = sorted((s for share in shares for s in share.samples), key=lambda s: s.began)
            is_relieving = any(share.is_relieving for share in shares)
            memory = admission.memory()
            left = memory._replace(available=memory.available - admission.wanted_bytes)
            if orders := turns.decide(samples, left, time.monotonic(), is_relieving=is_relieving):
                await peers.tell_all(calls.HOLD, calls.Orders(places=orders))
            must_look = bool(orders)
        admission.ledger.write("waiting", turns.waiting)
        await asyncio.sleep(max(memory.safe_seconds, len(samples) * _SAMPLING_SECONDS))
