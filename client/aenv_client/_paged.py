"""Results that are too long to hold, fetched a page ahead of the loop that uses them."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Generic, TypeVar

from aenv_client._operation import Operation
from aenv_client._session import Session

T = TypeVar("T")


class Paged(Generic[T]):
    """Iterate over it once, with `for` or `async for`."""

    def __init__(self, session: Session, pages: AsyncIterator[Sequence[T]]) -> None:
        self._session = session
        self._pages = pages

    def __iter__(self) -> Iterator[T]:
        coming = self._fetch()
        while (page := coming.get()) is not None:
            coming = self._fetch()
            yield from page

    async def __aiter__(self) -> AsyncIterator[T]:
        coming = self._fetch()
        while (page := await coming) is not None:
            coming = self._fetch()
            for item in page:
                yield item

    def _fetch(self) -> Operation[Sequence[T] | None]:
        async def fetch() -> Sequence[T] | None:
            return await anext(self._pages, None)

        return self._session.wait(fetch())
