"""What all of E2B's routes have in common: their paths, their JSON and their pages."""

from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Query
from pydantic import ConfigDict, model_validator
from pydantic.alias_generators import to_camel
from starlette.convertors import Convertor, register_url_convertor

from aenv_broker.schema import Model

SANDBOX_API_VERSION = "0.6.4"
"""Sent as `envdVersion`. The SDKs turn their features on by it."""
MAX_PAGE = 100

Json = dict[str, Any]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
NextToken = Annotated[str | None, Query(alias="nextToken")]


class CamelCase(Model):
    model_config = ConfigDict(alias_generator=to_camel, defer_build=False)


class NullIsAbsent(CamelCase):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


def e2b_router() -> APIRouter:
    """Its paths are matched still percent-encoded. Write `{name:quoted}` to have one decoded."""
    return APIRouter(include_in_schema=False)


class _Quoted(Convertor[str]):
    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value)


register_url_convertor("quoted", _Quoted())
