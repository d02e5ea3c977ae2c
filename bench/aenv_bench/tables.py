"""Rows as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable

from aenv_bench.results import Row

HEADINGS = (
    "| Measure | p50 | p99 | Baseline | Its p50 | Ratio | Target | Met |\n"
    "|---|--:|--:|---|--:|--:|--:|---|"
)


def line(row: Row) -> str:
    target = f"≤ {row.at_most:g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
    return _cells(
        row.name,
        f"{_figure(row.ours.p50)} {row.unit}",
        _figure(row.ours.p99),
        row.against or "",
        _figure(row.baseline.p50) if row.baseline else "",
        "" if row.ratio is None else f"{row.ratio:.{3 if row.ratio < 0.2 else 2}f}",
        target,
        {True: "yes", False: "**no**", None: ""}[row.met],
    )


def stages(rows: Iterable[Row]) -> str:
    lines = [
        _cells(row.name, ", ".join(f"{stage} {_figure(ms)}" for stage, ms in row.stages.items()))
        for row in rows
        if row.stages
    ]
    return "\n".join(("| Measure | Median ms by stage |", "|---|---|", *lines)) if lines else ""


def _figure(value: float) -> str:
    return f"{value:,.{1 if value < 100 else 0}f}"


def _cells(*texts: str) -> str:
    return f"| {' | '.join(texts)} |"
