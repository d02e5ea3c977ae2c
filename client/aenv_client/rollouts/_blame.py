"""Deciding whose fault an episode's failure was, and trying again when it was ours."""

import asyncio
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aenv_broker.errors import AenvError, Blame, WaitTimeout, as_aenv_error
from aenv_client.rollouts.episodes import Failure, Stage

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 30
_PRECEDENCE: tuple[Blame, ...] = ("infrastructure", "guest")


@dataclass
class Failed(Exception):
    failure: Failure


def blame_for(error: Exception) -> Blame:
    """An error of ours counts even if the user's code has wrapped it in one of its own."""
    blames = {cause.blame for cause in _causes(error, set()) if isinstance(cause, AenvError)}
    return next((blame for blame in _PRECEDENCE if blame in blames), "caller")


def is_stall(error: Exception, *, calls_are_open: bool) -> bool:
    """Whether it gave up waiting for the agent, and not for something else, such as its model."""
    kind = TimeoutError if calls_are_open else WaitTimeout
    causes = _causes(error, set())
    return blame_for(error) == "caller" and any(isinstance(cause, kind) for cause in causes)


def blamed(error: Exception, stage: Stage) -> Failure:
    if isinstance(error, Failed):
        return error.failure
    blame = blame_for(error)
    no_agent_has_run = blame == "guest" and stage == "setup"
    return Failure(error, "caller" if no_agent_has_run else blame, stage)


@contextmanager
def our_own_code() -> Iterator[None]:
    """None of the caller's runs within, so an error that has no type is a bug of ours."""
    try:
        yield
    except (AenvError, Failed):
        raise
    except Exception as error:
        raise as_aenv_error(error) from error


async def back_off(failures: int) -> None:
    """At random, so that the episodes of a lost node do not all come back at once."""
    longest = min(_FIRST_PAUSE * 2 ** min(failures - 1, 16), _LONGEST_PAUSE)
    await asyncio.sleep(random.SystemRandom().uniform(longest / 2, longest))


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    if not isinstance(error, AenvError):  # which has settled the blame for its own causes
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        context = None if error.__suppress_context__ else error.__context__
        for inner in (*members, error.__cause__, context):
            yield from _causes(inner, seen)
