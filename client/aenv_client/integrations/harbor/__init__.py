"""Harbor's trials, run in microVMs.

harbor run --path TASKS --env aenv_client.integrations.harbor:AenvEnvironment
"""

from aenv_client.integrations.harbor._environment import AenvEnvironment

__all__ = ["AenvEnvironment"]
