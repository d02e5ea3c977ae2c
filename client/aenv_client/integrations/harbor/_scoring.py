"""Settling a trial's result: the agent's failures count, and the fleet's do not.

Harbor judges a trial by the name of its first error. It retries a name that it does not know, and
leaves a trial with no reward out of its metrics. So an agent that was about to fail would gain by
crashing its guest, or by keeping the tests from ending.
"""

from uuid import UUID
from weakref import WeakValueDictionary

from harbor.models.trial.error_policy import ERROR_POLICIES, ErrorPolicyOverride
from harbor.models.trial.result import ExceptionInfo, StepResult, TrialResult
from harbor.models.verifier.result import VerifierResult

from aenv_broker import errors
from aenv_client.integrations._losses import EpisodeLost, LossTracker

_by_trial: WeakValueDictionary[UUID, LossTracker] = WeakValueDictionary()

_AGENT_FAILED = "NonZeroAgentExitCodeError"  # which Harbor counts, and does not retry
_COUNTED = ErrorPolicyOverride(has_valid_reward=True)
_WITHIN_AN_AGENTS_REACH = frozenset(
    {
        *("AddTestsDirError", "DownloadVerifierDirError", "VerifierTimeoutError"),
        *("RewardFileNotFoundError", "RewardFileEmptyError", "VerifierOutputParseError"),
        "HealthcheckError",  # of a later step
        "RuntimeError",  # Harbor's and its agents' word for a command that failed or timed out
        *(name for name, kind in vars(errors).items() if hasattr(kind, "blame")),
    }
)
# Harbor lets these through when it reads what a guest has left.
_OF_ODD_FILES = frozenset(
    {
        *("ValueError", "TypeError", "ValidationError", "UnicodeDecodeError", "RecursionError"),
        *("FileExistsError", "FileNotFoundError", "IsADirectoryError", "NotADirectoryError"),
        *("AttributeError", "OverflowError", "PermissionError"),
    }
)


class RuntimeRequestError(EpisodeLost):
    """This name is in Harbor's table as one to retry, and neither to grade nor to count."""


def losses_of(trial: UUID | None) -> LossTracker:
    """The agent's environment and a separate verifier's share one.

    Harbor ignores a failure to fetch the agent's files, and would grade their absence.
    """
    fresh = LossTracker(RuntimeRequestError)
    return _by_trial.setdefault(trial, fresh) if trial else fresh


def settle(result: TrialResult, losses: LossTracker) -> None:
    if losses.loss:
        _void(result, losses.loss)
    elif any(part.agent_execution for part in (result, *(result.step_results or ()))):
        _count(result, losses)


def _void(result: TrialResult, loss: EpisodeLost) -> None:
    """Whatever went wrong first, such as the agent's timeout, may have come of the loss."""
    result.verifier_result = None
    for step in result.step_results or ():
        step.exception_info = None
    first = result.exception_info
    if not first or first.policy.should_grade:
        overrides = result.config.override_error_policy
        result.exception_info = ExceptionInfo.from_exception(loss, override_error_policy=overrides)


def _count(result: TrialResult, losses: LossTracker) -> None:
    recorded = result.recorded_exceptions()
    if not all(_may_count(error) for error in recorded):
        return  # the model's provider failed, say
    steps = result.step_results or ()
    is_graded = not result.config.verifier.disable
    is_thwarted = is_graded and not all(map(_rewards_of, (result, *steps)))
    is_forfeit = losses.is_wrecked or (is_thwarted and all(map(_may_thwart, recorded)))
    if is_graded and is_forfeit:
        earned = _rewards_of(result) or {"reward": 0}
        result.verifier_result = VerifierResult(rewards={k: min(v, 0) for k, v in earned.items()})
    for error in recorded:
        if is_forfeit or error.exception_type in _WITHIN_AN_AGENTS_REACH:
            _charge_to_the_agent(error)


def _may_count(error: ExceptionInfo) -> bool:
    """An override is the job's own word, and stands."""
    is_suspect = not error.policy_override and error.exception_type in _WITHIN_AN_AGENTS_REACH
    return bool(is_suspect or error.policy.has_valid_reward)


def _may_thwart(error: ExceptionInfo) -> bool:
    """Whether an agent can have kept the tests from a reward by it. A judge's timeout is not so."""
    name = error.exception_type
    return name in ERROR_POLICIES or name in _WITHIN_AN_AGENTS_REACH | _OF_ODD_FILES


def _rewards_of(part: TrialResult | StepResult) -> dict[str, float | int] | None:
    return part.verifier_result.rewards if part.verifier_result else None


def _charge_to_the_agent(error: ExceptionInfo) -> None:
    if error.policy_override:
        return
    if (policy := ERROR_POLICIES.get(error.exception_type)) and not policy.should_retry:
        error.policy_override = None if policy.has_valid_reward else _COUNTED
    else:
        error.exception_message = f"{error.exception_type}: {error.exception_message}"
        error.exception_type = _AGENT_FAILED
