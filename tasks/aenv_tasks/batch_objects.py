"""The data port's calls for what a batch keeps in the repository, which only nodes can reach."""

from collections.abc import Collection, Iterator
from typing import Annotated

from pydantic import Field

from aenv_broker.rpc import Method, NoArguments, WithData
from aenv_broker.schema import Id, Model, Request

HEADER = "header"
"""The object that makes a batch exist. It is written first, and deleted last."""
PLAN = "plan"
"""The object that makes a batch whole. It is written last, and deleted first."""


class ObjectRequest(Request):
    batch: Id
    name: Annotated[str, Field(pattern=r"^[a-z]{1,16}(/[0-9a-f]{1,64})?$")]


class NewObject(ObjectRequest, WithData):
    pass


class Added(Model):
    is_new: bool
    """If not, the object keeps the content that it had."""


class Found(WithData):
    exists: bool


class BatchIds(Model):
    batches: list[str]


ADD_OBJECT = Method("add_batch_object", NewObject, Added)
READ_OBJECT = Method("read_batch_object", ObjectRequest, Found)
LIST_NUMBERS = Method("list_batch_numbers", ObjectRequest, WithData)
"""Replies with a bit for each object `NAME/N`."""
LIST_BATCHES = Method("list_batches", NoArguments, BatchIds)


def bits_of(numbers: Collection[int]) -> bytes:
    """As Redis has them: from the highest bit of the first byte."""
    bits = bytearray(max(numbers, default=0) // 8 + 1)
    for number in numbers:
        bits[number // 8] |= 0x80 >> number % 8
    return bytes(bits)


def numbers_in(bits: bytes) -> Iterator[int]:
    for place, byte in enumerate(bits):
        if byte:
            yield from (8 * place + bit for bit in range(8) if byte & 0x80 >> bit)
