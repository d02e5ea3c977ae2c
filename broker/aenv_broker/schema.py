"""The pydantic bases and field types that every boundary uses."""

import re
from itertools import accumulate
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from aenv_broker.errors import InvalidRequest

MAX_JSON_DEPTH = 64
MAX_SECONDS = 30 * 24 * 3600

_FAULTS_NAMED = 10
_ALL_BUT_BRACKETS = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"?|[^][{}"]++)++', re.DOTALL)
_ID = r"^[a-z0-9][a-z0-9-]{0,62}$"
_DEPTH_CHANGES = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


Text = Annotated[str, Field(min_length=0), AfterValidator(_without_nul)]
"""A string that a C program can be given whole. The length check makes pydantic demand UTF-8."""

Id = Annotated[str, Field(pattern=_ID)]
"""Safe as a file name, a Redis key and a DNS label."""

Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]


class Model(BaseModel):
    """A result or record. It ignores unknown fields, so an old client can read a new node's."""

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )


class Request(Model):
    """Something asked for. It refuses unknown fields, which would otherwise be silently dropped."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """Build it from a caller's arguments, or raise `InvalidRequest`."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None


def explain(error: ValidationError) -> str:
    """Name each wrong field and its fault. Only numbers are quoted: text may be a secret."""
    faults = []
    for fault in error.errors()[:_FAULTS_NAMED]:
        where = ".".join(map(str, fault["loc"]))
        what = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            what = "unknown key"
        elif fault.get("ctx", {}).get("pattern") == _ID:
            what = "must be an id, in lower-case letters, digits and hyphens"
        elif isinstance(fault["input"], int | float):
            what += f", not {fault['input']}"
        faults.append(f"{where}: {what}" if where else what)
    if more := error.error_count() - len(faults):
        faults.append(f"and {more} more")
    return "; ".join(faults)


def require_shallow(json_text: bytes) -> None:
    """Call it before parsing, which recurses."""
    brackets = _ALL_BUT_BRACKETS.sub(b"", json_text)
    if max(accumulate(map(_DEPTH_CHANGES.__getitem__, brackets)), default=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"the JSON is nested more than {MAX_JSON_DEPTH} deep")
