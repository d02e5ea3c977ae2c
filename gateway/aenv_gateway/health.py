"""The one route that needs no key."""

from typing import Literal

from fastapi import APIRouter

from aenv_broker.connection import reaching_redis
from aenv_broker.schema import Model
from aenv_gateway.context import Context

router = APIRouter()


class Health(Model):
    status: Literal["ok"]


@router.get("/health", responses={503: {"description": "Redis cannot be reached."}})
async def health(gateway: Context) -> Health:
    """Whether this gateway can serve. It needs no key."""
    with reaching_redis():
        await gateway.redis.ping()
    return Health(status="ok")
