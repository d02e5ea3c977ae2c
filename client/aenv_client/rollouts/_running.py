"""Keeping a bounded number of episodes under way, and handing over their results."""

import asyncio
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

from aenv_client.rollouts._blame import Failed
from aenv_client.rollouts._origin import Origin
from aenv_client.rollouts._playing import Play
from aenv_client.rollouts._supply import Supply
from aenv_client.rollouts.episodes import Act, EpisodeResult, Failure, Group

T = TypeVar("T")
V = TypeVar("V")


class Run(Generic[T, V]):
    """A set-up or an episode takes a slot, and has one sandbox at a time.

    So nothing waits for room while it holds some, and a full fleet cannot deadlock. Slots go in
    turn, which lets a task's episodes begin before later tasks are drawn.
    """

    def __init__(self, supply: Supply, groups: AsyncIterator[Group[T]], act: Act[T, V]) -> None:
        self._supply = supply
        self._act = act
        self._slots = asyncio.Semaphore(supply.terms.concurrency)
        self._room_for_results = asyncio.Semaphore(supply.terms.concurrency)
        self._results: asyncio.Queue[EpisodeResult[T, V] | None] = asyncio.Queue()
        self._error: BaseException | None = None
        self._work = asyncio.create_task(self._run(groups))
        self._work.add_done_callback(lambda _: self._results.put_nowait(None))

    async def next_result(self) -> EpisodeResult[T, V] | None:
        """After the last one, it raises whatever cut the run short."""
        if result := await self._results.get():
            self._room_for_results.release()
            return result
        self._results.put_nowait(None)  # for the next to ask
        if self._error:
            raise self._error
        return None

    async def stop(self) -> None:
        self._work.cancel()
        await self._supply.close()  # first, for a function that carries on when it is cancelled
        await asyncio.wait([self._work])

    async def _run(self, groups: AsyncIterator[Group[T]]) -> None:
        try:
            async with asyncio.TaskGroup() as running:
                try:
                    self._supply.job()  # which a closed fleet refuses
                    async for group in groups:
                        await self._slots.acquire()
                        running.create_task(self._run_group(group))
                except Exception as error:  # the tasks that were drawn still get their results
                    self._error = error
        except BaseExceptionGroup as errors:
            self._error = _first(errors)
        finally:
            await self._supply.close()

    async def _run_group(self, group: Group[T]) -> None:
        """It is given a slot for the set-up."""
        origin, failure = Origin(self._supply, group), None
        try:
            await origin.prepared()
        except Failed as failed:
            failure = failed.failure
        async with asyncio.TaskGroup() as playing:
            for fork in group.forks:
                playing.create_task(
                    self._play(Play(self._supply, group, origin, self._act, fork), failure)
                )
            asyncio.get_running_loop().call_soon(self._slots.release)  # once they are in line
        await origin.discard()

    async def _play(self, play: Play[T, V], setup_failure: Failure | None) -> None:
        async with self._slots:
            result = await play.result(setup_failure)
            await self._room_for_results.acquire()
            self._results.put_nowait(result)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
