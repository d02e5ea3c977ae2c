"""What a host can do for its guests' networks."""

from aenv_broker.settings import Settings
from aenv_workers.layout import NodeLayout


def why_no_way_out(settings: Settings) -> str | None:
    return None


def sweep(layout: NodeLayout) -> None: ...
