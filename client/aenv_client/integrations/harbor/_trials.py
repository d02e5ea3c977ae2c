"""Two of `Trial`'s steps, extended for the trials that run on aenv and for no others.

Harbor gives an environment no say in a result, and tells it neither when a phase begins nor
whether that phase's `public` network was asked for.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from harbor.environments.base import BaseEnvironment
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.trial.trial import Trial

from aenv_client.integrations.harbor._environment import AenvEnvironment
from aenv_client.integrations.harbor._scoring import losses_of, settle

_finalize, _phase = Trial._finalize, Trial._phase_network_policy


def extend_trials() -> None:
    extended = {"_finalize": _settle_and_finalize, "_phase_network_policy": _phase_as_written}
    for name, method in extended.items():
        setattr(Trial, name, method)


async def _settle_and_finalize(trial: Trial) -> None:
    is_cancelled = isinstance(sys.exception(), asyncio.CancelledError)
    try:
        if isinstance(trial.agent_environment, AenvEnvironment) and not is_cancelled:
            await trial._stop_agent_environment()
            settle(trial.result, losses_of(trial.id))
    finally:
        await _finalize(trial)


@asynccontextmanager
async def _phase_as_written(
    trial: Trial,
    environment: BaseEnvironment,
    *,
    baseline_policy: NetworkPolicy,
    phase_policy: NetworkPolicy,
) -> AsyncIterator[None]:
    """A phase that says nothing has the baseline's very object."""
    is_written = phase_policy is not baseline_policy
    is_public = phase_policy.network_mode == baseline_policy.network_mode == NetworkMode.PUBLIC
    ours = environment if isinstance(environment, AenvEnvironment) else None
    async with (
        _phase(trial, environment, baseline_policy=baseline_policy, phase_policy=phase_policy),
        ours.phase(opened=is_written and is_public) if ours else nullcontext(),
    ):
        yield
