"""How API routes are declared."""

from urllib.parse import quote, unquote

from fastapi import APIRouter
from starlette.convertors import Convertor, register_url_convertor


class _Quoted(Convertor[str]):
    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return quote(value, safe="")


register_url_convertor("quoted", _Quoted())


def e2b_router() -> APIRouter:
    """Its paths are matched still percent-encoded. Write `{name:quoted}` to have one decoded."""
    return APIRouter(include_in_schema=False)
