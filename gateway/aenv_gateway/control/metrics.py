"""A guest's metrics, which are sampled when asked for, and never otherwise."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from fastapi import Response
from fastapi.responses import JSONResponse

from aenv_broker.errors import SandboxPaused
from aenv_broker.schema import Model
from aenv_client import GuestMetrics
from aenv_gateway.context import Context
from aenv_gateway.e2b_wire import Json, e2b_router

router = e2b_router()

_KEPT_SAMPLES = 120
_KEPT_SECONDS = 3600


class _Sample(Model):
    format: Literal[1] = 1
    at: float
    figures: GuestMetrics


@router.get("/sandboxes/{sandbox}/metrics")
async def get_metrics(
    gateway: Context, sandbox: str, start: int = 0, end: int | None = None
) -> Response:
    box, asked_at = await gateway.sandbox(sandbox), time.time()
    key = f"aenv:samples:{box.id}"
    with suppress(SandboxPaused):
        newest = _Sample(at=asked_at, figures=await box.metrics())
        transaction = gateway.redis.pipeline().rpush(key, newest.model_dump_json())
        await transaction.ltrim(key, -_KEPT_SAMPLES, -1).expire(key, _KEPT_SECONDS).execute()
    samples = map(_Sample.model_validate_json, await gateway.redis.lrange(key, 0, -1))
    wanted = (s for s in samples if start <= s.at and (end is None or int(s.at) <= end))
    return JSONResponse([_describe(sample) for sample in sorted(wanted, key=lambda s: s.at)])


def _describe(sample: _Sample) -> Json:
    figures = sample.figures
    return {
        "timestamp": datetime.fromtimestamp(sample.at, UTC).isoformat(),
        "timestampUnix": int(sample.at),
        "cpuCount": figures.vcpu,
        "cpuUsedPct": figures.cpu_percent,
        "memUsed": figures.memory_used_bytes,
        "memTotal": figures.memory_bytes,
        "memCache": figures.memory_cached_bytes,
        "diskUsed": figures.disk_used_bytes,
        "diskTotal": figures.disk_bytes,
    }
