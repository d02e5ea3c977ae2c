"""Sandboxes, as E2B describes them."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from starlette.requests import Request

from aenv_broker.schema import MAX_SECONDS
from aenv_client import SandboxInfo, State
from aenv_gateway.context import Gateway
from aenv_gateway.e2b_wire import SANDBOX_API_VERSION, Json
from aenv_gateway.notes import Notes, callers_metadata

E2bState = Literal["running", "paused"]


def state_of(info: SandboxInfo) -> E2bState:
    return "paused" if info.state in (State.PAUSING, State.PAUSED, State.RESUMING) else "running"


def access(gateway: Gateway, request: Request, info: SandboxInfo) -> Json:
    """What an SDK needs in order to use it."""
    notes = Notes.of(info)
    return _identity(info, notes) | {
        "domain": gateway.domain(request),
        "envdAccessToken": gateway.tokens.access(info.id),
        "trafficAccessToken": None if notes.public else gateway.tokens.traffic(info.id),
    }


def summary(info: SandboxInfo) -> Json:
    retention, paused = info.paused_retention, info.state == State.PAUSED
    return _identity(info, Notes.of(info)) | {
        "state": state_of(info),
        "startedAt": info.created_at.isoformat(),
        "endAt": _end_of_run(info).isoformat(),
        "diskSizeMB": info.disk_mb or 0,
        "metadata": callers_metadata(info),
        "volumeMounts": [],
        "pausedRetentionSeconds": None if retention is None else int(retention),
        "expiresAt": info.expires_at.isoformat() if paused and info.expires_at else None,
    }


def details(gateway: Gateway, request: Request, info: SandboxInfo) -> Json:
    notes = Notes.of(info)
    mask = {"maskRequestHost": notes.mask_host} if notes.mask_host else {}
    is_shut = bool(info.egress and info.egress.default == "closed")
    mode = {"pauseMode": "filesystem" if info.disk_only else "full"}
    return {
        **summary(info),
        **access(gateway, request, info),
        **(mode if info.state == State.PAUSED else {}),
        "allowInternetAccess": notes.allow_internet_access and not is_shut,
        "network": {**notes.network, **mask, "allowPublicTraffic": notes.public},
        "lifecycle": {
            "onTimeout": "kill" if info.on_timeout == "kill" else "pause",
            "autoResume": info.auto_resume,
        },
    }


def _identity(info: SandboxInfo, notes: Notes) -> Json:
    return {
        "sandboxID": info.id,
        "templateID": notes.template or info.source,
        "alias": notes.alias or info.source,
        "clientID": info.node,
        "envdVersion": SANDBOX_API_VERSION,
        "cpuCount": info.resources.vcpu,
        "memoryMB": info.resources.memory_mb,
    }


def _end_of_run(info: SandboxInfo) -> datetime:
    """E2B's sandboxes always have one, so this makes do for those that have none."""
    now = datetime.now(UTC)
    if state_of(info) == "paused":
        return now
    return info.expires_at or now + timedelta(seconds=info.timeout or MAX_SECONDS)
