"""Harbor's trials, run in microVMs.

harbor run --path TASKS --env aenv_client.integrations.harbor:AenvEnvironment
"""

from aenv_client.integrations.harbor._environment import AenvEnvironment
from aenv_client.integrations.harbor._trials import extend_trials

__all__ = ["AenvEnvironment"]

extend_trials()
