"""Python's values, in the formats that the SDKs know."""

import base64
import math
import sys
from contextlib import suppress
from datetime import date, time
from functools import wraps
from typing import Any

from IPython.core.formatters import DisplayFormatter
from IPython.display import display
from PIL.Image import Image

_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


class Formatter(DisplayFormatter):
    def format(self, value: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        formats, metadata = super().format(value, *arguments, **options)
        if formats:
            with suppress(Exception):  # it still has its other formats
                formats = _structured(value) | formats
        return formats, metadata


def result_of(formats: dict[str, Any]) -> dict[str, Any]:
    formats = _as_json(formats, lenient=True)
    result = {field: formats.pop(kind) for kind, field in _FIELDS.items() if kind in formats}
    text = result.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]  # as at E2B, a string is shown without its quotes
    return result | {"extra": formats}


def show_images() -> None:
    """As at E2B, an image that is shown or saved by name is a result. That includes `savefig`."""
    save = Image.save

    @wraps(save)
    def save_and_show(image: Image, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            display(image)

    Image.save = save_and_show
    Image.show = lambda image, title=None: display(image)


def _structured(value: Any) -> dict[str, Any]:
    if isinstance(value, list | dict):
        return {"application/json": _as_json(value, lenient=False)}
    if _is_a(value, "pandas", "DataFrame"):
        return {"e2b/data": value.to_dict(orient="list")}
    if _is_a(value, "matplotlib.figure", "Figure"):
        from .charts import chart_of

        return {"e2b/chart": chart_of(value)}
    return {}


def _is_a(value: object, module: str, kind: str) -> bool:
    """Without the time that it takes to import the module."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _as_json(value: Any, *, lenient: bool) -> Any:
    """What JSON cannot hold is a `TypeError`, or if `lenient`, its text."""
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic"):
        value = value.tolist()
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
        case dict():
            return {_key(key): _as_json(item, lenient=lenient) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item, lenient=lenient) for item in value]
        case _ if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return None
        case date() | time():
            return value.isoformat()
        case _ if not lenient:
            raise TypeError(f"JSON has no {type(value).__name__}")
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)


def _key(key: object) -> object:
    plain = _as_json(key, lenient=True)
    return str(key) if isinstance(plain, list) else plain
