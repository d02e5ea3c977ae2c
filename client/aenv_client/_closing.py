"""Handles that close at the end of a `with` or `async with` block."""

from abc import ABC, abstractmethod
from typing import Self

from aenv_client._operation import Operation


class Closing(ABC):
    @abstractmethod
    def close(self) -> Operation[None]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close().get()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
