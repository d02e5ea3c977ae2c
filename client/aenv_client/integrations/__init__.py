"""Environments for other projects' agents. Each module needs its own extra."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenv_client.integrations._losses import EpisodeLost
else:
    # On first use, as Inspect imports its part of this package whether or not it is wanted.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}._losses"), name)


__all__ = ["EpisodeLost"]
