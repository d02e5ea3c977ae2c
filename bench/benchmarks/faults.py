"""The faults of the chaos run. Each is aimed at a sandbox that is in the middle of a command."""

import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from aenv_bench.host.pages import vmm_of
from aenv_client import AenvError, SandboxInfo
from tests.rigs.waiting import eventually

LEASE_SECONDS, LOST_AFTER_SECONDS = 6, 10
_RETURN_SECONDS = 300


@dataclass(frozen=True)
class Fault:
    kind: str
    severity: float
    """From 0 to 1."""


class Saboteur:
    """Faults in different parts may overlap. Those in one part take turns."""

    def __init__(self, cluster: Any, nodes: list[Any], s3: Any) -> None:
        self.injected: Counter[str] = Counter()
        self._cluster = cluster
        self._nodes = {node.id: node for node in nodes}
        self._s3 = s3
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def inject(self, fault: Fault, victim: SandboxInfo, begun: Callable[[], object]) -> bool:
        """Returns when the part is back, and says whether there was anything to hit."""
        part, strike = _KINDS[fault.kind]
        with self._turns[part or victim.node]:
            try:
                with strike(self, victim, fault.severity):
                    self.injected[fault.kind] += 1
                    begun()
            except ProcessLookupError:
                return False
        return True

    @contextmanager
    def _kill_worker(self, victim: SandboxInfo, _: float) -> Iterator[None]:
        yield from self._restart(victim, "celery")

    @contextmanager
    def _kill_block_server(self, victim: SandboxInfo, _: float) -> Iterator[None]:
        yield from self._restart(victim, "blocks")

    @contextmanager
    def _kill_vmm(self, victim: SandboxInfo, _: float) -> Iterator[None]:
        os.kill(vmm_of(self._nodes[victim.node].folder / "vms", victim.id), signal.SIGKILL)
        yield

    @contextmanager
    def _stall_node(self, victim: SandboxInfo, severity: float) -> Iterator[None]:
        yield from self._freeze(victim, 1 + severity * LEASE_SECONDS)

    @contextmanager
    def _lose_node(self, victim: SandboxInfo, severity: float) -> Iterator[None]:
        yield from self._freeze(victim, LOST_AFTER_SECONDS + 4 + 4 * severity)

    @contextmanager
    def _restart_redis(self, _: SandboxInfo, severity: float) -> Iterator[None]:
        with self._cluster.redis_down():
            yield
            time.sleep(1 + 4 * severity)

    @contextmanager
    def _empty_redis(self, _: SandboxInfo, severity: float) -> Iterator[None]:
        with self._cluster.redis_down(keep_data=False):
            yield
            time.sleep(2 * severity)

    @contextmanager
    def _stop_s3(self, _: SandboxInfo, severity: float) -> Iterator[None]:
        with self._s3.down():
            yield
            time.sleep(5 + 10 * severity)

    def _restart(self, victim: SandboxInfo, role: str) -> Iterator[None]:
        node = self._nodes[victim.node]
        os.kill(pid := node.pid_of(role), signal.SIGKILL)
        yield

        def is_back() -> bool:
            with suppress(ValueError, AenvError):  # there is no such process, or no Redis
                return bool(node.pid_of(role) != pid and (info := node.info()) and info.pid != pid)
            return False

        eventually(is_back, _RETURN_SECONDS, 0.5)

    def _freeze(self, victim: SandboxInfo, seconds: float) -> Iterator[None]:
        with self._nodes[victim.node].frozen():
            yield
            time.sleep(seconds)


_KINDS: dict[str, tuple[str | None, Callable[[Saboteur, SandboxInfo, float], Any]]] = {
    "worker killed": (None, Saboteur._kill_worker),
    "block server killed": (None, Saboteur._kill_block_server),
    "VMM killed": (None, Saboteur._kill_vmm),
    "node frozen briefly": (None, Saboteur._stall_node),
    "node frozen until given up": (None, Saboteur._lose_node),
    "Redis restarted": ("redis", Saboteur._restart_redis),
    "Redis restarted empty": ("redis", Saboteur._empty_redis),
    "S3 stopped": ("s3", Saboteur._stop_s3),
}
"""Each with the part that it hits, if that is not the victim's node."""
KINDS = tuple(_KINDS)


def schedule(seed: int, episodes: int, rounds: int) -> dict[int, Fault]:
    """The episodes that set off a fault. Each round has each kind once."""
    rng = random.Random(seed)
    kinds = [kind for _ in range(rounds) for kind in rng.sample(KINDS, len(KINDS))]
    triggers = sorted(rng.sample(range(episodes), len(kinds)))
    return {at: Fault(kind, rng.random()) for at, kind in zip(triggers, kinds, strict=True)}
