"""The OpenAPI schema as one page, which loads nothing from anywhere."""

from collections.abc import Iterator
from html import escape
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

router = APIRouter(include_in_schema=False)

_Schema = dict[str, Any]
_STYLE = """
:root {color-scheme: light dark}
body {font: 16px/1.5 system-ui; max-width: 60rem; margin: 2rem auto; padding: 0 1rem}
h3 {font-family: monospace; margin: 2rem 0 0}
td {padding: .1rem 1.5rem .1rem 0; vertical-align: top}
"""
_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}


@router.get("/docs")
async def docs(request: Request) -> HTMLResponse:
    return HTMLResponse("\n".join(_page(request.app.openapi())))


def _page(api: _Schema) -> Iterator[str]:
    yield f"<!doctype html><meta charset=utf-8><title>aenv API</title><style>{_STYLE}</style>"
    yield "<h1>aenv API</h1><p>Send <code>Authorization: Bearer KEY</code>."
    yield 'The schema is at <a href="openapi.json">openapi.json</a>.<h2>Routes</h2>'
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            yield f"<h3>{method.upper()} {escape(path)}</h3><p>{_description(operation)}"
            yield _table(_parts(operation))
    yield "<h2>Types</h2>"
    for name, schema in api["components"]["schemas"].items():
        yield f'<h3 id="{escape(name)}">{escape(name)}</h3><p>{_description(schema)}'
        yield _table(_fields(schema)) if "properties" in schema else f"<p>{_type(schema)}"


def _parts(operation: _Schema) -> Iterator[tuple[str, ...]]:
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "query":
            yield f"?{escape(parameter['name'])}", _type(parameter["schema"])
    if body := operation.get("requestBody"):
        yield "body", _content(body)
    for status, response in operation["responses"].items():
        yield "error" if status == "default" else status, _content(response)


def _fields(schema: _Schema) -> Iterator[tuple[str, ...]]:
    for name, field in schema["properties"].items():
        default = f" = {escape(repr(field['default']))}" if "default" in field else ""
        optional = "" if name in schema.get("required", ()) else "?"
        yield f"<code>{escape(name)}{optional}</code>", _type(field) + default, _description(field)


def _content(message: _Schema) -> str:
    return ", ".join(
        _type(body["schema"]) if kind == "application/json" else escape(kind)
        for kind, body in message.get("content", {}).items()
    )


def _type(schema: _Schema) -> str:
    match schema:
        case {"$ref": reference}:
            name = escape(reference.rpartition("/")[2])
            return f'<a href="#{name}">{name}</a>'
        case {"anyOf": choices}:
            return " | ".join(map(_type, choices))
        case {"enum": values}:
            return escape(" | ".join(f'"{value}"' for value in values))
        case {"items": item}:
            return f"[{_type(item)}]"
    limits = (f" {sign} {schema[key]:.10g}" for key, sign in _LIMITS.items() if key in schema)
    return escape(schema.get("type", "any") + ",".join(limits))


def _description(schema: _Schema) -> str:
    pieces = escape(schema.get("description", "")).split("`")
    return "".join(f"<code>{text}</code>" if n % 2 else text for n, text in enumerate(pieces))


def _table(rows: Iterator[tuple[str, ...]]) -> str:
    return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"
