"""A picture of each ratio beside its target."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from aenv_bench.results import Report
from aenv_broker.errors import InvalidRequest

_COLOURS = {True: "tab:green", False: "tab:red", None: "tab:gray"}


def require_known_format(file: Path) -> None:
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidRequest(f"cannot draw {file}: end its name in .png, .svg or .pdf")


def draw(report: Report, file: Path) -> None:
    rows = [row for row in report.rows if row.baseline]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        assert row.baseline and row.ratio is not None
        spread = [value / row.baseline.p50 for value in row.ours.values]
        axes.plot([min(spread), max(spread)], [place, place], color=_COLOURS[row.met], alpha=0.4)
        axes.plot(row.ratio, place, "o", color=_COLOURS[row.met])
        if target := row.at_most or row.at_least:
            axes.plot(target, place, "<" if row.at_most else ">", color="black", fillstyle="none")
    labels = [f"{row.name.replace('`', '')}  /  {row.against}" for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", which="both", alpha=0.3)
    axes.set_xlabel("Ratio: median and range. A triangle is the target")
    figure.suptitle(str(report.platform))
    figure.savefig(file)
