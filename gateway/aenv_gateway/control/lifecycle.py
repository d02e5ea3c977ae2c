"""Changing a sandbox: connecting, timeouts, pausing, its network, and killing."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from aenv_broker.errors import GuestUnresponsive, IllegalState, NotFound
from aenv_client import Sandbox
from aenv_gateway.context import Context, resume_if_paused
from aenv_gateway.control import bodies, replies
from aenv_gateway.e2b_wire import e2b_router
from aenv_gateway.errors import e2b_response
from aenv_gateway.notes import Notes

router = e2b_router()

_HEALTH_SECONDS = 10


@router.post("/sandboxes/{sandbox}/connect")
@router.post("/v2/sandboxes/{sandbox}/connect")
async def connect(
    gateway: Context, request: Request, sandbox: str, body: bodies.Connect | None = None
) -> Response:
    box, asked = await gateway.sandbox(sandbox), body or bodies.Connect()
    if not (resumed := await _resume(box, asked)):
        await _lengthen(box, asked.timeout)
        resumed = await _resume(box, asked)  # its time may have run out just before
    return JSONResponse(replies.access(gateway, request, box.info), 201 if resumed else 200)


@router.post("/sandboxes/{sandbox}/resume")
async def resume(
    gateway: Context, request: Request, sandbox: str, body: bodies.Resume | None = None
) -> Response:
    box, asked = await gateway.sandbox(sandbox), body or bodies.Resume()
    if not await _resume(box, asked):
        raise IllegalState(f"sandbox {sandbox} is already running")
    if asked.auto_pause is not None:
        await box.set_timeout(asked.timeout, on_timeout="pause" if asked.auto_pause else "kill")
    return JSONResponse(replies.access(gateway, request, box.info), 201)


@router.post("/sandboxes/{sandbox}/timeout", status_code=204)
async def set_timeout(gateway: Context, sandbox: str, body: bodies.NewTimeout) -> None:
    await _running(await gateway.sandbox(sandbox)).set_timeout(body.timeout)


@router.post("/sandboxes/{sandbox}/refreshes", status_code=204)
async def refresh(gateway: Context, sandbox: str, body: bodies.Refresh | None = None) -> None:
    await _lengthen(_running(await gateway.sandbox(sandbox)), (body or bodies.Refresh()).duration)


@router.post("/sandboxes/{sandbox}/pause")
async def pause(gateway: Context, sandbox: str, body: bodies.Pause | None = None) -> Response:
    box, asked = await gateway.sandbox(sandbox), body or bodies.Pause()
    if asked.require_healthy_guest and not await _answers(box):
        return e2b_response(GuestUnresponsive("the guest does not answer; it was not paused"), 503)
    await box.pause(disk_only=not asked.memory)
    return Response(status_code=204)


@router.put("/sandboxes/{sandbox}/paused-retention", status_code=204)
async def set_retention(gateway: Context, sandbox: str, body: bodies.NewRetention) -> None:
    box = await gateway.sandbox(sandbox)
    await box.update(paused_retention=body.paused_retention_seconds or "forever")


@router.put("/sandboxes/{sandbox}/network", status_code=204)
async def set_network(gateway: Context, sandbox: str, body: bodies.NetworkUpdate) -> None:
    box = await gateway.sandbox(sandbox)
    await box.set_egress(bodies.egress_after(body))
    said = {
        "network": bodies.as_written(body),
        "allow_internet_access": body.allow_internet_access,
    }
    await box.update(metadata=Notes.of(box.info).model_copy(update=said).as_metadata())


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def kill(gateway: Context, sandbox: str) -> None:
    await (await gateway.sandbox(sandbox)).kill()


def _running(box: Sandbox) -> Sandbox:
    if replies.state_of(box.info) == "paused":  # E2B's answer
        raise NotFound(f"sandbox {box.id} is paused: connect to it first")
    return box


async def _resume(box: Sandbox, asked: bodies.Connect) -> bool:
    return await resume_if_paused(
        box,
        timeout=asked.timeout,
        reboot=not asked.memory,
        vcpu=asked.cpu_count,
        memory_mb=asked.memory_mb,
    )


async def _lengthen(box: Sandbox, seconds: float) -> None:
    end = box.info.expires_at
    if end and end < datetime.now(UTC) + timedelta(seconds=seconds):
        await box.set_timeout(seconds)


async def _answers(box: Sandbox) -> bool:
    with suppress(TimeoutError, GuestUnresponsive):
        async with asyncio.timeout(_HEALTH_SECONDS):
            await box.metrics()
            return True
    return False
