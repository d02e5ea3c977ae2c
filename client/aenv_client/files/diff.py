"""Which of a sandbox's files differ from a snapshot's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from aenv_broker.egress import Egress
from aenv_broker.errors import AenvError, NotAFolder, NotFound
from aenv_broker.models import new_id
from aenv_broker.records.placement import Demand
from aenv_client._placement.reserve import DEFAULT_WAIT, RoomSearch
from aenv_client._transport.session import Session
from aenv_client.files import SandboxFiles
from aenv_client.files.info import fingerprint
from aenv_tasks import catalog
from aenv_tasks.catalog import CreateRequest, SandboxRequest

_COPY_SECONDS = 900  # in case this process dies before it has killed the copy

_WRITTEN_AT_BOOT = {"/etc/resolv.conf"}

_Tree = dict[str, tuple[object, ...]]


@dataclass(frozen=True, slots=True)
class FileChange:
    path: str
    kind: Literal["added", "modified", "deleted"]


async def diff(session: Session, box: SandboxFiles, snapshot: str, folder: str) -> list[FileChange]:
    """The snapshot is read through a copy that is booted, so that no process of its own writes."""
    saved = await session.snapshots.get(snapshot)
    request = CreateRequest(
        sandbox=new_id("sb"),
        source=saved.id,
        reboot=True,
        egress=Egress(default="closed"),
        job=box.info.job,
        labels=box.info.labels,
        timeout=_COPY_SECONDS,
        on_timeout="kill",
    )
    now = await _tree(box, folder)
    size = saved.resources.memory_mb
    room = Demand([request.sandbox], size, saved.platform, request.labels, prefer=saved.node)
    copy = await RoomSearch(session, DEFAULT_WAIT, request.job).start(request, room, saved)
    try:
        then = await _tree(SandboxFiles(session, copy), folder)
    finally:
        with suppress(AenvError):
            await session.ask(catalog.KILL, SandboxRequest(sandbox=copy.id), copy.node)
    if now is None and then is None:
        raise NotFound(f"neither the sandbox nor the snapshot has a folder {folder!r}")
    return _compare(then or {}, now or {})


async def _tree(box: SandboxFiles, folder: str) -> _Tree | None:
    try:
        files = box.walk(folder, one_filesystem=True, user="+")
        # A link or a device that was made again has changed too.
        return {f.path: (*fingerprint(f), f.is_folder or f.changed_ns) async for f in files}
    except (NotFound, NotAFolder):
        await box.stat("/", user="+")  # in case it is the sandbox that is missing
        return None


def _compare(then: _Tree, now: _Tree) -> list[FileChange]:
    return [
        FileChange(path, "added" if path not in then else "modified" if path in now else "deleted")
        for path in sorted(
            (then.keys() | now.keys()) - _WRITTEN_AT_BOOT, key=lambda path: path.split("/")
        )
        if then.get(path) != now.get(path)
    ]
