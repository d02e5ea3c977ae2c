"""Noticing an episode's failures, and deciding whose fault each was."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from aenv_broker.errors import (
    AenvError,
    Blame,
    DeadlineExceeded,
    JobEnded,
    SandboxFailed,
    TunnelUnavailable,
    WaitTimeout,
    as_aenv_error,
)
from aenv_broker.lifecycle import State
from aenv_client._transport.session import Session
from aenv_client._transport.timeouts import despite_restart
from aenv_client.operation import Operation
from aenv_client.rollouts._callbacks import running_time_limit
from aenv_client.rollouts.episodes import Failure
from aenv_client.rollouts.transcript import Stage
from aenv_client.sandbox import Sandbox
from aenv_client.tunnel import Tunnel
from aenv_tasks import data_port
from aenv_tasks.catalog import SandboxRequest

_PRECEDENCE: tuple[Blame, ...] = ("infrastructure", "guest")
_LOOKING_SECONDS = 0.1
_PROMPT_SECONDS = 10
_NOTICEABLE_SECONDS = 2


@dataclass
class Failed(Exception):
    """Carries a failure whose blame is settled."""

    failure: Failure


def blame_for(error: Exception) -> Blame:
    """An error of ours counts even if the user's code has wrapped it in one of its own."""
    blames = {cause.blame for cause in _causes(error, set()) if isinstance(cause, AenvError)}
    return next((blame for blame in _PRECEDENCE if blame in blames), "caller")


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


class FaultWatcher:
    """Notices the infrastructure's failures, even those that the user's function catches.

    Agents' loops often turn every error into an observation and carry on. The episode would then be
    graded on work that it was kept from doing.
    """

    def __init__(self, box: Sandbox) -> None:
        self.box = self.watching(box)
        """The handle to use. Its forks and processes are watched too."""
        self.tunnels: list[Tunnel] = []
        """Those that were opened through it."""
        self._session = box._session
        self._fault: AenvError | None = None
        self._began = time.monotonic()
        self._open: set[str] = set()
        self._forks: list[str] = []

    def watching(self, box: Sandbox) -> Sandbox:
        return Sandbox(cast(Session, _WatchedSession(box._session, self._follow)), box.info)

    def is_stall(self, error: Exception) -> bool:
        """Whether the function gave up waiting for the agent, and not for, say, its model."""
        kind = TimeoutError if self._open else WaitTimeout
        causes = _causes(error, set())
        return blame_for(error) == "caller" and any(isinstance(cause, kind) for cause in causes)

    async def require_unharmed(self) -> None:
        """Raise the reason, if a call failed or the sandbox was lost through our fault."""
        refusal = self._fault or await self._session.run(self._refusal())
        if self._fault:
            raise self._fault
        if refusal:
            await self._session.run(self._explain(refusal))

    async def require_prompt(self, *, is_own_wait: bool) -> None:
        """Raise, if a wait may have run out because the node or its queue was slow.

        A limit that the function set on its `own` wait runs on while the node holds the sandbox.
        """
        box, elapsed = Sandbox(self._session, self.box.info), time.monotonic() - self._began
        try:
            async with asyncio.timeout(_PROMPT_SECONDS):
                usage, _ = await asyncio.gather(box.usage(), box.memory_usage())
        except TimeoutError:
            raise DeadlineExceeded(f"node {box.info.node} is slow to answer") from None
        except AenvError as error:
            if error.blame == "infrastructure":
                raise
        else:
            was_held = is_own_wait and usage.waited_seconds > _NOTICEABLE_SECONDS
            if was_held and await self._ends_given_the_time(box):
                raise DeadlineExceeded(f"the node held {box.id} for {usage.waited_seconds:.0f} s")
            if usage.delayed_seconds > max(elapsed / 2, _NOTICEABLE_SECONDS):
                raise DeadlineExceeded(f"the node kept {box.id} waiting for most of its time")

    async def _ends_given_the_time(self, box: Sandbox) -> bool:
        """Whether a call that is open does, in as long again as the sandbox was held."""
        awaited = set(self._open)
        with suppress(WaitTimeout):
            async with running_time_limit(box, 0, WaitTimeout("it would not have ended anyway")):
                while awaited and awaited <= self._open:  # another thread ends them
                    await asyncio.sleep(_LOOKING_SECONDS)
                return True
        return False

    def _follow(self, operation: Operation[Any]) -> None:
        def ended(outcome: object) -> None:
            self._open.discard(name)
            if isinstance(outcome, AenvError) and outcome.blame == "infrastructure":
                self._fault = self._fault or outcome
            elif isinstance(outcome, Operation):
                made = outcome.result if isinstance(outcome.result, list) else [outcome.result]
                self._forks += (each.id for each in made if isinstance(each, Sandbox))
                self.tunnels += (each for each in made if isinstance(each, Tunnel))

        self._open.add(name := operation.id)
        operation.then(ended, ended)

    async def _refusal(self) -> AenvError | None:
        """Asked so as not to wake a paused sandbox, or wait for a guest that hangs."""
        node, request = self.box.info.node, SandboxRequest(sandbox=self.box.id)
        try:
            usage = await self._session.data.call_patiently(
                node, data_port.READ_USAGE, request, repeatable=True
            )
            if usage.state in (State.KILLING, State.FAILED):
                await self.box._files(None).stat(b"/")  # which is refused with the cause
            await Sandbox(self._session, self.box.info).check_network()
            records = self._session.sandboxes
            for fork in await despite_restart(lambda: records.find_all(self._forks)):
                if fork.tunnel_fault:
                    raise TunnelUnavailable(fork.tunnel_fault)
        except AenvError as error:
            return error
        return None

    async def _explain(self, refusal: AenvError) -> None:
        """It returns if the caller or the guest ended the sandbox."""
        try:
            info = await self._session.sandboxes.get(self.box.id)
            endings = await self._session.jobs.endings(filter(None, [info.job]))
        except AenvError as error:
            raise SandboxFailed(f"sandbox {self.box.id} is unaccounted for: {error}") from error
        if endings:
            raise JobEnded(f"job {info.job} {endings.popitem()[1]}")
        if (cause := info.cause.as_error() if info.cause else refusal).blame == "infrastructure":
            raise cause


class _WatchedSession:
    """A session that tells of each operation, but not of the steps within one."""

    def __init__(self, session: Session, tell: Callable[[Operation[Any]], None]) -> None:
        self._session = session
        self._tell = tell

    def __reduce__(self) -> Any:
        return self._session.__reduce__()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._session, name)
        if name not in ("submit", "read", "run", "wait", "run_reporting", "carry_out"):
            return member

        def call(*arguments: Any, **options: Any) -> Any:
            outcome = member(*arguments, **options)
            operation = arguments[0] if name == "carry_out" else outcome
            if isinstance(operation, Operation):
                self._tell(operation)
            return outcome

        return call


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
