"""Telling what an agent brought on itself from what must not count against it."""

import errno
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

from aenv_broker.errors import (
    AenvError,
    DeadlineExceeded,
    FileError,
    GuestCrashed,
    GuestTooLarge,
    GuestUnresponsive,
    InvalidRequest,
    NotFound,
    SandboxKilled,
)
from aenv_broker.lifecycle import TIMED_OUT
from aenv_client import Sandbox

_NOTICEABLE_SECONDS = 10
# Of this machine. No name or content that an agent gives a file leads to one.
_HOSTS_TROUBLES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO, errno.EROFS)


class Mark(NamedTuple):
    at: float
    delayed_seconds: float = 0
    waited_seconds: float = 0


class EpisodeLost(RuntimeError):
    """The episode has no honest score, through no fault of the agent. Run it again."""


class LossTracker:
    """Once lost it stays lost: frameworks and agents swallow errors, and go on to grade."""

    def __init__(self, error_class: type[EpisodeLost] = EpisodeLost) -> None:
        self.loss: EpisodeLost | None = None
        self.is_wrecked = False
        """The agent has crashed or hung its guest."""
        self._error_class = error_class

    def require_intact(self) -> None:
        if self.loss:
            raise self._error_class(*self.loss.args)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Lets through the errors that an agent can cause. Any other loses the episode."""
        self.require_intact()
        try:
            yield
        except AenvError as error:
            if not _is_the_agents(error):
                raise self.lose(error) from error
            self.is_wrecked |= isinstance(error, GuestCrashed | GuestTooLarge | GuestUnresponsive)
            raise

    async def review(self, box: Sandbox) -> None:
        """Looks for the failures of ours that no call had to meet, such as a network's."""
        with suppress(AenvError, EpisodeLost), self.watching():
            try:
                await box.check_network()
            except NotFound as error:  # of the sandbox itself
                self.lose(error)

    @asynccontextmanager
    async def timing(self, box: Sandbox) -> AsyncIterator[None]:
        began = await self.mark(box)
        try:
            yield
        except TimeoutError:
            await self.review_timeout(box, began)
            raise

    async def mark(self, box: Sandbox) -> Mark:
        with suppress(AenvError):  # the calls that matter will meet it too
            usage = await box.usage()
            return Mark(time.monotonic(), usage.delayed_seconds, usage.waited_seconds)
        return Mark(time.monotonic())

    async def review_timeout(self, box: Sandbox, began: Mark) -> None:
        """It is the agent's, unless the host took most of the time."""
        now = await self.mark(box)
        elapsed, delay = now.at - began.at, now.delayed_seconds - began.delayed_seconds
        if (delay := max(delay, now.waited_seconds - began.waited_seconds)) > max(
            elapsed / 2, _NOTICEABLE_SECONDS
        ):
            self.lose(DeadlineExceeded(f"its node kept {box.id} waiting for {delay:.0f} s"))

    def lose(self, cause: BaseException) -> EpisodeLost:
        self.loss = self.loss or self._error_class(f"{type(cause).__name__}: {cause}")
        return self._error_class(*self.loss.args)


def _is_the_agents(error: AenvError) -> bool:
    if error.blame != "caller":
        return error.blame == "guest"
    if isinstance(error, SandboxKilled):  # or stalling would earn a retry
        return str(error).endswith(TIMED_OUT)
    if isinstance(cause := error.__cause__, OSError) and cause.errno in _HOSTS_TROUBLES:
        return False
    return isinstance(error, InvalidRequest | FileError | NotFound)
