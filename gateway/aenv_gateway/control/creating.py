"""New sandboxes: creating and forking."""

from fastapi import Request, Response

from aenv_broker.errors import InvalidRequest, SandboxPaused
from aenv_client import Sandbox
from aenv_gateway.context import Context, Gateway, kill_if_abandoned
from aenv_gateway.control import bodies, replies, sources
from aenv_gateway.control.bodies import Fork, NewSandbox
from aenv_gateway.control.idempotency import once
from aenv_gateway.e2b_wire import Json, e2b_router
from aenv_gateway.errors import Unsupported
from aenv_gateway.notes import Notes, refuse_reserved

router = e2b_router()


@router.post("/sandboxes")
@router.post("/v2/sandboxes")
async def create(gateway: Context, request: Request, body: NewSandbox) -> Response:
    _check(body)

    async def make() -> Json:
        return (await _hand_over(gateway, request, [await _create(gateway, request, body)]))[0]

    return await once(gateway, request, make)


@router.post("/sandboxes/{sandbox}/fork")
async def fork(
    gateway: Context, request: Request, sandbox: str, body: Fork | None = None
) -> Response:
    asked = body or Fork()

    async def make() -> list[Json]:
        parent = await gateway.sandbox(sandbox)
        if replies.state_of(parent.info) == "paused":
            raise SandboxPaused(f"sandbox {sandbox} is paused: connect to it before forking it")
        children = await parent.fork(asked.count, timeout=asked.timeout)
        return [{"sandbox": child} for child in await _hand_over(gateway, request, children)]

    return await once(gateway, request, make)


def _check(body: NewSandbox) -> None:
    refuse_reserved(body.metadata)
    if body.mcp is not None:  # it begins as the SDKs' own error for this does
        raise Unsupported("Failed to start MCP gateway: aenv does not support MCP servers")
    if not body.network.expose_localhost_ports:
        raise Unsupported("aenv does not support exposeLocalhostPorts: false")
    if body.auto_resume.enabled and body.on_timeout == "pause_disk":
        raise InvalidRequest("autoResume cannot be combined with autoPauseMemory: false")


async def _create(gateway: Gateway, request: Request, body: NewSandbox) -> Sandbox:
    template = body.template_id
    image = body.metadata.get(gateway.settings.gateway.image_metadata_key)
    # Callers give a restored sandbox the metadata that they gave the original.
    if image and not await sources.find_snapshot(gateway.fleet, template):
        template = image
    source = await sources.find_or_pull(gateway, template)
    notes = Notes(
        public=body.network.allow_public_traffic,
        mask_host=body.network.mask_request_host or None,
        template=source.template_id,
        alias=template,
        network=bodies.as_written(body.network),
        allow_internet_access=body.allow_internet_access,
    )
    # The SDKs that know no /v2, such as 2.45, send `true` unless told otherwise.
    is_unasked = body.allow_internet_access and not request.url.path.startswith("/v2/")
    internet = None if is_unasked else body.allow_internet_access
    return await gateway.fleet.create(
        source.name,
        vcpu=body.cpu_count or source.vcpu,
        memory_mb=body.memory_mb or source.memory_mb,
        timeout=body.timeout,
        on_timeout=body.on_timeout,
        auto_resume=body.auto_resume.enabled,
        paused_retention=body.paused_retention_seconds,
        egress=bodies.egress_at_start(body.network, internet),
        user=source.user,
        env=body.env_vars,
        metadata=body.metadata | notes.as_metadata(),
    )


async def _hand_over(gateway: Gateway, request: Request, made: list[Sandbox]) -> list[Json]:
    if not request.headers.get("idempotency-key"):  # with one, the caller can ask again
        await kill_if_abandoned(request, made)
    return [replies.access(gateway, request, box.info) for box in made]
