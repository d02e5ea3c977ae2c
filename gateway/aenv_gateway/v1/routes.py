"""The routes of the plain API."""

import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.security import HTTPBearer

from aenv_broker.errors import IncompatibleSnapshot, NoCapacity
from aenv_broker.models import VmmName
from aenv_client import Fleet, Sandbox, SandboxInfo, State
from aenv_gateway.context import Context, Gateway, kill_if_abandoned
from aenv_gateway.errors import Problem
from aenv_gateway.guard import require_remote
from aenv_gateway.notes import refuse_reserved
from aenv_gateway.v1 import models


def new_router(prefix: str = "") -> APIRouter:
    return APIRouter(
        prefix=f"/v1{prefix}",
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; the guard checks it
        responses={"default": {"model": Problem, "description": "An error."}},
        generate_unique_id_function=lambda route: route.name,
    )


router = new_router()


async def _sandbox(gateway: Context, sandbox: Annotated[str, Path(alias="id")]) -> Sandbox:
    return await gateway.fleet.sandbox(sandbox)


Box = Annotated[Sandbox, Depends(_sandbox)]


@router.post("/sandboxes", status_code=201)
async def create_sandbox(
    gateway: Context, request: Request, body: models.NewSandbox | None = None
) -> models.Sandbox:
    """Start a sandbox. An image is pulled the first time."""
    asked = body or models.NewSandbox()
    refuse_reserved(asked.metadata)
    for drive in asked.drives.values():
        require_remote(drive.source or "")

    def create(**placing: Any) -> Awaitable[Sandbox]:
        return gateway.fleet.create(
            require_remote(asked.image),
            **asked.resources.model_dump(),
            **asked.model_dump(include={"timeout", "on_timeout", "env", "metadata"}),
            drives=asked.drives,
            entrypoint=asked.entrypoint,
            egress=asked.egress,
            **placing,
        )

    box = await _preferring(asked.runtime, gateway.fleet, create)
    await kill_if_abandoned(request, [box])
    return _describe(gateway, box.info)


@router.get("/sandboxes")
async def list_sandboxes(
    gateway: Context,
    state: State | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
    after: str | None = None,
) -> models.SandboxPage:
    """Those that have not ended, oldest first."""
    found, following = await gateway.sandbox_page(
        lambda info: state in (None, info.state), limit, after, newest_first=False
    )
    return models.SandboxPage(sandboxes=[_describe(gateway, i) for i in found], next=following)


@router.get("/sandboxes/{id}")
async def get_sandbox(gateway: Context, box: Box) -> models.Sandbox:
    """One that has ended is still described for a day, with its cause."""
    return _describe(gateway, box.info)


@router.delete("/sandboxes/{id}", status_code=204)
async def kill_sandbox(box: Box) -> None:
    """It works in every state, and again after that."""
    if not box.info.state.is_final:
        await box.kill()


@router.post("/sandboxes/{id}/exec")
async def run_command(box: Box, body: models.Command) -> models.Outcome:
    """Run a command to its end. A non-zero exit or a timeout is a field of the reply."""
    return models.Outcome.of(await box.exec(body.cmd, **body.model_dump(exclude={"cmd"})))


@router.post("/sandboxes/{id}/snapshot", status_code=201)
async def take_snapshot(box: Box, body: models.NewSnapshot | None = None) -> models.Snapshot:
    """Save its memory, processes and disk. It runs on."""
    taken = await box.snapshot(**(body or models.NewSnapshot()).model_dump())
    return models.Snapshot(**taken.info.model_dump())


@router.post("/sandboxes/{id}/fork", status_code=201)
async def fork_sandbox(
    gateway: Context, request: Request, box: Box, body: models.Fork | None = None
) -> models.Sandboxes:
    """Copies of it as of one instant, all of them or none."""
    children = await box.fork(**(body or models.Fork()).model_dump())
    await kill_if_abandoned(request, children)
    return models.Sandboxes(sandboxes=[_describe(gateway, child.info) for child in children])


@router.post("/sandboxes/{id}/pause")
async def pause_sandbox(
    gateway: Context, box: Box, body: models.Pause | None = None
) -> models.Sandbox:
    """Freeze it. It is saved a little later, and then takes no memory."""
    return _describe(gateway, await box.pause(**(body or models.Pause()).model_dump()))


@router.post("/sandboxes/{id}/resume")
async def resume_sandbox(
    gateway: Context, box: Box, body: models.Resume | None = None
) -> models.Sandbox:
    """Its timeout starts again."""
    return _describe(gateway, await box.resume(**(body or models.Resume()).model_dump()))


@router.get("/nodes")
async def list_nodes(gateway: Context) -> models.Nodes:
    """Those that are up."""
    return models.Nodes(nodes=[models.Node.of(node) for node in await gateway.fleet.nodes()])


def _describe(gateway: Gateway, info: SandboxInfo) -> models.Sandbox:
    return models.Sandbox.of(info, gateway.tokens.traffic(info.id))


async def _preferring(
    runtime: VmmName | None, fleet: Fleet, create: Callable[..., Awaitable[Sandbox]]
) -> Sandbox:
    nodes = [node for node in await fleet.nodes() if not node.draining] if runtime else []
    preferred = [node.id for node in nodes if node.platform.vmm == runtime]
    if len(preferred) < len(nodes):  # else placement chooses better
        for node in random.sample(preferred, len(preferred)):
            with suppress(NoCapacity, IncompatibleSnapshot):
                return await create(node=node, wait=0)
    return await create()
