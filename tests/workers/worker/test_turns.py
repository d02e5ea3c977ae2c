"""Whose turn it is, among simulated guests that grow, work and idle."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from aenv_workers.machine.admission import Memory
from aenv_workers.worker.calls import Sample
from aenv_workers.worker.turns import Turns

MIB, TICK, CPUS = 1 << 20, 0.05, 4
TOTAL, RESERVE = 4000 * MIB, 400 * MIB
GROWTH, SWAPPING = 200 * MIB, 1000 * MIB  # a second


@dataclass
class Guest:
    name: str
    peak: int
    work: float
    """Seconds of a CPU, once it is at its peak."""
    size: int = 40 * MIB
    memory: int = 40 * MIB
    cpu: float = 0
    place: str = "running"
    wanted: str = "running"
    waited: float = 0
    longest_wait: float = 0
    swaps: int = 0

    def sample(self):
        facts = {"size": 2000 * MIB, "memory": self.memory, "cpu_seconds": self.cpu}
        began = datetime.fromtimestamp(0, UTC)
        return Sample(sandbox=self.name, began=began, place=self.place, wanted=self.wanted, **facts)

    def move(self):
        if self.wanted == "swapped" and self.memory:
            self.place, self.memory = "frozen", max(0, self.memory - int(SWAPPING * TICK))
            self.swaps += not self.memory
        else:
            self.place = self.wanted
        self.waited = self.waited + TICK if self.place != "running" else 0
        self.longest_wait = max(self.longest_wait, self.waited)

    def run(self, seconds):
        self.cpu += seconds
        if self.memory < self.size:
            self.memory = min(self.size, self.memory + int(4 * GROWTH * seconds))
        elif self.size < self.peak:
            self.memory = self.size = self.size + int(GROWTH * seconds)
        else:
            self.work -= seconds


def simulate(guests, idle=()):
    """Returns the seconds that it took, and the most memory that was used."""
    turns, now, most, left = Turns(CPUS), 1, 0, list(guests)
    while (left := [guest for guest in left if guest.work > 0]) and now < 3000:
        everyone = {guest.name: guest for guest in (*idle, *left)}
        most = max(most, used := sum(guest.memory for guest in everyone.values()))
        samples, memory = (
            [g.sample() for g in everyone.values()],
            Memory(TOTAL, TOTAL - used, RESERVE),
        )
        for name, place in turns.decide(samples, memory, now := now + TICK).items():
            everyone[name].wanted = place
        for guest in everyone.values():
            guest.move()
        running = [guest for guest in left if guest.place == "running"]
        for guest in running:
            guest.run(TICK * min(1, CPUS / len(running)))
    assert not left
    return now, most


@pytest.mark.parametrize("seed", range(3))
def test_all_finish_within_the_limit_and_the_cpus_stay_busy(seed):
    rng = random.Random(seed)
    guests = [Guest(f"g{n}", rng.randint(200, 900) * MIB, rng.uniform(2, 10)) for n in range(30)]
    least = sum(guest.work + guest.peak / GROWTH for guest in guests) / CPUS
    seconds, most = simulate(guests)
    assert most <= TOTAL and seconds < 1.3 * least
    assert sum(guest.swaps for guest in guests) < 2 * len(guests)


def test_guests_that_never_fit_together_each_get_their_slice():
    guests = [Guest(f"g{n}", 1900 * MIB, 150) for n in range(3)]
    assert simulate(guests)[1] <= TOTAL
    assert max(guest.longest_wait for guest in guests) < 100


def test_idle_guests_give_their_memory_up_and_are_hardly_kept_waiting():
    idle = [Guest(f"idle{n}", 0, 0, memory=800 * MIB) for n in range(4)]
    busy = [Guest(f"g{n}", 1000 * MIB, 20) for n in range(3)]
    seconds, most = simulate(busy, idle)
    assert most <= TOTAL and seconds < 35
    assert any(guest.swaps for guest in idle) and max(g.longest_wait for g in idle) < 5


@pytest.mark.parametrize(("count", "peak_mb"), [(1, 3600), (8, 1900), (25, 1200)])
def test_small_idle_guests_keep_nobody_waiting_for_ever(count, peak_mb):
    idle = [Guest(f"idle{n}", 0, 0, memory=100 * MIB) for n in range(count)]
    busy = [Guest(f"g{n}", peak_mb * MIB, 40) for n in range(2)]
    seconds, most = simulate(busy, idle)
    assert most <= TOTAL and seconds < 200


def test_nobody_is_held_while_there_is_room():
    guests = [Guest(f"g{n}", 300 * MIB, 1) for n in range(10)]
    simulate(guests)
    assert not any(guest.longest_wait for guest in guests)
