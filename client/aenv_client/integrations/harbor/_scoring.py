"""Keeping the fleet's failures out of Harbor's rewards."""

from uuid import UUID
from weakref import WeakValueDictionary

from aenv_client.integrations._episode import Episode, EpisodeLost

_by_trial: WeakValueDictionary[UUID, Episode] = WeakValueDictionary()


class RuntimeRequestError(EpisodeLost):
    """Harbor looks an error up by its class's name, and scores a trial whose error is unknown.

    This name is in its table as one to retry, and neither to grade nor to count.
    """


def episode_of(trial: UUID | None) -> Episode:
    """The agent's environment and a separate verifier's share one.

    Harbor ignores a failure to fetch the agent's files, and would grade their absence.
    """
    fresh = Episode(RuntimeRequestError)
    return _by_trial.setdefault(trial, fresh) if trial else fresh
