"""Telling what an agent brought on itself from what must not count against it."""

from collections.abc import Iterator
from contextlib import contextmanager

from aenv_broker.errors import AenvError, FileError, InvalidRequest, NotFound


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
    def watching(self, *, files: bool = False) -> Iterator[None]:
        """Lets through the errors that an agent can cause, with a command or else with `files`."""
        self.require_intact()
        expected = (InvalidRequest, FileError, NotFound) if files else (InvalidRequest,)
        try:
            yield
        except AenvError as error:
            if error.blame == "guest" or isinstance(error, expected):
                raise
            raise self.lose(error) from error

    def lose(self, cause: AenvError) -> EpisodeLost:
        self._loss = self._loss or f"{type(cause).__name__}: {cause}"
        return self._error_class(self._loss)
