"""What a run has found: as Markdown tables, and in the versioned JSON of docs/performance.md."""

import math
import statistics
from collections.abc import Iterable
from typing import Literal

from pydantic import Field, computed_field

from aenv_broker.models import Platform
from aenv_broker.schema import Model
from aenv_tasks.benchmarking import BenchOptions

HEADINGS = (
    "| Measure | p50 | p99 | Baseline | Its p50 | Ratio | Target | Met |\n"
    "|---|--:|--:|---|--:|--:|--:|---|"
)


class Samples(Model):
    values: list[float]
    are_rates: bool = Field(default=False, exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def p50(self) -> float:
        return statistics.median(self.values)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def p99(self) -> float:
        """By nearest rank, so of fewer than 100 values it is the worst."""
        return sorted(self.values, reverse=self.are_rates)[math.ceil(0.99 * len(self.values)) - 1]


class Row(Model):
    name: str
    unit: Literal["ms", "MiB/s", "IOPS", "MiB", "µs", "/s"] = "ms"
    ours: Samples
    baseline: Samples | None = None
    against: str | None = None
    """What the baseline is."""
    at_most: float | None = None
    at_least: float | None = None
    """The target: for the ratio, or with no baseline for the median."""
    stages: dict[str, float] = Field(default_factory=dict)
    """The median milliseconds of each."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        return self.ours.p50 / self.baseline.p50 if self.baseline else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def met(self) -> bool | None:
        if self.at_most is None and self.at_least is None:
            return None
        found = self.ours.p50 if self.ratio is None else self.ratio
        return (self.at_least or 0) <= found <= (self.at_most or math.inf)


class Report(Model):
    format: Literal[1] = 1
    platform: Platform
    cpus: int
    kernel: str
    options: BenchOptions
    rows: list[Row]


def line(row: Row) -> str:
    target = f"≤ {row.at_most:g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
    return cells(
        row.name,
        f"{figure(row.ours.p50)} {row.unit}",
        figure(row.ours.p99),
        row.against or "",
        figure(row.baseline.p50) if row.baseline else "",
        "" if row.ratio is None else f"{row.ratio:.{3 if row.ratio < 0.2 else 2}f}",
        target,
        {True: "yes", False: "**no**", None: ""}[row.met],
    )


def stages(rows: Iterable[Row]) -> str:
    lines = [
        cells(row.name, ", ".join(f"{stage} {figure(ms)}" for stage, ms in row.stages.items()))
        for row in rows
        if row.stages
    ]
    return "\n".join(("| Measure | Median ms by stage |", "|---|---|", *lines)) if lines else ""


def figure(value: float) -> str:
    return f"{value:,.{1 if value < 100 else 0}f}"


def cells(*texts: str) -> str:
    return f"| {' | '.join(texts)} |"
