"""What `aenv bench` asks of the process that does the measuring."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from aenv_broker.schema import Request

Group = Literal["host", "calls", "starts", "snapshots", "disk", "memory", "crowd"]


class BenchOptions(Request):
    groups: tuple[Group, ...] = get_args(Group)
    rounds: Annotated[int, Field(ge=1, le=1000)] = 4
    memory_mb: Annotated[int, Field(ge=256)] = 1024
    forks: Annotated[int, Field(ge=1, le=256)] = 16
    depth: Annotated[int, Field(ge=2, le=1000)] = 100
    crowd: Annotated[int, Field(ge=10, le=10_000)] = 200
    disk_mb: Annotated[int, Field(ge=16)] = 1024
    settle_seconds: Annotated[float, Field(ge=0, le=600)] = 20
    json_file: Path | None = None
    plot_file: Path | None = None
