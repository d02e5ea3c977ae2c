"""One sample's sandbox, in a job of its own, and whether the sample may be scored."""

import math
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
from inspect_ai.scorer import INCORRECT
from inspect_ai.solver._task_state import sample_state
from inspect_ai.util import sample_limits

from aenv_broker.errors import AenvError
from aenv_client import Fleet, Forward, Sandbox, Template
from aenv_client.integrations._losses import LossTracker
from aenv_client.integrations.inspect._plan import Plan, Port

_WAIT_SECONDS = 24 * 3600  # for room, which the samples before it may hold for hours
_MAX_NAME = 100


class Sample:
    box: Sandbox

    def __init__(
        self, fleet: Fleet, task: str, sample: str, on_closed: Callable[["Sample"], None]
    ) -> None:
        self.losses = LossTracker()
        self.forfeit: str | None = None
        """What its agent had wrecked, so that a scorer could not look."""
        self._fleet, self._task, self._id = fleet, task[:_MAX_NAME], sample[:_MAX_NAME]
        self._job = fleet.job(f"inspect {self._task} {self._id}")
        self._undo = AsyncExitStack()
        self._undo.callback(on_closed, self)
        self._undo.push_async_exit(self._job)
        self._timing = self._undo.push_async_exit(AsyncExitStack())

    @property
    def is_being_scored(self) -> bool:
        return bool((state := sample_state()) and state.completed)

    async def start(self, template: Template, plan: Plan) -> None:
        with self.losses.watching():
            self.box = await self._fleet.create(
                template,
                timeout=None,
                egress=plan.egress,
                metadata={"inspect.task": self._task, "inspect.sample": self._id},
                labels=plan.options.labels,
                job=self._job,
                wait=_WAIT_SECONDS,
            )
        await self._timing.enter_async_context(self.losses.timing(self.box))

    async def publish(self, service: str, port: Port) -> Forward:
        forward = await self.box.forward(port.inner, port.outer, service=service)
        return await self._undo.enter_async_context(forward)

    async def settle(self) -> None:
        """Closes it. If it was lost, it then fails, even though nothing had let the error through.

        Inspect counts the scores that a failed sample already has, unless they are NaN.
        """
        try:
            with suppress(TimeoutError):
                async with self._timing:
                    _require_time_left()
            await self.losses.review(self.box)
        finally:
            await self.close()
        for score in (((state := sample_state()) and state.scores) or {}).values():
            if self.losses.loss:
                score.value = math.nan
            elif self.forfeit:  # or it would pass a check that something is absent
                score.value = _failing(score.value)
                score.metadata = {**(score.metadata or {}), "aenv_forfeit": self.forfeit}
        self.losses.require_intact()

    async def keep(self, description: str) -> str:
        """Returns a line for the user."""
        try:
            snapshot = await self.box.snapshot(description=description)
        except AenvError as error:
            return f"{self._task} {self._id}: not kept: {error}"
        return f"{self._task} {self._id}: aenv snapshot restore {snapshot.id}"

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._undo.aclose()


def _failing(value: Any) -> Any:
    """Of the same shape."""
    match value:
        case bool():
            return False
        case int() | float():
            return min(value, 0)
        case str():
            return INCORRECT
        case Mapping():
            return {name: _failing(each) for name, each in value.items()}
    return value and list(map(_failing, value))


def _require_time_left() -> None:
    with suppress(RuntimeError):  # outside an eval there are no limits
        limits = sample_limits()
        if any(each.limit and each.usage >= each.limit for each in (limits.time, limits.working)):
            raise TimeoutError
