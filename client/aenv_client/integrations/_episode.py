"""Telling what an agent brought on itself from what must not count against it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aenv_broker.errors import AenvError, FileError, InvalidRequest, NotFound
from aenv_client._sandbox import Sandbox


class EpisodeLost(RuntimeError):
    """The episode has no honest score, through no fault of the agent. Run it again."""


class Episode:
    """Once lost it stays lost: frameworks and agents swallow errors, and go on to grade."""

    def __init__(self, error_class: type[EpisodeLost] = EpisodeLost) -> None:
        self._error_class = error_class
        self._loss: str | None = None

    def require_intact(self) -> None:
        if self._loss:
            raise self._error_class(self._loss)

    @contextmanager
    def watching(self, *expected: type[AenvError]) -> Iterator[None]:
        """Lets through the errors that an agent can cause with a command, and those `expected`."""
        self.require_intact()
        try:
            yield
        except AenvError as error:
            if error.blame == "guest" or isinstance(error, (InvalidRequest, *expected)):
                raise
            raise self.lose(error) from error

    @asynccontextmanager
    async def watching_files(self, box: Sandbox) -> AsyncIterator[None]:
        try:
            with self.watching(FileError, NotFound):
                yield
        except NotFound:
            with self.watching():
                await box.refresh()  # in case it is the sandbox that is missing
            raise

    def lose(self, cause: AenvError) -> EpisodeLost:
        self._loss = self._loss or f"{type(cause).__name__}: {cause}"
        return self._error_class(self._loss)
