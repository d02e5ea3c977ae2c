"""Environments for other projects' agents. Each module needs its own extra."""

from aenv_client.integrations._losses import EpisodeLost

__all__ = ["EpisodeLost"]
