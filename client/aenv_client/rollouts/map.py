"""`Fleet.map`: keeping a bounded number of episodes under way, and handing over their results."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import Field

from aenv_broker.errors import IllegalState, InvalidRequest
from aenv_broker.schema import Request, Seconds
from aenv_broker.tracing import about
from aenv_client.rollouts._blame import Failed
from aenv_client.rollouts._callbacks import drawn_from
from aenv_client.rollouts._runner import EpisodeRunner
from aenv_client.rollouts._setup import TaskSetup
from aenv_client.rollouts._supply import Supply
from aenv_client.rollouts.episodes import (
    Act,
    EpisodeResult,
    Failure,
    Graders,
    Group,
    Setup,
    Sources,
)
from aenv_client.rollouts.grading.grader import Grader

T = TypeVar("T")
V = TypeVar("V")
R = TypeVar("R")

_THREAD = "aenv-map"

Tasks = Iterable[T] | AsyncIterable[T]


class Rollouts(Generic[T, V]):
    """The work begins with the first iteration, and ends when the loop is left.

    After `break`, Python ends an `async for` only later. `async with` waits for it.
    """

    def __init__(self, supply: Supply, groups: AsyncIterator[Group[T]], act: Act[T, V]) -> None:
        """Use `Fleet.map`."""
        self._scheduler = _Scheduler[T, V](supply, groups, act)
        self._used = False
        self._own_loop: _OwnLoop | None = None

    def __iter__(self) -> Iterator[EpisodeResult[T, V]]:
        self._claim()
        self._own_loop = loop = _OwnLoop()
        try:
            while self._own_loop and (result := loop.run(self._scheduler.next_result())):
                yield result
        finally:
            self._close(wait=_may_wait())

    async def __aiter__(self) -> AsyncIterator[EpisodeResult[T, V]]:
        self._claim()
        try:
            while result := await self._scheduler.next_result():
                yield result
        finally:
            await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """Give up the episodes of a `for` loop, and remove their sandboxes and snapshots."""
        self._close(wait=True)

    async def aclose(self) -> None:
        """Likewise, for either kind of loop."""
        await (asyncio.to_thread(self.close) if self._own_loop else self._scheduler.stop())

    def _close(self, *, wait: bool) -> None:
        loop, self._own_loop = self._own_loop, None
        if loop:
            stopping = loop.finish_with(self._scheduler.stop())
            if wait:
                stopping.result()

    def _claim(self) -> None:
        if self._used:
            raise IllegalState("the results of a map can be iterated only once")
        self._used = True


class _Sizes(Request):
    forks: Annotated[int, Field(ge=1, le=100_000)]
    timeout: Seconds


def groups_of(
    tasks: Tasks[T],
    source: Sources[T],
    setup: Setup[T] | None,
    grader: Graders[T],
    forks: int,
    timeout: float,
) -> AsyncIterator[Group[T]]:
    sizes = _Sizes.checked(forks=forks, timeout=timeout)
    if isinstance(tasks, str | bytes) or not isinstance(tasks, Iterable | AsyncIterable):
        raise InvalidRequest(f"tasks must be a list or an iterator, not {type(tasks).__name__}")
    if setup is not None and not callable(setup):
        raise InvalidRequest("setup must be a function of a sandbox and a task")
    if not (isinstance(grader, Grader | None) or callable(grader)):
        raise InvalidRequest("grader must be a Grader, or a function of a task that gives one")

    async def groups() -> AsyncIterator[Group[T]]:
        index = 0
        async for task in drawn_from(tasks):
            yield Group(task, index, range(sizes.forks), source, setup, grader, sizes.timeout)
            index += 1

    return groups()


class _Scheduler(Generic[T, V]):
    """A set-up or an episode takes a slot, and has one sandbox at a time.

    So nothing waits for room while it holds some, and a full fleet cannot deadlock. Slots go in
    turn, which lets a task's episodes begin before later tasks are drawn.
    """

    def __init__(self, supply: Supply, groups: AsyncIterator[Group[T]], act: Act[T, V]) -> None:
        self._supply = supply
        self._groups = groups
        self._act = act
        self._slots = asyncio.Semaphore(supply.options.concurrency)
        self._room_for_results = asyncio.Semaphore(supply.options.concurrency)
        self._results: asyncio.Queue[EpisodeResult[T, V] | None] = asyncio.Queue()
        self._error: BaseException | None = None
        self._work: asyncio.Task[None] | None = None

    async def next_result(self) -> EpisodeResult[T, V] | None:
        """The first call starts the run. After the last result, it raises what cut it short."""
        if not self._work:
            self._work = asyncio.create_task(self._run())
            self._work.add_done_callback(lambda _: self._results.put_nowait(None))
        if result := await self._results.get():
            self._room_for_results.release()
            return result
        self._results.put_nowait(None)  # for the next to ask
        if self._error:
            raise self._error
        return None

    async def stop(self) -> None:
        if not self._work:
            return
        self._work.cancel()
        await self._supply.close()  # first, for a function that carries on when it is cancelled
        if not self._work.done():  # else its loop may be another, and closed
            await asyncio.wait([self._work])

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as running:
                try:
                    self._supply.job()  # which a closed fleet refuses
                    async for group in self._groups:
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
        setup, failure = TaskSetup(self._supply, group), None
        try:
            await setup.prepared()
        except Failed as failed:
            failure = failed.failure
        async with asyncio.TaskGroup() as episodes:
            for fork in group.forks:
                episodes.create_task(self._run_episode(setup, fork, failure))
            asyncio.get_running_loop().call_soon(self._slots.release)  # once they are in line
        await setup.discard()

    async def _run_episode(self, setup: TaskSetup[T], fork: int, failure: Failure | None) -> None:
        async with self._slots:
            with about(episode=f"{setup.group.index}/{fork}"):
                result = await EpisodeRunner(setup, self._act, fork).result(filter(None, [failure]))
            await self._room_for_results.acquire()
            self._results.put_nowait(result)


class _OwnLoop:
    """Not the fleet's, on which an episode's function could not wait with `get`."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        threading.Thread(target=self._serve, name=_THREAD, daemon=True).start()

    def run(self, work: Coroutine[Any, Any, R]) -> R:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def finish_with(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        outcome.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._closing.set))
        return outcome

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())


def _may_wait() -> bool:
    """A generator is closed wherever it is collected: perhaps at exit, or on one of our loops."""
    return not (sys.is_finalizing() or threading.current_thread().name in ("aenv", _THREAD))


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
