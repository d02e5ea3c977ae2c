"""What becomes of a worker's sandboxes when its node stops."""

import asyncio

from aenv_broker.errors import AenvError, SandboxFailed
from aenv_workers.sandboxes.registry import ASLEEP, Registry
from aenv_workers.sandboxes.sandbox import Sandbox
from aenv_workers.store.formats import Manifest
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background
from aenv_workers.system.linux import uptime
from aenv_workers.worker.membership import Membership

_STALL_SECONDS = 8
_LAST_CHANCE_SECONDS = 3
_POLL_SECONDS = 0.1


async def stop_sandboxes(
    registry: Registry, store: SnapshotStore, membership: Membership, background: Background
) -> None:
    """Running sandboxes end, and paused ones are saved. What cannot be uploaded stays staged."""
    start = background.start
    unsaved = [box for box in registry if box.info.state in ASLEEP and not box.info.saved_as]
    # These may wait for the repository, and lose nothing if they are left to the keeper.
    rest = start(
        _until_stalled({start(_save_or_end(box)) for box in registry if box not in unsaved})
    )
    if saves := [start(_save_or_end(box)) for box in unsaved]:
        await asyncio.wait(saves)

    uploads = {start(_upload(store, registry, manifest)) for manifest in store.lasting_uploads()}
    soonest = uptime() + _LAST_CHANCE_SECONDS
    while uploads and uptime() < max(soonest, membership.answered_at + _STALL_SECONDS):
        _, uploads = await asyncio.wait(uploads, timeout=_POLL_SECONDS)
    await rest


async def _save_or_end(sandbox: Sandbox) -> None:
    cause = "its node was stopped"
    if sandbox.info.state in ASLEEP:
        try:
            await sandbox.pause_and_release()
        except (AenvError, OSError) as error:
            cause += f", and it could not be saved: {error}"
    if not sandbox.info.saved_as:
        await sandbox.end(SandboxFailed(cause))


async def _upload(store: SnapshotStore, registry: Registry, manifest: Manifest) -> None:
    is_over = await store.wait_for_upload(manifest.id, _LAST_CHANCE_SECONDS)
    if is_over and manifest.sandbox and (sandbox := registry.find(manifest.sandbox.id)):
        await sandbox.await_upload()  # so that other nodes may resume it


async def _until_stalled(pending: set[asyncio.Task[None]]) -> None:
    while pending:
        done, pending = await asyncio.wait(
            pending, timeout=_STALL_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if not done:
            return
