"""What a matplotlib figure shows, as the data of E2B's charts."""

import re
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import numpy
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.dates import num2date
from matplotlib.patches import Wedge
from matplotlib.ticker import AutoLocator

Chart = dict[str, Any]

_UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")


def chart_of(figure: Any) -> Chart | None:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) < 2:
        return charts[0] if charts else None
    title = figure._suptitle and figure._suptitle.get_text()  # it has no getter before 3.8
    return {"type": "superchart", "title": title or None, "elements": charts}


def _chart(axes: Any) -> Chart:
    found = _pie(axes) or _bars(axes) or _boxes(axes) or _points(axes)
    return {"title": axes.get_title() or None, **(found or {"type": "unknown", "elements": []})}


def _pie(axes: Any) -> Chart | None:
    slices = [
        {"label": each.get_label(), "angle": round(each.theta2 - each.theta1, 4), "radius": each.r}
        for each in axes.patches
        if isinstance(each, Wedge)
    ]
    return {"type": "pie", "elements": slices} if slices else None


def _bars(axes: Any) -> Chart | None:
    groups: list[Any] = [each for each in axes.containers if isinstance(each, BarContainer)]
    if not groups:
        return None
    along = int(groups[0].orientation == "horizontal")
    x, y = _turned(axes, along)
    label_at = _labeller(x)
    bars = [
        {
            "label": label_at(bar.get_bbox().get_points().mean(axis=0)[along]),
            "group": _name(group, f"Group {number}"),
            "value": value,
        }
        for number, group in enumerate(groups)
        for bar, value in zip(group, group.datavalues, strict=True)
    ]
    return {"type": "bar", **_labels(x, y), "elements": bars}


def _boxes(axes: Any) -> Chart | None:
    for along in (0, 1):
        x, y = _turned(axes, along)
        if boxes := list(_boxes_along(axes, along, x)):
            return {"type": "box_and_whisker", **_labels(x, y), "elements": boxes}
    return None


def _boxes_along(axes: Any, along: int, axis: Any) -> Iterator[Chart]:
    """matplotlib keeps only their lines: two whiskers, two caps and a median, in that order."""
    lines = [line.get_xydata()[:, [along, 1 - along]] for line in axes.lines]
    is_marks = [not _is_joined(line) for line in axes.lines]
    for start in range(len(lines) - 4):
        strokes = lines[start : start + 5]
        if any(len(stroke) != 2 for stroke in strokes):
            continue
        ((place, first), (_, least)), ((_, third), (_, most)), *across = strokes
        median = across[2][0, 1]
        is_upright = numpy.all(numpy.array(strokes[:2])[..., 0] == place)
        if is_upright and numpy.all((least, most, median) == numpy.array(across)[..., 1].T):
            # Then come the marks, if they are shown: of the mean, and lastly of the outliers.
            marks = [*takewhile(is_marks.__getitem__, range(start + 5, len(lines)))]
            beyond = lines[marks[-1]][:, 1] if marks else ()
            yield {
                "label": _labeller(axis)(place),
                "min": least,
                "first_quartile": first,
                "median": median,
                "third_quartile": third,
                "max": most,
                "outliers": [value for value in beyond if not least <= value <= most],
            }


def _points(axes: Any) -> Chart | None:
    # Not rules such as `axhline`, nor the empty lines that stand in a legend.
    lines = [
        (line, line.get_xydata())
        for line in axes.lines
        if line.get_transform() == axes.transData and len(line.get_xydata())
    ]
    if any(_is_joined(line) for line, _ in lines):
        kind, word, series = "line", "Line", lines
    else:
        dots = [each for each in axes.collections if isinstance(each, PathCollection)]
        kind, word, series = "scatter", "Dataset", lines + [(d, d.get_offsets()) for d in dots]
    if not series:
        return None
    chart: Chart = {"type": kind, **_labels(axes.xaxis, axes.yaxis)}
    (x_scale, x_of), (y_scale, y_of) = _scale(axes.xaxis), _scale(axes.yaxis)
    for name, axis, value_of in (("x", axes.xaxis, x_of), ("y", axes.yaxis, y_of)):
        chart[f"{name}_ticks"] = [value_of(tick) for tick in axis.get_ticklocs()]
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    elements = [
        {
            "label": _name(artist, f"{word} {number}"),
            "points": [(x_of(x), y_of(y)) for x, y in numpy.ma.masked_invalid(xy).tolist()],
        }
        for number, (artist, xy) in enumerate(series)
    ]
    return chart | {"x_scale": x_scale, "y_scale": y_scale, "elements": elements}


def _scale(axis: Any) -> tuple[str, Callable[[float | None], Any]]:
    """With what a place on the axis stands for."""
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__

    def value_of(place: float | None) -> Any:
        if place is None:
            return None
        if "Category" in kind:
            return axis.get_major_formatter()(place)
        if "Period" in kind:  # pandas' time series
            return sys.modules["pandas"].Period(ordinal=int(place), freq=axis.axes.freq).start_time
        return num2date(place).replace(tzinfo=None) if "Date" in kind else float(place)

    if "Category" in kind:
        return "categorical", value_of
    return "datetime" if "Date" in kind or "Period" in kind else axis.get_scale(), value_of


def _labeller(axis: Any) -> Callable[[float], str]:
    """Names a bar or a box: by the nearest tick if the ticks are categories, or else by value."""
    scale, value_of = _scale(axis)
    ticks = dict(zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False))
    if scale == "datetime":
        return lambda place: value_of(place).isoformat()
    if not ticks or scale == "log" or isinstance(axis.get_major_locator(), AutoLocator):
        return lambda place: f"{place:.12g}"
    return lambda place: ticks[min(ticks, key=lambda tick: abs(tick - place))].get_text()


def _turned(axes: Any, along: int) -> tuple[Any, Any]:
    """To the SDKs, x is the axis that the bars or boxes stand on."""
    return (axes.yaxis, axes.xaxis) if along else (axes.xaxis, axes.yaxis)


def _labels(x: Any, y: Any) -> Chart:
    labels: Chart = {}
    for name, axis in (("x", x), ("y", y)):
        unit = _UNIT.search(text := axis.get_label_text())
        labels |= {f"{name}_label": text or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return labels


def _name(artist: Any, otherwise: str) -> str:
    """matplotlib's own names begin with an underscore."""
    name: str = artist.get_label() or "_"
    return otherwise if name.startswith("_") else name


def _is_joined(line: Any) -> bool:
    return bool(line.get_linestyle() != "None")
