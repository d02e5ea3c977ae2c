"""The way into a sandbox's guest, for as long as the sandbox's state allows it."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from aenv_broker.concurrency import Stopwatch
from aenv_broker.errors import (
    DeadlineExceeded,
    GuestError,
    InvalidRequest,
    SandboxPaused,
    SandboxReset,
)
from aenv_broker.lifecycle import State
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink, Link
from aenv_workers.guest.protocol import Op
from aenv_workers.guest.roots import RootLink
from aenv_workers.sandboxes.records import Record, refusal
from aenv_workers.store.formats import CommandDefaults, Composition
from aenv_workers.store.snapshots import SnapshotStore

_TAKES_COMMANDS = frozenset({State.RUNNING, State.SNAPSHOTTING, State.FORKING, State.RESUMING})
_FLUSH_SECONDS = 5
_REMEMBERED_COMMANDS = 1024
# E2B's clients name a process by its pid, so after a reset the guest counts on from one of these.
_FRESH_PIDS = range(100_000, 4_000_000)


class GuestAccess:
    def __init__(self, record: Record, store: SnapshotStore, nodes_ports: Collection[int]) -> None:
        hostname = record.info.id if record.info.state == State.CREATING else ""
        self.link = GuestLink(hostname, tunnel_ports=self.tunnel_ports)
        self.waits = Stopwatch()
        """It runs while the node keeps the guest waiting, for memory, disk or the repository."""
        self.defaults: CommandDefaults | None = None
        self.composition: Composition | None = None
        self._record = record
        self._store = store
        self._nodes_ports = nodes_ports
        self._begun: deque[str] = deque(maxlen=_REMEMBERED_COMMANDS)
        self._begun_before_reset: deque[str] = deque(maxlen=_REMEMBERED_COMMANDS)

    @property
    def generation(self) -> int:
        """It comes from the record, so it is the same after a restart and on another node."""
        reset_at = self._record.info.reset_at
        return round(reset_at.timestamp() * 1e6) if reset_at else 0

    def require_generation(self, generation: int | None) -> None:
        if generation not in (None, self.generation):
            raise self._reset_error()

    def tunnel_ports(self) -> list[int]:
        return sorted({*self._nodes_ports, *(each.port for each in self._record.info.tunnels)})

    def commands(self, service: str | None = None) -> GuestCommands:
        return GuestCommands(*self._within(service, self._require_awake("run commands")))

    async def commands_again(self, sent_at: float, service: str | None) -> GuestCommands:
        """For a command that may have begun already, perhaps before a pause."""
        if not self.defaults and (saved := self._record.info.saved_as):
            async with self._store.pin() as pins:
                manifest = await self._store.find(saved, pins)
            if manifest:
                self.defaults, self.composition = manifest.defaults, manifest.composition
        info = self._record.info
        if info.reset_at and info.reset_at.timestamp() > sent_at:
            raise self._reset_error()  # envd has forgotten it, and would run it twice
        if self.defaults and info.state == State.PAUSED and not info.disk_only:
            return GuestCommands(*self._within(service, self.defaults))
        return self.commands(service)

    def note_command(self, command: str) -> None:
        """Refuses one that envd has forgotten, which comes again if Redis has too."""
        self.require_not_lost(command)
        self._begun.append(command)

    def require_not_lost(self, command: str) -> None:
        if command in self._begun_before_reset:
            raise self._reset_error()

    def files(self, service: str | None = None) -> GuestFiles:
        link, defaults = self._within(service, self._require_awake("use files"))
        return GuestFiles(link, defaults.user)

    @asynccontextmanager
    async def deadline(self, seconds: float, action: str, asked: float = 0) -> AsyncIterator[None]:
        """As the link's. A wait that a pause has outlasted is not our failure."""
        try:
            async with self.link.deadline(seconds, action, asked, self.waits.seconds):
                yield
        except DeadlineExceeded:
            if (info := self._record.info).state == State.PAUSED:
                raise refusal(info, action) from None
            raise

    async def flush(self) -> None:
        """Hear the answers to what it was sent, which another node could not safely send again."""
        with suppress(TimeoutError, GuestError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.link.call(Op.FIND_ACCOUNT, "root")  # any will do: it answers in order

    def reset(self) -> None:
        """Its processes are gone, so no request of theirs may reach their successors."""
        self.link.close(self._reset_error())
        self.link = GuestLink(self._record.info.id, secrets.choice(_FRESH_PIDS), self.tunnel_ports)
        self._begun_before_reset += self._begun
        self._begun.clear()

    def _within(self, service: str | None, usual: CommandDefaults) -> tuple[Link, CommandDefaults]:
        composition = self.composition
        if service and not (composition and service in composition.images):
            has = (
                f"only {', '.join(composition.images)}"
                if composition
                else "as it is no Compose project"
            )
            raise InvalidRequest(
                f"sandbox {self._record.info.id} has no service {service!r}, {has}"
            )
        if not composition:
            return self.link, usual
        default = composition.project.default_service
        defaults = composition.defaults_of(service) if service and service != default else usual
        return RootLink(self.link, service or default), defaults

    def _reset_error(self) -> SandboxReset:
        return SandboxReset(f"sandbox {self._record.info.id} was rolled back or rebooted")

    def _require_awake(self, action: str) -> CommandDefaults:
        """In the states that pass quickly, the link holds a request until the guest runs again."""
        info = self._record.info
        if info.state == State.RESUMING and not self.defaults:  # so that a stream waits on
            raise SandboxPaused(f"sandbox {info.id} cannot {action}: it has yet to resume")
        if info.state not in _TAKES_COMMANDS or not self.defaults:
            raise refusal(info, action)
        return self.defaults
